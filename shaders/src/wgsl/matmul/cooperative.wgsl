// The product of halves on matrix units, with sums in f32. Each subgroup of 32 holds BLOCKS_M by BLOCKS_N fragments of 16 by
// 16 results. The matrices are staged as in `tiled.wgsl`.

#include fragments/entry
#include fragments/factors staged_a staged_b
#include fragments/results

fn work(subgroup: u32, lane: u32, workgroup: u32) {
    let tile = own_tile(workgroup);
    if tile.first >= args.k { return; }
    let thread = 32u * subgroup + lane;
    // All subgroups are in one slice.
    let unit = subgroup;
    let slice = 0u;
    let own = 16u * vec2(unit / $UNITS_N * $BLOCKS_M, unit % $UNITS_N * $BLOCKS_N);
    let starts = vec2(fragment_a(own.x, 0u), fragment_b(own.y, 0u));

    #for f in FRAGMENTS
    var sum_$f = no_sums();
    #end

    var k = tile.first;
    var a_next = fetch_stage_a(tile.origins.x, tile.corner.x, k, thread);
    var b_next = fetch_stage_b(tile.origins.y, tile.corner.y, k, thread);
    // With its test at the top, NVIDIA's compiler unrolls this loop and takes five times as long.
    loop {
        stage_a(a_next, k, thread);
        stage_b(b_next, k, thread);
        workgroupBarrier();
        // Above the barrier, these loads would start before the stores, and so need registers of their own.
        a_next = fetch_stage_a(tile.origins.x, tile.corner.x, stage_after(k), thread);
        b_next = fetch_stage_b(tile.origins.y, tile.corner.y, stage_after(k), thread);

        #for s in STEPS
        {
            #for i in BLOCKS_M
            let a$i = left_${A_ORDER}_staged_a(starts.x + fragment_a(16u * $i, 16u * $s), PITCH_a);
            #end
            #for j in BLOCKS_N
            let b$j = right_${B_ORDER}_staged_b(starts.y + fragment_b(16u * $j, 16u * $s), PITCH_b);
            #for i in BLOCKS_M
            sum_${BLOCKS_N*i+j} = multiply_add(a$i, b$j, sum_${BLOCKS_N*i+j});
            #end
            #end
        }
        #end
        k += $DEPTH;
        if k >= tile.end { break; }
        workgroupBarrier();
    }

    // This stays a loop, since code that runs once is slow to fetch.
    var round = 0u;
    loop {
        #include fragments/round
        #for t in TOGETHER
        let fragment$t = finished_fragment(round, $t, slice);
        let corner$t = own + 16u * vec2(fragment$t / $BLOCKS_N, fragment$t % $BLOCKS_N);
        #end
        finish_in(tile, array(
            #for t in TOGETHER
            #for e in PLACES_EACH
            corner$t + place_in_fragment(lane, $e),
            #end
            #end
        ), products);
        round++;
        if $ROUNDS == 1 || round >= $ROUNDS + args.zero { break; }
    }
}
