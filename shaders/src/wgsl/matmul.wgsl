// The register-tiled product. A workgroup stages DEPTH steps of both matrices in workgroup
// memory, each thread adds outer products to its own blocks of results, and meanwhile the next
// stage is on its way from storage into registers.

// The quads across a tile of each matrix, and down a stage.
const A_QUADS = ${THREADS_M}u * $BLOCKS_M;
const B_QUADS = ${THREADS_N}u * $BLOCKS_N;
const K_QUADS = ${DEPTH}u / 4u;

// The stage holds A and then B, as one line of quads for each step of k. Every four lines are
// shifted by one more quad, so that threads which store along k meet different banks.
const B_START = A_QUADS * $DEPTH + K_QUADS;
var<workgroup> staged: array<vec4f, B_START + B_QUADS * $DEPTH + K_QUADS>;

// Where block `id` lies in a stage, as (quad across, quad of k), in the order of memory.
fn block_at(id: u32, quads: u32, along_k: bool) -> vec2u {
    return select(vec2(id % quads, id / quads), vec2(id / K_QUADS, id % K_QUADS), along_k);
}

fn stage(start: u32, quads: u32, at: vec2u, block: mat4x4f) {
    #for e in 4
    staged[start + at.y * (4u * quads + 1u) + at.x + $e * quads] = block[$e];
    #end
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let tile_size = 4u * vec2(A_QUADS, B_QUADS);
    let tiles = (vec2(args.m, args.n) + tile_size - 1u) / tile_size;
    let tile = group.y * groups.x + group.x;
    let batch = tile / (tiles.x * tiles.y);
    if batch >= args.batch { return; }
    let corner = vec2(tile / tiles.y % tiles.x, tile % tiles.y) * tile_size;
    let origins = vec2(origin_a(batch), origin_b(batch));

    // Each 32 neighbouring threads form a patch of 4 by 8, which reads the fewest distinct quads.
    let patches_n = ${THREADS_N}u / 8u;
    let own = vec2(
        thread / 32u / patches_n * 4u + (thread / 8u & 2u) + (thread & 1u),
        thread / 32u % patches_n * 8u + (thread / 2u & 7u),
    );

    #for i in BLOCKS_M
    #for j in BLOCKS_N
    #for r in 4
    var sum_${i}_${j}_$r = vec4f();
    #end
    #end
    #end

    #for f in A_FETCHES
    let a_at$f = block_at(thread + $f * $THREADS, A_QUADS, $A_ALONG_K);
    var a_next$f = fetch_a(origins.x, corner.x + 4u * a_at$f.x, 4u * a_at$f.y);
    #end
    #for f in B_FETCHES
    let b_at$f = block_at(thread + $f * $THREADS, B_QUADS, $B_ALONG_K);
    var b_next$f = fetch_b(origins.y, corner.y + 4u * b_at$f.x, 4u * b_at$f.y);
    #end
    for (var k = 0u; k < args.k; k += $DEPTH) {
        #for f in A_FETCHES
        stage(0u, A_QUADS, a_at$f, by_k_a(a_next$f, k + 4u * a_at$f.y));
        #end
        #for f in B_FETCHES
        stage(B_START, B_QUADS, b_at$f, by_k_b(b_next$f, k + 4u * b_at$f.y));
        #end
        workgroupBarrier();
        #for f in A_FETCHES
        a_next$f = fetch_a(origins.x, corner.x + 4u * a_at$f.x, k + $DEPTH + 4u * a_at$f.y);
        #end
        #for f in B_FETCHES
        b_next$f = fetch_b(origins.y, corner.y + 4u * b_at$f.x, k + $DEPTH + 4u * b_at$f.y);
        #end

        #for s in DEPTH
        {
            #for i in BLOCKS_M
            let a$i = staged[own.x + ($s * A_QUADS + $s / 4 + $i * $THREADS_M)];
            #end
            #for j in BLOCKS_N
            let b$j = staged[own.y + (B_START + $s * B_QUADS + $s / 4 + $j * $THREADS_N)];
            #end
            #for i in BLOCKS_M
            #for r in 4
            #for j in BLOCKS_N
            sum_${i}_${j}_$r = fma(vec4(a$i[$r]), b$j, sum_${i}_${j}_$r);
            #end
            #end
            #end
        }
        #end
        workgroupBarrier();
    }

    let first = corner + 4u * own;
    #for i in BLOCKS_M
    #for r in 4
    #for j in BLOCKS_N
    finish_quad(batch, first.x + $i * 4 * $THREADS_M + $r, first.y + $j * 4 * $THREADS_N, sum_${i}_${j}_$r);
    #end
    #end
    #end
}
