// The product of halves on matrix units, with sums in f32. Its matrices are staged as in `tiled.wgsl`, and each
// subgroup of 32 holds BLOCKS_M by BLOCKS_N fragments of 16 by 16 results.

#include fragments/entry
#include fragments/factors staged_a staged_b
#include fragments/sums results
#import subgroup_barrier

// A fragment's elements can be reached only through memory. Each subgroup has 16 rows of 4 quads. The rows have no
// padding, since a core would then hold only one workgroup of 128 by 128, and not two.
var<workgroup> results: array<vec4f, $UNITS_M * $UNITS_N * 64>;

fn work(subgroup: u32, lane: u32, workgroup: u32) {
    let tile = own_tile(workgroup);
    if tile.first >= args.k { return; }
    let thread = 32u * subgroup + lane;
    let own = 16u * vec2(subgroup / $UNITS_N * $BLOCKS_M, subgroup % $UNITS_N * $BLOCKS_N);

    #for i in BLOCKS_M
    #for j in BLOCKS_N
    var sum_${i}_$j = no_sums();
    #end
    #end

    var a_next = fetch_stage_a(tile.origins.x, tile.corner.x, tile.first, thread);
    var b_next = fetch_stage_b(tile.origins.y, tile.corner.y, tile.first, thread);
    // With its test at the top, NVIDIA's compiler unrolls this loop and takes five times as long.
    var k = tile.first;
    loop {
        stage_a(a_next, k, thread);
        stage_b(b_next, k, thread);
        a_next = fetch_stage_a(tile.origins.x, tile.corner.x, stage_after(k), thread);
        b_next = fetch_stage_b(tile.origins.y, tile.corner.y, stage_after(k), thread);
        workgroupBarrier();

        #for s in STEPS
        {
            #for i in BLOCKS_M
            let a$i = left_${A_ORDER}_staged_a(fragment_a(own.x, 0u) + fragment_a(16u * $i, 16u * $s), PITCH_a);
            #end
            #for j in BLOCKS_N
            let b$j = right_${B_ORDER}_staged_b(fragment_b(own.y, 0u) + fragment_b(16u * $j, 16u * $s), PITCH_b);
            #for i in BLOCKS_M
            sum_${i}_$j = coopMultiplyAdd(a$i, b$j, sum_${i}_$j);
            #end
            #end
        }
        #end
        k += $DEPTH;
        if k >= tile.end { break; }
        workgroupBarrier();
    }

#if WIDE
    // A thread takes two quads of each fragment: eight rows apart, or side by side for a HALVED program.
    let quad = $SHARE * lane;
    let first = own + vec2(quad / 4u, quad % 4u * 4u);
    let result = 64u * subgroup + quad;
    #for i in BLOCKS_M
    {
        #for j in BLOCKS_N
        store_rows_results(sum_${i}_$j, 64u * subgroup, 4u);
        subgroup_barrier();
        let upper$j = results[result];
        let lower$j = results[result + select(32u, 1u, $HALVED)];
        subgroup_barrier();
        #end
        let places = array(
            #for j in BLOCKS_N
            first + 16u * vec2u($i, $j),
            #if HALVED
            #else
            first + 16u * vec2u($i, $j) + vec2(8u, 0u),
            #end
            #end
        );
        finish_in(tile, places, array(
            #for j in BLOCKS_N
            upper$j, lower$j,
            #end
        ));
    }
    #end
#else
    #for i in BLOCKS_M
    #for j in BLOCKS_N
    store_rows_results(sum_${i}_$j, 64u * subgroup, 4u);
    finish_fragment(tile, own + 16u * vec2u($i, $j), 64u * subgroup, lane);
    #end
    #end
#end
}

// Where rows do not start at quads, neighbouring threads take neighbouring results.
#if WIDE
#else
fn finish_fragment(tile: Tile, corner: vec2u, start: u32, lane: u32) {
    subgroup_barrier();
    let first = tile.corner + corner;
    let col = first.y + lane % 16u;
    let rows = select(0u, min(16u, args.m - first.x), first.x < args.m && col < args.n);
    for (var row = lane / 16u; row < rows; row += 2u) {
        let product = results[start + 4u * row + lane % 16u / 4u][lane % 4u];
        finish((tile.matrix * args.m + first.x + row) * args.n + col, product);
    }
    subgroup_barrier();
}
#end
