// The product of halves on matrix units, with sums in f32. It is staged like the register-tiled
// one, and each subgroup of 32 holds BLOCKS_M by BLOCKS_N fragments of 16 by 16 results.

// A fragment's elements can be reached only through memory. Each subgroup has 16 rows of 5 quads.
var<workgroup> results: array<vec4f, $UNITS_M * $UNITS_N * 80>;

// The portable rounding would take as long as the product itself.
fn round_to_f16(x: f32) -> f32 {
    return f32(f16(x));
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let tile = own_tile(group.y * groups.x + group.x);
    if tile.first >= args.k { return; }
    let thread = 32u * subgroup + lane;
    let own = 16u * vec2(subgroup / $UNITS_N * $BLOCKS_M, subgroup % $UNITS_N * $BLOCKS_N);

    #for i in BLOCKS_M
    #for j in BLOCKS_N
    var sum_${i}_$j = coop_mat16x16<f32, C>();
    #end
    #end

    var a_next = fetch_stage_a(tile.origins.x, tile.corner.x, tile.first, thread);
    var b_next = fetch_stage_b(tile.origins.y, tile.corner.y, tile.first, thread);
    for (var k = tile.first; k < tile.end; k += $DEPTH) {
        stage_a(a_next, k, thread);
        stage_b(b_next, k, thread);
        workgroupBarrier();
        a_next = fetch_stage_a(tile.origins.x, tile.corner.x, k + $DEPTH, thread);
        b_next = fetch_stage_b(tile.origins.y, tile.corner.y, k + $DEPTH, thread);

        #for s in STEPS
        {
            #for i in BLOCKS_M
            let a$i = $LOAD_A<coop_mat16x16<f16, A>>(&staged_a[fragment_a(own.x, 0u) + fragment_a(16u * $i, 16u * $s)], PITCH_a);
            #end
            #for j in BLOCKS_N
            let b$j = $LOAD_B<coop_mat16x16<f16, B>>(&staged_b[fragment_b(own.y, 0u) + fragment_b(16u * $j, 16u * $s)], PITCH_b);
            #for i in BLOCKS_M
            sum_${i}_$j = coopMultiplyAdd(a$i, b$j, sum_${i}_$j);
            #end
            #end
        }
        #end
        workgroupBarrier();
    }

    // A thread takes two quads of each fragment, eight rows apart.
    let first = own + vec2(lane / 4u, lane % 4u * 4u);
    let result = 80u * subgroup + lane / 4u * 5u + lane % 4u;
    #for i in BLOCKS_M
    {
        #for j in BLOCKS_N
        coopStoreT(sum_${i}_$j, &results[80u * subgroup], 5u);
        workgroupBarrier();
        let upper$j = results[result];
        let lower$j = results[result + 40u];
        workgroupBarrier();
        #end
        let places = array(
            #for j in BLOCKS_N
            first + 16u * vec2u($i, $j),
            first + 16u * vec2u($i, $j) + vec2(8u, 0u),
            #end
        );
        finish_in(tile, places, array(
            #for j in BLOCKS_N
            upper$j, lower$j,
            #end
        ));
    }
    #end
}
