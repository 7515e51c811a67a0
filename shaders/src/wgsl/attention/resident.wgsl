// Attention of halves for many queries, whose results stay in fragments. Each subgroup has 16 queries. Scaling a
// fragment's rows takes a trip through memory, so weights are relative to an earlier highest score until a
// new one is HEADROOM above that. A thread has half the scores of one query, 32 keys at a time.
// With several SLICES, as many subgroups share out the keys of each band, and join their results at the end.

#include fragments/entry
#include fragments/exchange
#include fragments/factors halves keys values
#include fragments/sums sums
#import subgroup_barrier

// With this headroom, weights stay under 3,000, well within a half's range.
const HEADROOM = 8.0;
// The length of a staged row, in quads. Its padding keeps the rows in different banks.
const PITCH = QUADS + 2u;
const SLICE_SUMS = ${BANDS}u * 16 * 5;

var<workgroup> keys: array<$HALVES, $PER_QUAD * $KEYS * PITCH>;
var<workgroup> values: array<$HALVES, $PER_QUAD * $KEYS * PITCH>;
// For each subgroup, a fragment of sums on its way out, and two of halves on their way in.
var<workgroup> sums: array<$FLOATS, $PER_QUAD * $BANDS * $SLICES * 16 * 5>;
var<workgroup> halves: array<$HALVES, $PER_QUAD * $BANDS * $SLICES * 16 * 10>;

