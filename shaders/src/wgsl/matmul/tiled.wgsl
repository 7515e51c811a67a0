// The register-tiled product. A workgroup stages DEPTH steps of both matrices in workgroup
// memory, each thread adds outer products to its own blocks of results, and meanwhile the next
// stage is on its way from storage into registers, unless those are too few.
//
// With several SLICES, as many sets of threads share out each stage's steps and add up at the end.
// That keeps a core busy on a small tile.

// The quads across a tile of each matrix, and down a stage.
const A_QUADS = ${TILE_M}u / 4u;
const B_QUADS = ${TILE_N}u / 4u;
const K_QUADS = ${DEPTH}u / 4u;
const PADDING = select(1u, 0u, $DENSE);
const B_START = A_QUADS * $DEPTH + K_QUADS * PADDING;
const SLICE_THREADS = ${THREADS}u / $SLICES;

var<workgroup> staged: array<vec4f, $WORKGROUP_BYTES / 16>;

#if SPREADS
#else
// How far one of the blocks that a thread finishes lies from its first block.
fn owned_block(owned: u32, slice: u32) -> vec2u {
    let block = select(owned, 2u * owned + slice, $TRADES);
    return vec2(block / $BLOCKS_N * $UNITS_M, block % $BLOCKS_N * $UNITS_N);
}

