// Attention of halves for many queries, whose results stay in fragments. A subgroup has EACH bands of 16 queries, and takes
// 32 keys at a time, of which a thread has half the scores of one query. Scaling a fragment's rows takes a trip through
// memory, so weights are relative to an earlier highest score until they would no longer fit in halves.
// With several SLICES, as many subgroups share out the keys of each band, and join their results at the end.

#include fragments/entry
#include fragments/exchange
#include fragments/factors halves keys values
#include fragments/sums sums
#import subgroup_barrier

// A thread's 16 weights may add up to this. They cannot while each score is within HEADROOM of the highest.
const MOST_WEIGHT = 32768.0;
const HEADROOM = 7.0;
const LOG2_E = 1.442695041;
// The length of a staged row, in quads. Its padding keeps the rows in different banks.
const PITCH = QUADS + 2u;
const SLICE_SUMS = ${UNITS}u * 16 * 5;

var<workgroup> keys: array<$HALVES, $PER_QUAD * $KEYS * PITCH>;
var<workgroup> values: array<$HALVES, $PER_QUAD * $KEYS * PITCH>;
// For each subgroup, a fragment of sums on its way out, and one of halves on its way in.
var<workgroup> sums: array<$FLOATS, $PER_QUAD * $UNITS * $SLICES * 16 * 5>;
var<workgroup> halves: array<$HALVES, $PER_QUAD * $UNITS * $SLICES * 16 * 6>;

