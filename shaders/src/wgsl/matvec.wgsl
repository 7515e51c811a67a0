// The product for few rows, which is bound by reading the right matrix once.
// A team computes ROWS rows of four columns, and its lanes share out k.

fn work(thread: Thread) {
    let col_quads = (args.n + 3u) / 4u;
    let row_blocks = (args.m + $ROWS - 1u) / $ROWS;
    let col = thread.team % col_quads * 4u;
    let row = thread.team / col_quads % row_blocks * $ROWS;
    let batch = thread.team / col_quads / row_blocks;
    // Teams past the end still take part in barriers, with nothing to add.
    let live = batch < args.batch;
    let origins = vec2(origin_a(batch), origin_b(batch));

    #for r in ROWS
    var sum$r = vec4f();
    #end
    let step = 4u << args.lane_bits;
    for (var k = 4u * thread.lane; live && k < args.k; k += 2u * step) {
        // Two blocks a round keep more loads in flight.
        #for u in 2
        let b$u = fetch_b(origins.y, col, k + $u * step);
        let a$u = fetch_a(origins.x, row, k + $u * step);
        #end
        #for u in 2
        #for r in ROWS
        sum$r += by_k_b(b$u, k + $u * step) * transpose(by_k_a(a$u, k + $u * step))[$r];
        #end
        #end
    }

    #for r in ROWS
    sum$r = team_sum(sum$r, thread);
    #end

    // Every lane has every sum, so the lanes share out the epilogue too. It takes scalars.
    for (var e = thread.lane; live && e < 4u * $ROWS; e += 1u << args.lane_bits) {
        var sums = vec4f();
        #for r in ROWS
        sums = select(sums, sum$r, e / 4u == $r);
        #end
        let at = vec2(row + e / 4u, col + e % 4u);
        if at.x < args.m && at.y < args.n {
            finish((batch * args.m + at.x) * args.n + at.y, sums[e % 4u]);
        }
    }
}
