// The product for few rows, which is bound by reading the right matrix once. A team computes ROWS rows of four columns.
// Its lanes share out k, in BLOCKS blocks of 4 a round. Most such products are one round, and mostly latency, so loads
// start as early as they can.

fn fetch_left(origin: u32, k: u32, step: u32) -> array<$A_FETCHED, $BLOCKS> {
    return array(
        #for u in BLOCKS
        fetch_a(origin, 0u, k + $u * step),
        #end
    );
}

fn fetch_right(origin: u32, col: u32, k: u32, step: u32) -> array<$B_FETCHED, 4 * $BLOCKS> {
    return array(
        #for u in BLOCKS
        #for e in 4
        #if B_ALONG_K
        fetch_b(origin, col + $e, k + $u * step),
        #else
        fetch_b(origin, col, k + $u * step + $e),
        #end
        #end
        #end
    );
}

fn work(thread: Thread, lanes: Lanes) {
    let col_quads = (args.n + 3u) / 4u;
    var place = vec3(0u, 0u, thread.team);
    // A single vector needs no division. Teams past the end take part in barriers, on the last matrix.
    if thread.team >= col_quads {
        let row_blocks = (args.m + $ROWS - 1u) / $ROWS;
        let outer = thread.team / col_quads;
        place = vec3(outer / row_blocks, outer % row_blocks, thread.team % col_quads);
    }
    let live = place.x < args.batch;
    let batch = min(place.x, args.batch - 1u);
    let row = place.y * $ROWS;
    let col = place.z * 4u;
    let origins = vec2(origin_a(batch), origin_b(batch));

    let step = 4u << args.lane_bits;
    let own_k = 4u * thread.lane;
    var right = fetch_right(origins.y, col, own_k, step);
#if LEFT_AHEAD
    var left = fetch_left(origins.x, own_k, step);
#end
    // Every lane will have every sum, so the lanes share out the epilogue too. The epilogue is one scalar wide.
    let start = (batch * args.m + row) * args.n + col;
    let size = select(vec2u(), min(vec2u($ROWS, 4u), vec2(args.m - row, args.n - col)), live);
    let inside0 = all(vec2(thread.lane / 4u, thread.lane % 4u) < size) && thread.lane % $SHARE == 0u;
    let i0 = (start + select(0u, thread.lane / 4u * args.n + thread.lane % 4u, inside0)) / $SHARE;
$LOADS
#if PROLOGUE
    prologue(thread.index, lanes.subgroup_size);
#end
    #for r in ROWS
    var sum$r = vec4f();
    #end
    var k = 0u;
    loop {
        #if LEFT_AHEAD
        // Without this barrier, a compiler that saves registers waits for a few loads at a time.
        workgroupBarrier();
        #end
        #for u in BLOCKS
        {
            let at = k + own_k + $u * step;
            // The block has a quad for each step of k.
            var block = mat4x4(
                #for e in 4
                values_b(right[4 * $u + $e], at + select(${e}u, 0u, $B_ALONG_K)),
                #end
            );
            #if B_ALONG_K
            block = transpose(block);
            #end
            #for r in ROWS
            #if LEFT_AHEAD
            let a$r = values_a(left[$u], at);
            #else
            let a$r = values_a(fetch_a(origins.x, row + $r, at), at);
            #end
            #for e in 4
            sum$r = fma(vec4(a$r[$e]), block[$e], sum$r);
            #end
            #end
        }
        #end
        k += $BLOCKS * step;
        if k >= args.k { break; }
        right = fetch_right(origins.y, col, k + own_k, step);
        #if LEFT_AHEAD
        left = fetch_left(origins.x, k + own_k, step);
        #end
    }

    let sums = array(
        #for r in ROWS
        team_sum(sum$r, thread, lanes),
        #end
    );
    let product0 = pick(sums, thread.lane);
    let partner0 = pick(sums, thread.lane ^ 1u);
$PROGRAM
    for (var e = thread.lane + step / 4u; e < 4u * size.x; e += step / 4u) {
        if e % 4u >= size.y || e % $SHARE != 0u { continue; }
        #if PARTNERS
        finish(start + e / 4u * args.n + e % 4u, pick(sums, e), pick(sums, e ^ 1u));
        #else
        finish(start + e / 4u * args.n + e % 4u, pick(sums, e));
        #end
    }
}

// Picks a sum without indexing, since an index that is not constant would put the sums in memory.
fn pick(sums: array<vec4f, $ROWS>, e: u32) -> f32 {
    var quad = vec4f();
    #for r in ROWS
    quad = select(quad, sums[$r], e / 4u == $r);
    #end
    let pair = select(quad.xy, quad.zw, (e & 2u) != 0u);
    return select(pair.x, pair.y, (e & 1u) != 0u);
}
