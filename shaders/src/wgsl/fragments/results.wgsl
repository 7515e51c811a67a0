// How sums leave their fragments, whose elements can be reached only through memory. The workgroup has SLICES sets of
// UNITS subgroups. Each set has summed its own share of the terms, for the same results.

#include fragments/exchange
#include fragments/sums results

// Each subgroup has 16 rows of 4 quads. The rows have no padding, since a core would then hold fewer workgroups.
var<workgroup> results: array<$FLOATS, $PER_QUAD * 64 * $UNITS * $SLICES>;

// The row and column of one of a thread's EACH items. Those are two quads, eight rows apart or for a HALVED program side by
// side. Where rows do not start at quads, neighbouring threads take neighbouring results.
fn place_in_fragment(lane: u32, item: u32) -> vec2u {
#if WIDE
    let quad = select(lane + 32u * item, 2u * lane + item, $HALVED);
    return vec2(quad / 4u, quad % 4u * 4u);
#else
    return vec2(lane / 16u + 2u * item, lane % 16u);
#end
}

fn share_at(at: u32, col: u32) -> $ITEM {
#if WIDE
    return quad_in_results(at);
#else
    return one_in_results(at, col % 4u);
#end
}

// The sum over all slices of an item of the fragments that have just been stored.
fn collected(unit: u32, place: vec2u) -> $ITEM {
    let at = 64u * unit + 4u * place.x + place.y / 4u;
    var sum = share_at(at, place.y);
    #for s in OTHER_SLICES
    sum += share_at(at + 64u * $UNITS * ($s + 1u), place.y);
    #end
    return sum;
}

// Which of its unit's fragments a subgroup finishes, as one of TOGETHER in a round.
fn finished_fragment(round: u32, turn: u32, slice: u32) -> u32 {
    return (round * $TOGETHER + turn) * $SLICES + slice;
}
