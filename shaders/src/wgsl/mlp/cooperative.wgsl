// A chain of layers of halves on matrix units. Each subgroup keeps BANDS bands of 16 rows in fragments, from
// one layer to the next. A fragment's elements can be reached only through memory, so each result passes through
// `sums` to the threads, and back through `halves`. Two bands make that trip together.

#include fragments/entry
#include fragments/factors halves page${SCRATCH}_0
#include fragments/sums sums
#import subgroup_barrier

const TURNS = 2u;
// Lines are longer than 4 quads, to keep them in different banks.
var<workgroup> sums: array<$FLOATS, $PER_QUAD * $UNITS * TURNS * 16 * 5>;
var<workgroup> halves: array<$HALVES, $PER_QUAD * $UNITS * TURNS * 16 * 6>;

$INPUT_QUAD
$ACTIVATIONS
fn work(subgroup: u32, lane: u32, workgroup: u32) {
    let corner = workgroup * (16u * $BANDS * $UNITS);
    if corner >= args.rows { return; }
    let first = corner + subgroup * (16u * $BANDS);
    // A thread has half a line of a fragment.
    let line = lane % 16u;
    let side = lane / 16u;
    #for b in BANDS
    let sums$b = (subgroup * TURNS + $b % TURNS) * 80u;
    let halves$b = (subgroup * TURNS + $b % TURNS) * 96u;
    #for k in BLOCKS_IN
    #for q in 2
    let input_${b}_${k}_$q = vec4h(input_quad(first + 16u * $b + lane / 4u + 8u * $q, 16u * $k + lane % 4u * 4u));
    #end
    #end
    #end
    #for k in BLOCKS_IN
    #for b in BANDS
    #for q in 2
    set_halves(halves$b + 6u * (lane / 4u + 8u * $q) + lane % 4u, input_${b}_${k}_$q);
    #end
    subgroup_barrier();
    let x_0_${b}_$k = left_rows_halves(halves$b, 6u);
    subgroup_barrier();
    #end
    #end
$LAYERS
}