fn work(subgroup: u32, lane: u32, workgroup: u32) {
    let block = own_block(workgroup, 16u * $BANDS);
    let head = block.x;
    if block.y >= args.queries { return; }
    let origin = origins(head);
    let thread = 32u * subgroup + lane;
    let band = select(subgroup, subgroup % $BANDS, $SLICED);
    let slice = select(0u, subgroup / $BANDS, $SLICED);
    let first_query = block.y + 16u * band;
    let query = first_query + lane % 16u;
    // A thread has two quads of its row in each fragment.
    let side = lane / 16u * 2u;
    let band_sums = subgroup * 16u * 5u;
    let band_halves = subgroup * 16u * 10u;
    let own_sums = band_sums + lane % 16u * 5u + side;
    let own_halves = band_halves + lane % 16u * 10u + side;

    #for f in FETCHES
    let at$f = (thread + $f * $THREADS) % ($KEYS * QUADS);
    var key$f = vec4h(key_quad(origin, at$f / QUADS, at$f % QUADS));
    var value$f = vec4h(value_quad(origin, at$f / QUADS, at$f % QUADS));
    #end
    #for p in PAIRS
    #for c in 4
    let query_${p}_$c = vec4h(unscaled_query_quad(origin, query, 8u * $p + side + $c / 2 * 4 + $c % 2));
    #end
    #end
    #for p in PAIRS
    #for c in 4
    set_halves(own_halves + $c / 2 * 4 + $c % 2, query_${p}_$c);
    #end
    subgroup_barrier();
    #for h in 2
    let queries_${p}_$h = left_rows_halves(band_halves + 4u * $h, 10u);
    var mix_${p}_$h = no_sums();
    #end
    subgroup_barrier();
    #end

    var highest = LOWEST;
    var total = 0.0;
    let end = horizon(block.y + 16u * $BANDS - 1u);
    var first_key = 0u;
    loop {
        #for f in FETCHES
        set_keys(at$f / QUADS * PITCH + at$f % QUADS, key$f);
        set_values(at$f / QUADS * PITCH + at$f % QUADS, value$f);
        #end
        #for f in FETCHES
        key$f = vec4h(key_quad(origin, first_key + $KEYS + at$f / QUADS, at$f % QUADS));
        value$f = vec4h(value_quad(origin, first_key + $KEYS + at$f / QUADS, at$f % QUADS));
        #end
        workgroupBarrier();

        #for s in STEPS
        {
            let own_key = 32u * ($STEPS * slice + $s);
            #for j in 2
            var products$j = no_sums();
            #end
            #for p in PAIRS
            #for h in 2
            #for j in 2
            let keys_${j}_${p}_$h = right_columns_keys((own_key + 16u * $j) * PITCH + 8u * $p + 4u * $h, PITCH);
            products$j = multiply_add(queries_${p}_$h, keys_${j}_${p}_$h, products$j);
            #end
            #end
            #end
            #for j in 2
            store_rows_sums(products$j, band_sums, 5u);
            subgroup_barrier();
            #for c in 2
            var scores${2*j+c} = quad_in_sums(own_sums + $c) * scale();
            #end
            subgroup_barrier();
            #end
            if $MASKED || first_key + own_key + 32u > horizon(first_query) {
                #for c in 4
                scores$c = vec4(
                    #for e in 4
                    score(origin, query, first_key + own_key + 4u * (side + $c / 2 * 4 + $c % 2) + $e, scores$c[$e]),
                    #end
                );
                #end
            }
            let highests = max(max(scores0, scores1), max(scores2, scores3));
            var raised = max(max(highests.x, highests.y), max(highests.z, highests.w));
            raised = max(raised, subgroupShuffleXor(raised, 16u));
            let rises = raised > highest + HEADROOM;
            if subgroupAny(rises && highest > LOWEST) {
                let fade = select(1.0, exp(highest - raised), rises);
                total *= fade;
                #for p in PAIRS
                #for h in 2
                store_rows_sums(mix_${p}_$h, band_sums, 5u);
                subgroup_barrier();
                #for c in 2
                set_sums(own_sums + $c, quad_in_sums(own_sums + $c) * fade);
                #end
                subgroup_barrier();
                mix_${p}_$h = load_rows_sums(band_sums, 5u);
                subgroup_barrier();
                #end
                #end
            }
            highest = select(highest, raised, rises);
            #for c in 4
            let weights$c = exp(scores$c - highest);
            set_halves(own_halves + $c / 2 * 4 + $c % 2, vec4h(weights$c));
            #end
            total += dot((weights0 + weights1) + (weights2 + weights3), vec4(1.0));
            subgroup_barrier();
            #for j in 2
            let weighted$j = left_rows_halves(band_halves + 4u * $j, 10u);
            #for p in PAIRS
            #for h in 2
            let values_${j}_${p}_$h = right_rows_values((own_key + 16u * $j) * PITCH + 8u * $p + 4u * $h, PITCH);
            mix_${p}_$h = multiply_add(weighted$j, values_${j}_${p}_$h, mix_${p}_$h);
            #end
            #end
            #end
        }
        #end
        first_key += $KEYS;
        if first_key >= end { break; }
        workgroupBarrier();
    }

    total += subgroupShuffleXor(total, 16u);
    // The padding of a row tells the other slices what its sums are relative to.
    let shared_row = (band * 16u + lane % 16u) * 5u;
    if side == 0u { set_sums(own_sums + 4u, vec4(highest, total, 0.0, 0.0)); }
    exchange_barrier();
    #for s in SLICES
    let softmax$s = quad_in_sums(shared_row + $s * SLICE_SUMS + 4u).xy;
    highest = max(highest, softmax$s.x);
    #end
    total = 0.0;
    #for s in SLICES
    let share$s = select(1.0, exp(softmax$s.x - highest), $SLICED);
    total += share$s * softmax$s.y;
    #end
    #for p in PAIRS
    #for h in 2
    store_rows_sums(mix_${p}_$h, band_sums, 5u);
    exchange_barrier();
    if query < args.queries && slice == (2u * $p + $h) % $SLICES {
        #for c in 2
        var mixed$c = vec4f();
        #for s in SLICES
        mixed$c += share$s * quad_in_sums(shared_row + $s * SLICE_SUMS + side + $c);
        #end
        put(head, query, 8u * $p + 4u * $h + side + $c, mixed$c, total);
        #end
    }
    exchange_barrier();
    #end
    #end
}