fn work(subgroup: u32, lane: u32, workgroup: u32) {
    let part = workgroup % part_count();
    let block = own_block(workgroup / part_count(), 16u * $UNITS * $EACH);
    let head = block.x;
    if block.y >= args.queries { return; }
    let origin = origins(head);
    let thread = 32u * subgroup + lane;
    let unit = select(subgroup, subgroup % $UNITS, $SLICED);
    let slice = select(0u, subgroup / $UNITS, $SLICED);
    let first_query = block.y + 16u * $EACH * unit;
    // A thread has two quads of its row in each fragment.
    let side = lane / 16u * 2u;
    let unit_sums = subgroup * 16u * 5u;
    let unit_halves = subgroup * 16u * 6u;
    let own_sums = unit_sums + lane % 16u * 5u + side;
    let own_halves = unit_halves + lane % 16u * 6u + side;
    // Queries come and results go by another order, in which neighbours have neighbouring quads: this one, and 8 rows on.
    let near = vec2(lane / 4u, lane % 4u);

    #if WINDOWED
    let own_keys = window_of_part(part, block.y, 16u * $UNITS * $EACH, $KEYS);
    #else
    let own_keys = keys_of_part(part, horizon(block.y + 16u * $UNITS * $EACH - 1u), $KEYS);
    #end
    var first_key = own_keys.x;

    #for f in FETCHES
    let at$f = (thread + $f * $THREADS) % ($KEYS * QUADS / $RUN_QUADS) * $RUN_QUADS;
    var key$f = key_run(origin, first_key + at$f / QUADS, at$f % QUADS);
    var value$f = value_run(origin, first_key + at$f / QUADS, at$f % QUADS);
    #end
    #for b in EACH
    let query$b = first_query + 16u * $b + lane % 16u;
    #for h in BLOCKS
    #for c in 2
    let query_${b}_${h}_$c = vec4h(unscaled_query_quad(origin, first_query + 16u * $b + 8u * $c + near.x, 4u * $h + near.y));
    #end
    #end
    #end
    #for b in EACH
    var highest$b = LOWEST;
    var total$b = 0.0;
    #for h in BLOCKS
    #for c in 2
    set_halves(unit_halves + (8u * $c + near.x) * 6u + near.y, query_${b}_${h}_$c);
    #end
    subgroup_barrier();
    let queries_${b}_$h = left_rows_halves(unit_halves, 6u);
    var mix_${b}_$h = no_sums();
    subgroup_barrier();
    #end
    #end

    loop {
        #for f in FETCHES
        #for q in RUN_QUADS
        set_keys(at$f / QUADS * PITCH + at$f % QUADS + $q, key$f[$q]);
        set_values(at$f / QUADS * PITCH + at$f % QUADS + $q, value$f[$q]);
        #end
        #end
        workgroupBarrier();
        #for f in FETCHES
        key$f = key_run(origin, first_key + $KEYS + at$f / QUADS, at$f % QUADS);
        value$f = value_run(origin, first_key + $KEYS + at$f / QUADS, at$f % QUADS);
        #end

        #for s in STEPS
        {
            let own_key = 32u * ($STEPS * slice + $s);
            #for h in BLOCKS
            #for j in 2
            let keys_${j}_$h = right_columns_keys((own_key + 16u * $j) * PITCH + 4u * $h, PITCH);
            #end
            #end
            #for b in EACH
            #for j in 2
            var products_${b}_$j = no_sums();
            #end
            #for h in BLOCKS
            #for j in 2
            products_${b}_$j = multiply_add(queries_${b}_$h, keys_${j}_$h, products_${b}_$j);
            #end
            #end
            #end

            #for b in EACH
            #for j in 2
            store_rows_sums(products_${b}_$j, unit_sums, 5u);
            subgroup_barrier();
            #for c in 2
            let raw_${b}_${2*j+c} = quad_in_sums(own_sums + $c);
            #end
            subgroup_barrier();
            #end
            // Most steps hide no key and meet no much higher score, and need neither a test of each key nor a maximum.
            var weights$b = mat4x4f();
            #if MASKED
            let is_plain$b = false;
            #else
            #for c in 4
            weights$b[$c] = exp2(fma(raw_${b}_$c, vec4(LOG2_E * scale()), vec4(-LOG2_E * highest$b)));
            #end
            let is_plain$b = !subgroupAny(
                sum_of(weights$b) > MOST_WEIGHT || highest$b == LOWEST || first_key + own_key + 32u > horizon(first_query)
            );
            #end
            if !is_plain$b {
                #for c in 4
                let scores$c = vec4(
                    #for e in 4
                    score(origin, query$b, first_key + own_key + 4u * (side + $c / 2 * 4 + $c % 2) + $e, raw_${b}_$c[$e] * scale()),
                    #end
                );
                #end
                let highests = max(max(scores0, scores1), max(scores2, scores3));
                var raised = max(max(highests.x, highests.y), max(highests.z, highests.w));
                raised = max(raised, subgroupShuffleXor(raised, 16u));
                let rises = raised > highest$b + HEADROOM;
                if subgroupAny(rises && highest$b > LOWEST) {
                    let fade = select(1.0, exp(highest$b - raised), rises);
                    total$b *= fade;
                    #for h in BLOCKS
                    store_rows_sums(mix_${b}_$h, unit_sums, 5u);
                    subgroup_barrier();
                    #for c in 2
                    set_sums(own_sums + $c, quad_in_sums(own_sums + $c) * fade);
                    #end
                    subgroup_barrier();
                    mix_${b}_$h = load_rows_sums(unit_sums, 5u);
                    subgroup_barrier();
                    #end
                }
                highest$b = select(highest$b, raised, rises);
                #for c in 4
                weights$b[$c] = exp(scores$c - highest$b);
                #end
            }
            total$b += sum_of(weights$b);
            #for j in 2
            #for c in 2
            set_halves(own_halves + $c, vec4h(weights$b[2 * $j + $c]));
            #end
            subgroup_barrier();
            let weighted_${b}_$j = left_rows_halves(unit_halves, 6u);
            subgroup_barrier();
            #end
            #end

            #for j in 2
            #for h in BLOCKS
            let values_${j}_$h = right_rows_values((own_key + 16u * $j) * PITCH + 4u * $h, PITCH);
            #for b in EACH
            mix_${b}_$h = multiply_add(weighted_${b}_$j, values_${j}_$h, mix_${b}_$h);
            #end
            #end
            #end
        }
        #end
        first_key += $KEYS;
        if first_key >= own_keys.y { break; }
        workgroupBarrier();
    }

    #for b in EACH
    {
        // The padding of a row tells the other slices what its sums are relative to.
        let own_total = total$b + subgroupShuffleXor(total$b, 16u);
        if side == 0u { set_sums(own_sums + 4u, vec4(highest$b, own_total, 0.0, 0.0)); }
        exchange_barrier();
        #for c in 2
        let row$c = (16u * unit + 8u * $c + near.x) * 5u;
        let query_$c = first_query + 16u * $b + 8u * $c + near.x;
        var highest_$c = LOWEST;
        #for s in SLICES
        let softmax_${c}_$s = quad_in_sums(row$c + $s * SLICE_SUMS + 4u).xy;
        highest_$c = max(highest_$c, softmax_${c}_$s.x);
        #end
        var total_$c = 0.0;
        #for s in SLICES
        let share_${c}_$s = select(1.0, exp(softmax_${c}_$s.x - highest_$c), $SLICED);
        total_$c += share_${c}_$s * softmax_${c}_$s.y;
        #end
        if query_$c < args.queries && slice + near.y == 0u { put_softmax(head, query_$c, part, highest_$c, total_$c); }
        #end
        #for h in BLOCKS
        store_rows_sums(mix_${b}_$h, unit_sums, 5u);
        exchange_barrier();
        #for c in 2
        if query_$c < args.queries && slice == $h % $SLICES {
            var mixed = vec4f();
            #for s in SLICES
            mixed += share_${c}_$s * quad_in_sums(row$c + $s * SLICE_SUMS + near.y);
            #end
            put_part(head, query_$c, part, 4u * $h + near.y, mixed, total_$c);
        }
        #end
        exchange_barrier();
        #end
    }
    #end
}

fn sum_of(weights: mat4x4f) -> f32 {
    return dot((weights[0] + weights[1]) + (weights[2] + weights[3]), vec4(1.0));
}

// Loads the RUN_QUADS quads of a key or a value from `quad` on. Past the last key, these repeat that.
#each ROLE in RUNS_OF
fn ${ROLE}_run(origin: vec4u, key: u32, quad: u32) -> array<vec4h, $RUN_QUADS> {
    #if IN_OCTETS
    let raw = ${ROLE}_octet(origin, key, quad / 2u);
    return array(vec4h(widen_$KEY(raw.xy)), vec4h(widen_$KEY(raw.zw)));
    #else
    return array(vec4h(${ROLE}_quad(origin, key, quad)));
    #end
}
#end
#if IN_OCTETS

fn key_octet(origin: vec4u, key: u32, octet: u32) -> vec4u {
    return raw_$KEY(origin.y / 8u + min(key, args.a$KEY_COUNT - 1u) * (args.key_stride / 8u) + octet);
}

fn value_octet(origin: vec4u, key: u32, octet: u32) -> vec4u {
    return raw_$VALUE(origin.z / 8u + min(key, args.a$KEY_COUNT - 1u) * (args.value_stride / 8u) + octet);
}
#end
