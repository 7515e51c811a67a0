// Runs the fused program on QUADS quads, each at a row and column of a product's tile. All its
// loads come before its stores, so that the thread waits for memory once.

fn finish_in(tile: Tile, places: array<vec2u, $QUADS>, products: array<vec4f, $QUADS>) {
    #for q in QUADS
    let at$q = tile.corner + places[$q];
    let inside$q = all(at$q < vec2(args.m, args.n));
    let col$q = select(0u, at$q.y, at$q.y < args.n);
    let i$q = select(0u, (tile.matrix * args.m + at$q.x) * args.n + at$q.y, inside$q);
    let product$q = products[$q];
    #end
$PROGRAM
}