// Runs the fused program on a block of four rows and four columns.
fn finish_block(tile: Tile, block: vec2u, sums: array<vec4f, 4>) {
    let corner = 4u * block;
    #if WIDE
    finish_in(tile, array(corner, corner + vec2(1u, 0u), corner + vec2(2u, 0u), corner + vec2(3u, 0u)), sums);
    #else
    #for r in 4
    let at$r = tile.corner + corner + vec2(${r}u, 0u);
    if at$r.x < args.m { finish_quad((tile.matrix * args.m + at$r.x) * args.n, at$r.y, args.n, sums[$r]); }
    #end
    #end
}
#end

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let tile = own_tile(workgroup_index(group, groups));
    if tile.first >= args.k { return; }

    // Each 32 neighbouring threads form a patch of 4 by 8, which reads the fewest distinct quads.
    let slice = thread / SLICE_THREADS % $SLICES;
    let place = thread % SLICE_THREADS;
    let patches_n = ${UNITS_N}u / 8u;
    let own = vec2(
        place / 32u / patches_n * 4u + ((place / 8u) & 2u) + (place & 1u),
        place / 32u % patches_n * 8u + ((place / 2u) & 7u),
    );
    let skipped = slice * (K_QUADS / $SLICES);
    let starts = (vec2(0u, B_START) + own + skipped * (4u * vec2(A_QUADS, B_QUADS) + PADDING))
        ^ (vec2(skipped) & vec2(SWIZZLE_a, SWIZZLE_b));

    #for i in BLOCKS_M
    #for j in BLOCKS_N
    #for r in 4
    var sum_${i}_${j}_$r = vec4f();
    #end
    #end
    #end

    var k = tile.first;
    #if LEAN
    loop {
        stage_a(0u, fetch_stage_a(tile.origins.x, tile.corner.x, k, thread), k, thread);
        stage_b(B_START, fetch_stage_b(tile.origins.y, tile.corner.y, k, thread), k, thread);
    #else
    var a_next = fetch_stage_a(tile.origins.x, tile.corner.x, k, thread);
    var b_next = fetch_stage_b(tile.origins.y, tile.corner.y, k, thread);
    loop {
        stage_a(0u, a_next, k, thread);
        stage_b(B_START, b_next, k, thread);
        a_next = fetch_stage_a(tile.origins.x, tile.corner.x, stage_after(k), thread);
        b_next = fetch_stage_b(tile.origins.y, tile.corner.y, stage_after(k), thread);
    #end
        // This barrier keeps the loads above it. Otherwise a compiler puts them off, to save registers.
        workgroupBarrier();

        #loop s in SLICE_DEPTH
            #for i in BLOCKS_M
            let a$i = staged[(starts.x ^ (($s / 4) & SWIZZLE_a)) + ($s * A_QUADS + $s / 4 * PADDING + $i * $UNITS_M)];
            #end
            #for j in BLOCKS_N
            let b${j}_0 = staged[(starts.y ^ (($s / 4) & SWIZZLE_b)) + ($s * B_QUADS + $s / 4 * PADDING + $j * $UNITS_N)];
            let b${j}_1 = b${j}_0.wzyx;
            let b${j}_2 = b${j}_0;
            let b${j}_3 = b${j}_1;
            #end
            // Odd rows run backwards, so each multiplication shares an operand with the one before.
            #for i in BLOCKS_M
            #for r in 4
            #for j in BLOCKS_N turning r
            sum_${i}_${j}_$r = fma(vec4(a$i[$r]), b${j}_$r, sum_${i}_${j}_$r);
            #end
            #end
            #end
        #end
        k += $DEPTH;
        // With the test last, NVIDIA's compiler moves fewer sums between registers in each round,
        // but writes the first round out again. That pays only with the most sums.
        #if CROWDED
        workgroupBarrier();
        if k >= tile.end { break; }
        #else
        if k >= tile.end { break; }
        workgroupBarrier();
        #end
    }
    #if SLICED
    workgroupBarrier();
    #end

#if SPREADS
    // A thread has one block. All threads share out the tile's results, which keeps the epilogue of each short.
    #for r in 4
    staged[(slice * $TILE_M + 4u * own.x + $r) * B_QUADS + own.y] = select(sum_0_0_$r, sum_0_0_$r.wzyx, $r % 2 == 1);
    #end
    workgroupBarrier();
    if thread * $WIDTH >= ${TILE_M}u * $TILE_N { return; }
    #for n in ITEMS
    let at$n = (thread + $n * $THREADS) * $WIDTH;
    var total$n = $ITEM();
    #for s in SLICES
    #if WIDE
    total$n += staged[$s * $TILE_M * B_QUADS + at$n / 4u];
    #else
    total$n += staged[$s * $TILE_M * B_QUADS + at$n / 4u][at$n % 4u];
    #end
    #end
    #end
    finish_in(tile, array(
        #for n in ITEMS
        vec2(at$n / $TILE_N, at$n % $TILE_N),
        #end
    ), array(
        #for n in ITEMS
        total$n,
        #end
    ));
#else
    #for i in BLOCKS_M
    #for j in BLOCKS_N
    #if CROWDED
    // Multiply by a run-time 1, so that the vector store does not pin the accumulators to aligned registers.
    #for r in 4
    sum_${i}_${j}_$r *= f32(min(args.batch, 1u));
    #end
    #end
    let sums_of_block_${BLOCKS_N*i+j} = array(sum_${i}_${j}_0, sum_${i}_${j}_1.wzyx, sum_${i}_${j}_2, sum_${i}_${j}_3.wzyx);
    #end
    #end

    // A thread finishes its OWNED blocks. Two slices trade, so that each gets every other block. Otherwise the first gets all.
    #for t in OWNED
    #if TRADES
    #for r in 4
    var total_${t}_$r = select(sums_of_block_${2*t+0}[$r], sums_of_block_${2*t+1}[$r], slice == 1u);
    staged[$r * $THREADS + thread] = select(sums_of_block_${2*t+1}[$r], sums_of_block_${2*t+0}[$r], slice == 1u);
    #end
    workgroupBarrier();
    #for r in 4
    total_${t}_$r += staged[$r * $THREADS + (thread ^ SLICE_THREADS)];
    #end
    workgroupBarrier();
    #else
    #if SLICED
    #for r in 4
    if slice > 0u { staged[$r * ($THREADS - SLICE_THREADS) + thread - SLICE_THREADS] = sums_of_block_$t[$r]; }
    #end
    workgroupBarrier();
    if slice > 0u { return; }
    #end
    #for r in 4
    var total_${t}_$r = sums_of_block_$t[$r];
    #for other in OTHER_SLICES
    total_${t}_$r += staged[$r * ($THREADS - SLICE_THREADS) + $other * SLICE_THREADS + thread];
    #end
    #end
    #end
    #end

    #if ROLLED
    // FXC takes seconds over a copy of the fused program for each block.
    var totals = array(
        #for t in OWNED
        array(total_${t}_0, total_${t}_1, total_${t}_2, total_${t}_3),
        #end
    );
    for (var at = 0u; at < $OWNED + args.zero; at++) {
        finish_block(tile, own + owned_block(at, slice), totals[at]);
    }
    #else
    #for t in OWNED
    finish_block(tile, own + owned_block($t, slice), array(total_${t}_0, total_${t}_1, total_${t}_2, total_${t}_3));
    #end
    #end
#end
}
