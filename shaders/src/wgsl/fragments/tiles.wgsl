// Fragments that are made of several tiles: GRID by GRID of them, in each of COPIES. A subgroup that is a pair of units has
// a copy for each. Compilers know a subgroup's size, and drop the second copy where it is 32.

#if REPEATED
#include fragments/shuffles
#end

const NO_STORE = 0xffffffffu;

var<private> is_pair: bool;

alias Tile_left = coop_mat${TILE_SIDE}x$TILE_SIDE<f16, A>;
alias Tile_right = coop_mat${TILE_SIDE}x$TILE_SIDE<f16, B>;
alias Tile_sums = coop_mat${TILE_SIDE}x$TILE_SIDE<f32, C>;

#each ROLE in ROLES
struct Tiles_$ROLE {
    #for c in COPIES
    #for i in GRID
    #for j in GRID
    tile_${c}_${GRID*i+j}: Tile_$ROLE,
    #end
    #end
    #end
}
#end

// What each unit of this subgroup has for a value that is the same in all of a unit's threads.
fn of_each_unit(value: u32) -> vec2u {
#if IN_PAIRS
    #if REPEATED
    let first = offer(value) + own_thread / 64u * 64u;
    if is_pair { return vec2(offered[first], offered[first + 32u]); }
    #else
    if is_pair { return vec2(subgroupBroadcast(value, 0u), subgroupBroadcast(value, 32u)); }
    #end
#end
    return vec2(value);
}

// Where a tile starts in its array, if its fragment starts at the quad `at` and has lines that lie `pitch` quads apart.
fn tile_start(at: u32, pitch: u32, line: u32, along: u32) -> u32 {
    return $PER_QUAD * (at + $TILE_SIDE * line * pitch + $TILE_SIDE / 4u * along);
}

fn no_sums() -> Tiles_sums {
    return Tiles_sums();
}

fn multiply_add(left: Tiles_left, right: Tiles_right, before: Tiles_sums) -> Tiles_sums {
    var sums = before;
    #for c in COPIES
    if $c == 0 || is_pair {
        #for k in GRID
        #for i in GRID
        #for j in GRID
        sums.tile_${c}_${GRID*i+j} = coopMultiplyAdd(left.tile_${c}_${GRID*i+k}, right.tile_${c}_${GRID*k+j}, sums.tile_${c}_${GRID*i+j});
        #end
        #end
        #end
    }
    #end
    return sums;
}
