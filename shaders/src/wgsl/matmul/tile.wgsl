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
    // A division takes a hundred cycles, so those that most small products do not need are skipped.
    var tile = workgroup;
    var matrix = 0u;
    var batch = 0u;
    var first = 0u;
    var top = 0u;
    if tile >= tiles.x * tiles.y {
        matrix = tile / (tiles.x * tiles.y);
        tile %= tiles.x * tiles.y;
        batch = matrix % args.batch;
        first = matrix / args.batch * args.part_k;
    }
    if tile >= BAND * tiles.y { top = tile / (BAND * tiles.y) * BAND; }
    let height = min(BAND, tiles.x - top);
    let within = tile - top * tiles.y;
    return Tile(
        vec2(top + within % height, within / height) * size,
        vec2(origin_a(batch), origin_b(batch)),
        first,
        min(first + args.part_k, args.k),
        matrix,
    );
}

// The stage to fetch while the stage at `k` is worked on. A WHOLE product clamps no single step, so it fetches its last
// stage twice.
fn stage_after(k: u32) -> u32 {
    return select(k + $DEPTH, min(k + $DEPTH, args.k - $DEPTH), $WHOLE);
}
