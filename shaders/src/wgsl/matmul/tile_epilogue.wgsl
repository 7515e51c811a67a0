// Runs the fused program on QUADS quads, each at a row and column of a product's tile. All its
// loads come before its stores, so that the thread waits for memory once. A HALVED program has two
// neighbouring quads of products for each of its own.

fn finish_in(tile: Tile, places: array<vec2u, $QUADS>, products: array<vec4f, $SHARE * $QUADS>) {
    #for q in QUADS
    let at$q = tile.corner + places[$q];
    let inside$q = all(at$q < vec2(args.m, args.n));
    let col$q = select(0u, at$q.y, at$q.y < args.n) / $SHARE;
    let i$q = select(0u, (tile.matrix * args.m + at$q.x) * args.n + at$q.y, inside$q) / $SHARE;
    #if HALVED
    let product$q = vec4(products[2 * $q].xz, products[2 * $q + 1].xz);
    let partner$q = vec4(products[2 * $q].yw, products[2 * $q + 1].yw);
    #else
    let product$q = products[$q];
    let partner$q = product$q.yxwz;
    #end
    #end
$PROGRAM
}
