// Which part of a product a workgroup computes.

struct Tile {
    // The first row and column.
    corner: vec2u,
    origins: vec2u,
    // The steps of k. When a product is split, each part's sums go to a matrix of their own.
    first: u32,
    end: u32,
    matrix: u32,
}

fn own_tile(workgroup: u32) -> Tile {
    // Tiles go down bands of this many rows, so that those in flight share more of the cache.
    const BAND = 8u;
    let size = vec2u($TILE_M, $TILE_N);
    let tiles = (vec2(args.m, args.n) + size - 1u) / size;
    let matrix = workgroup / (tiles.x * tiles.y);
    let tile = workgroup % (tiles.x * tiles.y);
    let top = tile / (BAND * tiles.y) * BAND;
    let height = min(BAND, tiles.x - top);
    let within = tile - top * tiles.y;
    let batch = matrix % args.batch;
    let first = matrix / args.batch * args.part_k;
    return Tile(
        vec2(top + within % height, within / height) * size,
        vec2(origin_a(batch), origin_b(batch)),
        first,
        min(first + args.part_k, args.k),
        matrix,
    );
}

// The stage to fetch while that at `k` is worked on. A WHOLE product clamps no single step, so it
// fetches its last stage twice.
fn stage_after(k: u32) -> u32 {
    return select(k + $DEPTH, min(k + $DEPTH, args.k - $DEPTH), $WHOLE);
}

// Runs the fused program on QUADS quads, each at a row and column of the tile. All its loads come
// before its stores, so that the thread waits for memory once.
fn finish_in(tile: Tile, places: array<vec2u, $QUADS>, products: array<vec4f, $QUADS>) {
    #for q in QUADS
    let at$q = tile.corner + places[$q];
    let start$q = (tile.matrix * args.m + at$q.x) * args.n;
    #if WIDE
    let inside$q = all(at$q < vec2(args.m, args.n));
    let i$q = select(0u, start$q + at$q.y, inside$q);
    let product$q = products[$q];
    #else
    if at$q.x < args.m { finish_quad(start$q, at$q.y, args.n, products[$q]); }
    #end
    #end
    #if WIDE
$PROGRAM
    #end
}
