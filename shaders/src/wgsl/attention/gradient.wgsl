// The gradients of attention, which work out the scores again and never store them (Dao, 2023).
// A workgroup owns ROWS queries and goes through the keys, or with OF_KEYS owns keys and goes through the
// queries. Each 16 threads share four of its own rows, which are the lanes of their vectors.
//
// A score's slope is its weight times (the result's gradient · the key's value - the query's mean), where
// that mean is the result's gradient · the result.
//
// The queries' kernel gives `[heads, queries, size + 4]`. Each last quad has the highest score, one over the
// sum of weights and the mean, for the keys' kernel. That gives `[2, heads, keys, size]`: keys, then values.

const ROWS = 4u * $BANDS;
const OTHERS = 16u * $EACH;
const PITCH = QUADS | 1u;

// The workgroup's own rows: queries and then their results' gradients, or keys and then their values.
var<workgroup> own: array<vec4f, 2u * ROWS * PITCH>;
var<workgroup> staged: array<vec4f, OTHERS * PITCH>;
var<workgroup> weights: array<vec4f, $BANDS * (OTHERS + 1u)>;
var<workgroup> exchange: array<vec4f, $THREADS>;

#include attention/gradient_rows

// Stages one side's next rows, once every thread is done with the rows before.
fn stage(side: u32, first: u32, thread: u32) {
    workgroupBarrier();
    for (var at = thread; at < OTHERS * QUADS; at += $THREADS) {
        staged[at / QUADS * PITCH + at % QUADS] = quad_of(!$OF_KEYS, side, first + at / QUADS, at % QUADS);
    }
    workgroupBarrier();
}

// Column `j` has the products of this thread's four rows with its `j`th staged one.
fn products(side: u32, thread: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var quad = 0u; quad < $QUAD_BOUND; quad++) {
        let four = transpose(mat4x4(
            #for r in 4
            own[(side * ROWS + thread / 16u * 4u + $r) * PITCH + quad],
            #end
        ));
        #for j in EACH
        let other$j = staged[(thread % 16u + 16u * $j) * PITCH + quad];
        #for e in 4
        sums[$j] = fma(four[$e], vec4(other$j[$e]), sums[$j]);
        #end
        #end
    }
    return sums;
}

#for side in SIDES
// The gradient of one side's four rows, a column for each, in this thread's quads.
#for c in QUADS_EACH
var<private> sums_${side}_$c: mat4x4f;
#end

// Adds the staged rows, by these weights.
fn accumulate$side(given: mat4x4f, thread: u32) {
    let first = thread / 16u * (OTHERS + 1u);
    #for j in EACH
    weights[first + thread % 16u + 16u * $j] = given[$j];
    #end
    workgroupBarrier();
    for (var other = 0u; other < $OTHER_BOUND; other++) {
        let weight = weights[first + other];
        #for c in QUADS_EACH
        let quad$c = staged[other * PITCH + min(thread % 16u + 16u * $c, QUADS - 1u)];
        #for r in 4
        sums_${side}_$c[$r] = fma(vec4(weight[$r]), quad$c, sums_${side}_$c[$r]);
        #end
        #end
    }
}
#end

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let block = own_rows(workgroup_index(id, groups));
    let count = row_count();
    if block.y >= count { return; }
    head = block.x;
    origin = origins(head);
    let others = other_rows(block.y);
    let lane = thread % 16u;
    let row = block.y + thread / 16u * 4u;
    for (var at = thread; at < 2u * ROWS * QUADS; at += $THREADS) {
        let line = at / QUADS;
        own[line * PITCH + at % QUADS] = quad_of($OF_KEYS, line / ROWS, block.y + line % ROWS, at % QUADS);
    }

    #if OF_KEYS
    for (var first = others.x; first < others.y; first += OTHERS) {
        stage(0u, first, thread);
        var shares = products(0u, thread);
        #for j in EACH
        let query$j = first + lane + 16u * $j;
        let scores$j = vec4(
            #for r in 4
            score(origin, query$j, row + $r, shares[$j][$r]),
            #end
        );
        shares[$j] = select(vec4f(), exp(scores$j - statistic(query$j, 0u)) * statistic(query$j, 1u), query$j < args.queries);
        #end
        stage(1u, first, thread);
        accumulate1(shares, thread);
        let slopes = products(1u, thread);
        #for j in EACH
        shares[$j] *= slopes[$j] - statistic(query$j, 2u);
        #end
        stage(0u, first, thread);
        accumulate0(shares, thread);
    }

    #for side in 2
    #for c in QUADS_EACH
    for (var r = 0u; r < 4u && row + r < count && lane + 16u * $c < QUADS; r++) {
        finish(4u * ((($side * args.batch + head) * count + row + r) * QUADS + lane + 16u * $c), column(sums_${side}_$c, r));
    }
    #end
    #end
    #else
    let means = vec4(statistic(row, 0u), statistic(row + 1u, 0u), statistic(row + 2u, 0u), statistic(row + 3u, 0u));
    var highest = vec4(LOWEST);
    var total = vec4f();
    for (var first = others.x; first < others.y; first += OTHERS) {
        stage(1u, first, thread);
        let slopes = products(1u, thread);
        stage(0u, first, thread);
        var shares = products(0u, thread);
        var raised = highest;
        #for j in EACH
        shares[$j] = vec4(
            #for r in 4
            score(origin, row + $r, first + lane + 16u * $j, shares[$j][$r]),
            #end
        );
        raised = max(raised, shares[$j]);
        #end
        exchange[thread] = raised;
        workgroupBarrier();
        #for l in 16
        raised = max(raised, exchange[thread - lane + $l]);
        #end
        let fade = exp(highest - raised);
        highest = raised;
        total *= fade;
        #for c in QUADS_EACH
        #for r in 4
        sums_0_$c[$r] *= fade[$r];
        #end
        #end
        #for j in EACH
        let weight$j = exp(shares[$j] - highest);
        total += weight$j;
        shares[$j] = weight$j * (slopes[$j] - means);
        #end
        accumulate0(shares, thread);
    }

    exchange[thread] = total;
    workgroupBarrier();
    total = vec4f();
    #for l in 16
    total += exchange[thread - lane + $l];
    #end
    // A sum of weights is at least 1, unless all are hidden.
    let inverse = 1.0 / select(total, vec4(1.0), total < vec4(0.5));
    let statistics = transpose(mat4x4(highest, inverse, means, vec4f()));
    for (var r = 0u; r < 4u && row + r < count; r++) {
        let start = 4u * (head * count + row + r) * (QUADS + 1u);
        #for c in QUADS_EACH
        if lane + 16u * $c < QUADS {
            finish(start + 4u * (lane + 16u * $c), column(sums_0_$c, r) * (column(statistics, r).y * scale()));
        }
        #end
        if lane == 0u { finish(start + 4u * QUADS, column(statistics, r)); }
    }
    #end
}

// Picks a column without indexing, since an index that varies would move the matrix out of registers.
fn column(matrix: mat4x4f, at: u32) -> vec4f {
    return select(select(matrix[0], matrix[1], at == 1u), select(matrix[2], matrix[3], at == 3u), at >= 2u);
}
