// Loads a left or a right fragment from each of ARRAYS, which have HALVES. The fragment's rows or columns lie `pitch` quads
// apart, from the quad `at` on. Threads reach an array's quads through `quad_in` and `set`.

#each ARRAY in ARRAYS
#if IN_SCALARS
fn quad_in_$ARRAY(at: u32) -> vec4h {
    return vec4($ARRAY[4u * at], $ARRAY[4u * at + 1u], $ARRAY[4u * at + 2u], $ARRAY[4u * at + 3u]);
}

fn set_$ARRAY(at: u32, quad: vec4h) {
    #for e in 4
    $ARRAY[4u * at + $e] = quad[$e];
    #end
}
#else
fn quad_in_$ARRAY(at: u32) -> vec4h { return $ARRAY[at]; }
fn set_$ARRAY(at: u32, quad: vec4h) { $ARRAY[at] = quad; }
#end
#end

#if EMULATED
// A right fragment is read only when it is multiplied.
struct Fragment {
    source: u32,
    by_rows: bool,
    start: u32,
    pitch: u32,
}

fn element_of(fragment: Fragment, row: u32, col: u32) -> f32 {
    let place = select(vec2(col, row), vec2(row, col), fragment.by_rows);
    let at = fragment.start + place.x * fragment.pitch + place.y / 4u;
    var quad = vec4f();
    #each ARRAY in ARRAYS
    if fragment.source == $INDEX { quad = vec4f($ARRAY[at]); }
    #end
    return quad[place.y % 4u];
}

fn own_row_of(fragment: Fragment) -> array<f32, 16> {
    var row: array<f32, 16>;
    for (var k = 0u; k < 16u + args.zero; k++) { row[k] = element_of(fragment, own_row(), k); }
    return row;
}

fn multiply_add(left: array<f32, 16>, right: Fragment, before: mat2x4f) -> mat2x4f {
    var row = left;
    var sums = before;
    for (var k = 0u; k < 16u + args.zero; k++) {
        sums += row[k] * mat2x4f(
            #for c in 8
            element_of(right, k, 4u * own_quad() + $c),
            #end
        );
    }
    return sums;
}

#each ARRAY in ARRAYS
fn left_rows_$ARRAY(at: u32, pitch: u32) -> array<f32, 16> { return own_row_of(Fragment($INDEX, true, at, pitch)); }
fn left_columns_$ARRAY(at: u32, pitch: u32) -> array<f32, 16> { return own_row_of(Fragment($INDEX, false, at, pitch)); }
fn right_rows_$ARRAY(at: u32, pitch: u32) -> Fragment { return Fragment($INDEX, true, at, pitch); }
fn right_columns_$ARRAY(at: u32, pitch: u32) -> Fragment { return Fragment($INDEX, false, at, pitch); }
#end
#else
#each ARRAY in ARRAYS
#if IN_TILES
#each SIDE in FACTORS
fn ${SIDE}_rows_$ARRAY(at: u32, pitch: u32) -> Tiles_$SIDE {
    let starts = of_each_unit(at);
    var fragment: Tiles_$SIDE;
    #for c in COPIES
    if $c == 0 || is_pair {
        #for i in GRID
        #for j in GRID
        fragment.tile_${c}_${GRID*i+j} = coopLoadT<Tile_$SIDE>(&$ARRAY[tile_start(starts[$c], pitch, $i, $j)], $PER_QUAD * pitch);
        #end
        #end
    }
    #end
    return fragment;
}

fn ${SIDE}_columns_$ARRAY(at: u32, pitch: u32) -> Tiles_$SIDE {
    let starts = of_each_unit(at);
    var fragment: Tiles_$SIDE;
    #for c in COPIES
    if $c == 0 || is_pair {
        #for i in GRID
        #for j in GRID
        fragment.tile_${c}_${GRID*i+j} = coopLoad<Tile_$SIDE>(&$ARRAY[tile_start(starts[$c], pitch, $j, $i)], $PER_QUAD * pitch);
        #end
        #end
    }
    #end
    return fragment;
}
#end
#else
fn left_rows_$ARRAY(at: u32, pitch: u32) -> coop_mat16x16<f16, A> {
    return coopLoadT<coop_mat16x16<f16, A>>(&$ARRAY[at], pitch);
}

fn left_columns_$ARRAY(at: u32, pitch: u32) -> coop_mat16x16<f16, A> {
    return coopLoad<coop_mat16x16<f16, A>>(&$ARRAY[at], pitch);
}

fn right_rows_$ARRAY(at: u32, pitch: u32) -> coop_mat16x16<f16, B> {
    return coopLoadT<coop_mat16x16<f16, B>>(&$ARRAY[at], pitch);
}

fn right_columns_$ARRAY(at: u32, pitch: u32) -> coop_mat16x16<f16, B> {
    return coopLoad<coop_mat16x16<f16, B>>(&$ARRAY[at], pitch);
}
#end
#end
#end
