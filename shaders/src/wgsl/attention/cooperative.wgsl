// Attention of halves for many queries, with both products on matrix units. Each band of 16 queries
// has SHARES subgroups of 32. A fragment's elements can be reached only through memory, so the running
// softmax and the running mix are kept by threads: 2 * SHARES for each query, each with part of every row.

#include fragments/entry
#include fragments/factors keys left values
#include fragments/sums results

const ROWS = 16u * $BANDS;
const SUBGROUP_ROWS = 16u / $SHARES;
// The length of a staged row, in quads. Its padding keeps the rows in different banks.
const PITCH = QUADS + 2u;
const LEFT_PITCH = ${WIDEST}u + 2u;
const RESULT_PITCH = ${WIDEST}u + 1u;

var<workgroup> keys: array<$HALVES, $PER_QUAD * $KEYS * PITCH>;
var<workgroup> values: array<$HALVES, $PER_QUAD * $KEYS * PITCH>;
// The left operands: first the queries, and then each round's weights.
var<workgroup> left: array<$HALVES, $PER_QUAD * ROWS * LEFT_PITCH>;
var<workgroup> results: array<$FLOATS, $PER_QUAD * ROWS * RESULT_PITCH>;

fn work(subgroup: u32, lane: u32, workgroup: u32) {
    let block = own_block(workgroup, ROWS);
    let head = block.x;
    let first_query = block.y;
    if first_query >= args.queries { return; }
    let origin = origins(head);
    let thread = 32u * subgroup + lane;
    let band = subgroup / $SHARES * 16u;
    let key_block = subgroup % $SHARES * $KEY_BLOCKS_EACH;
    let head_block = subgroup % $SHARES * $HEAD_BLOCKS_EACH;
    let row = SUBGROUP_ROWS * subgroup + lane % SUBGROUP_ROWS;
    let query = first_query + row;
    let key_side = lane / SUBGROUP_ROWS * $KEY_QUADS_EACH;
    let head_side = lane / SUBGROUP_ROWS * $QUADS_EACH;

    #for f in FETCHES
    let at$f = (thread + $f * $THREADS) % ($KEYS * QUADS);
    var key$f = vec4h(key_quad(origin, ${FROM_WINDOW}at$f / QUADS, at$f % QUADS));
    var value$f = vec4h(value_quad(origin, ${FROM_WINDOW}at$f / QUADS, at$f % QUADS));
    #end
    #for c in QUADS_EACH
    set_left(row * LEFT_PITCH + head_side + $c, vec4h(unscaled_query_quad(origin, query, head_side + $c)));
    var mixed$c = vec4f();
    #end
    workgroupBarrier();
    #for d in HEAD_BLOCKS
    let queries$d = left_rows_left(band * LEFT_PITCH + 4u * $d, LEFT_PITCH);
    #end

    var highest = LOWEST;
    var total = 0.0;
    let end = horizon(first_query + ROWS - 1u);
    var first_key = $FIRST_KEY;
    loop {
        #for f in FETCHES
        set_keys(at$f / QUADS * PITCH + at$f % QUADS, key$f);
        set_values(at$f / QUADS * PITCH + at$f % QUADS, value$f);
        #end
        workgroupBarrier();
        #for f in FETCHES
        key$f = vec4h(key_quad(origin, first_key + $KEYS + at$f / QUADS, at$f % QUADS));
        value$f = vec4h(value_quad(origin, first_key + $KEYS + at$f / QUADS, at$f % QUADS));
        #end

        #for j in KEY_BLOCKS_EACH
        var products$j = no_sums();
        #for d in HEAD_BLOCKS
        let keys_${j}_$d = right_columns_keys(16u * (key_block + $j) * PITCH + 4u * $d, PITCH);
        products$j = multiply_add(queries$d, keys_${j}_$d, products$j);
        #end
        #end
        #for j in KEY_BLOCKS_EACH
        store_rows_results(products$j, band * RESULT_PITCH + 4u * (key_block + $j), RESULT_PITCH);
        #end
        workgroupBarrier();

        var highests = vec4(highest);
        #for j in KEY_QUADS_EACH
        let scaled$j = quad_in_results(row * RESULT_PITCH + key_side + $j) * scale();
        let scores$j = vec4(
            #for e in 4
            score(origin, query, first_key + 4u * (key_side + $j) + $e, scaled$j[$e]),
            #end
        );
        highests = max(highests, scores$j);
        #end
        var raised = max(max(highests.x, highests.y), max(highests.z, highests.w));
        #for bit in SIDE_BITS
        raised = max(raised, subgroupShuffleXor(raised, 16u >> $bit));
        #end
        let fade = exp(highest - raised);
        highest = raised;
        var totals = vec4f();
        #for j in KEY_QUADS_EACH
        let weights$j = exp(scores$j - highest);
        totals += weights$j;
        set_left(row * LEFT_PITCH + key_side + $j, vec4h(weights$j));
        #end
        total = total * fade + dot(totals, vec4(1.0));
        workgroupBarrier();

        #for d in HEAD_BLOCKS_EACH
        var mix$d = no_sums();
        #end
        #for j in KEY_BLOCKS
        let weighted$j = left_rows_left(band * LEFT_PITCH + 4u * $j, LEFT_PITCH);
        #for d in HEAD_BLOCKS_EACH
        let values_${j}_$d = right_rows_values(16u * $j * PITCH + 4u * (head_block + $d), PITCH);
        mix$d = multiply_add(weighted$j, values_${j}_$d, mix$d);
        #end
        #end
        #for d in HEAD_BLOCKS_EACH
        store_rows_results(mix$d, band * RESULT_PITCH + 4u * (head_block + $d), RESULT_PITCH);
        #end
        workgroupBarrier();
        #for c in QUADS_EACH
        mixed$c = mixed$c * fade + quad_in_results(row * RESULT_PITCH + head_side + $c);
        #end
        first_key += $KEYS;
        if first_key >= end { break; }
    }

    #for bit in SIDE_BITS
    total += subgroupShuffleXor(total, 16u >> $bit);
    #end
    if query >= args.queries { return; }
    #for c in QUADS_EACH
    put(head, query, head_side + $c, mixed$c, total);
    #end
}
