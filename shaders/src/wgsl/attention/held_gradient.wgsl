// The gradients of attention, with the operands and the results of `gradient.wgsl`. A workgroup's own rows, which are
// queries or with OF_KEYS keys, stay in registers with their gradients. SHARERS threads share EACH of them, and have every
// SHARERS-th quad. Only the other rows are staged, and all threads go through those AT_ONCE at a time.

// Weights are relative to an earlier highest score until a new one is this far above it.
const HEADROOM = 8.0;
const ROWS = ${THREADS}u / $SHARERS * $EACH;
const STAGE = ${OTHERS}u * QUADS;

// Side 0 and then side 1 of the other rows.
var<workgroup> staged: array<vec4f, 2u * STAGE>;
#if OF_KEYS
var<workgroup> statistics: array<vec4f, $OTHERS>;
#end
var<workgroup> exchange: array<vec2f, $THREADS>;

#include attention/gradient_rows

// Adds a value up over the sharers, which are every other thread. Neighbours then read the same quads of the stage, and
// that takes half the time.
fn shared_sum(own: vec2f, thread: u32, subgroup_size: u32) -> vec2f {
    var sum = own;
    #for bit in SHARER_BITS
    if (2u << $bit) < subgroup_size {
        sum += subgroupShuffleXor(sum, 2u << $bit);
    } else {
        exchange[thread] = sum;
        workgroupBarrier();
        sum += exchange[thread ^ (2u << $bit)];
        workgroupBarrier();
    }
    #end
    return sum;
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) invocation: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) width: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    // As in `common/team.wgsl`, threads are numbered by subgroup if those are full.
    let is_full = subgroups * width == $THREADS;
    let thread = select(invocation, subgroup * width + lane, is_full);
    let subgroup_size = select(1u, width, is_full);
    let block = own_rows(workgroup_index(id, groups));
    if block.y >= row_count() { return; }
    head = block.x;
    origin = origins(head);
    let side = thread / 2u % $SHARERS;
    let row = block.y + (thread / (2u * $SHARERS) * 2u + thread % 2u) * $EACH;

    #for r in EACH
    #for q in SHARE_QUADS
    #for s in 2
    let own${s}_${r}_$q = quad_of($OF_KEYS, $s, row + $r, side + $q * $SHARERS);
    #end
    #for s in SIDES
    var sum${s}_${r}_$q = vec4f();
    #end
    #end
    #if OF_KEYS
    #else
    let mean$r = statistic(row + $r, 0u);
    var highest$r = LOWEST;
    var total$r = 0.0;
    #end
    #end

    let others = other_rows(block.y);
    #for f in FETCHES
    let at$f = (thread + $f * $THREADS) % STAGE;
    #for s in 2
    var next${s}_$f = quad_of(!$OF_KEYS, $s, others.x + at$f / QUADS, at$f % QUADS);
    #end
    #end
    #if OF_KEYS
    var next_statistics = statistics_of(others.x + thread % $OTHERS);
    #end
    for (var first = others.x; first < others.y; first += $OTHERS) {
        workgroupBarrier();
        #for f in FETCHES
        #for s in 2
        staged[$s * STAGE + at$f] = next${s}_$f;
        next${s}_$f = quad_of(!$OF_KEYS, $s, first + $OTHERS + at$f / QUADS, at$f % QUADS);
        #end
        #end
        #if OF_KEYS
        if thread < $OTHERS { statistics[thread] = next_statistics; }
        next_statistics = statistics_of(first + $OTHERS + thread % $OTHERS);
        #end
        workgroupBarrier();

        var done = args.zero;
        loop {
            #for o in AT_ONCE
            #for q in SHARE_QUADS
            #for s in 2
            let other${s}_${o}_$q = staged[$s * STAGE + (done + $o) * QUADS + side + $q * $SHARERS];
            #end
            #end
            #for r in EACH
            // A score, and the product that its slope comes from.
            var products_${o}_$r = vec2f();
            #end
            #for q in SHARE_QUADS
            #for e in 4
            #for r in EACH
            products_${o}_$r = fma(vec2(own0_${r}_$q[$e], own1_${r}_$q[$e]), vec2(other0_${o}_$q[$e], other1_${o}_$q[$e]), products_${o}_$r);
            #end
            #end
            #end
            #for r in EACH
            products_${o}_$r = shared_sum(products_${o}_$r, thread, subgroup_size);
            #if OF_KEYS
            let score_${o}_$r = score(origin, first + done + $o, row + $r, products_${o}_$r.x);
            #else
            let score_${o}_$r = score(origin, row + $r, first + done + $o, products_${o}_$r.x);
            #end
            #end
            #end

            #if OF_KEYS
            #else
            var rises = false;
            #for r in EACH
            var raised$r = highest$r;
            #for o in AT_ONCE
            raised$r = max(raised$r, score_${o}_$r);
            #end
            rises |= raised$r > highest$r + HEADROOM;
            #end
            if rises {
                #for r in EACH
                let fade$r = exp(highest$r - raised$r);
                highest$r = raised$r;
                total$r *= fade$r;
                #for q in SHARE_QUADS
                sum0_${r}_$q *= fade$r;
                #end
                #end
            }
            #end

            #for o in AT_ONCE
            #if OF_KEYS
            let known$o = statistics[done + $o];
            #end
            #for r in EACH
            #if OF_KEYS
            let weight_${o}_$r = select(0.0, exp(score_${o}_$r - known$o.x) * known$o.y, first + done + $o < args.queries);
            let slope_${o}_$r = weight_${o}_$r * (products_${o}_$r.y - known$o.z);
            #else
            let weight_${o}_$r = exp(score_${o}_$r - highest$r);
            let slope_${o}_$r = weight_${o}_$r * (products_${o}_$r.y - mean$r);
            total$r += weight_${o}_$r;
            #end
            #for q in SHARE_QUADS
            sum0_${r}_$q = fma(vec4(slope_${o}_$r), other0_${o}_$q, sum0_${r}_$q);
            #if OF_KEYS
            sum1_${r}_$q = fma(vec4(weight_${o}_$r), other1_${o}_$q, sum1_${r}_$q);
            #end
            #end
            #end
            #end
            // Adding a run-time 0 keeps a compiler from unrolling this loop.
            done += $AT_ONCE + args.zero;
            if done >= $OTHERS { break; }
        }
    }

    // The results go through one copy of the epilogue.
    #if OF_KEYS
    #else
    #for r in EACH
    // A sum of weights is at least 1, unless all are hidden.
    let inverse$r = 1.0 / select(total$r, 1.0, total$r < 0.5);
    #end
    #end
    for (var turn = 0u; turn < $EACH * $RESULT_QUADS + args.zero; turn++) {
        var result = vec4f();
        #for r in EACH
        #for q in SHARE_QUADS
        #if OF_KEYS
        #for s in 2
        result = select(result, sum${s}_${r}_$q, turn == $r * $RESULT_QUADS + ${SHARE_QUADS*s+q});
        #end
        #else
        result = select(result, sum0_${r}_$q * (inverse$r * scale()), turn == ${RESULT_QUADS*r+q});
        #end
        #end
        #if OF_KEYS
        #else
        result = select(result, vec4(highest$r, inverse$r, mean$r, 0.0), turn == ${RESULT_QUADS*r+SHARE_QUADS});
        #end
        #end
        let line = row + turn / $RESULT_QUADS;
        let own = turn % $RESULT_QUADS;
        #if OF_KEYS
        let quad = side + own % $SHARE_QUADS * $SHARERS;
        if line < row_count() { finish(4u * (((own / $SHARE_QUADS * args.batch + head) * row_count() + line) * QUADS + quad), result); }
        #else
        let quad = side + own * $SHARERS;
        if line < row_count() && quad <= QUADS { finish(4u * ((head * row_count() + line) * (QUADS + 1u) + quad), result); }
        #end
    }
}

// A query's highest score, one over its sum of weights, and its mean.
fn statistics_of(query: u32) -> vec4f {
    return vec4(statistic(query, 0u), statistic(query, 1u), statistic(query, 2u), 0.0);
}
