// Runs the fused program on ITEMS quads or single results, each at a row and column of a product's tile. All its
// loads come before its stores, so that the thread waits for memory once. A HALVED program has two
// neighbouring quads of products for each of its own. A convolution's program is given the row, which is its channel.

fn finish_in(tile: Tile, places: array<vec2u, $ITEMS>, products: array<$ITEM, $SHARE * $ITEMS>) {
    #for q in ITEMS
    let at$q = tile.corner + places[$q];
    let inside$q = all(at$q < vec2(args.m, args.n));
    #if BY_ROWS
    let col$q = min(at$q.x, args.m - 1u);
    #else
    let col$q = select(0u, at$q.y, at$q.y < args.n) / $SHARE;
    #end
    let i$q = select(0u, (tile.matrix * args.m + at$q.x) * args.n + at$q.y, inside$q) / $SHARE;
    #if HALVED
    let product$q = vec4(products[2 * $q].xz, products[2 * $q + 1].xz);
    let partner$q = vec4(products[2 * $q].yw, products[2 * $q + 1].yw);
    #else
    let product$q = products[$q];
    #if WIDE
    let partner$q = product$q.yxwz;
    #end
    #end
    #end
$PROGRAM
}
