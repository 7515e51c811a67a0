// The product for few rows, which is bound by reading the right matrix once.
// A team computes ROWS rows of four columns. Its lanes share out k, in BLOCKS blocks of 4 a round.

fn fetch_round(origin: u32, col: u32, k: u32, step: u32) -> array<$B_FETCHED, 4 * $BLOCKS> {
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
    let row_blocks = (args.m + $ROWS - 1u) / $ROWS;
    let col = thread.team % col_quads * 4u;
    let row = thread.team / col_quads % row_blocks * $ROWS;
    // Teams past the end still take part in barriers, and repeat the last matrix.
    let live = thread.team / col_quads / row_blocks < args.batch;
    let batch = min(thread.team / col_quads / row_blocks, args.batch - 1u);
    let origins = vec2(origin_a(batch), origin_b(batch));

    let step = 4u << args.lane_bits;
    var k = 4u * thread.lane;
    var fetched = fetch_round(origins.y, col, k, step);
#if PROLOGUE
    prologue(thread.index, lanes.subgroup_size);
#end
    #for r in ROWS
    var sum$r = vec4f();
    #end
    loop {
        #for u in BLOCKS
        {
            let at = k + $u * step;
            let block = mat4x4(
                #for e in 4
                values_b(fetched[4 * $u + $e], at + select(${e}u, 0u, $B_ALONG_K)),
                #end
            );
            #for r in ROWS
            let a$r = values_a(fetch_a(origins.x, row + $r, at), at);
            #if B_ALONG_K
            sum$r += a$r * block;
            #else
            sum$r += block * a$r;
            #end
            #end
        }
        #end
        k += $BLOCKS * step;
        if k >= args.k { break; }
        fetched = fetch_round(origins.y, col, k, step);
    }

    #for r in ROWS
    sum$r = team_sum(sum$r, thread, lanes);
    #end

    // Every lane has every sum, so the lanes share out the epilogue too. It takes scalars.
    for (var e = thread.lane; live && e < 4u * $ROWS; e += 1u << args.lane_bits) {
        var sums = vec4f();
        #for r in ROWS
        sums = select(sums, sum$r, e / 4u == $r);
        #end
        let at = vec2(row + e / 4u, col + e % 4u);
        if at.x < args.m && at.y < args.n {
            let pair = select(sums.xy, sums.zw, (e & 2u) != 0u);
            finish((batch * args.m + at.x) * args.n + at.y, select(pair.x, pair.y, (e & 1u) != 0u));
        }
    }
}
