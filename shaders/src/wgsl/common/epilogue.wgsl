// Runs the fused program on results of a product.

#if WIDE
fn finish(i0: u32, product0: vec4<$T>) {
    let partner0 = product0.yxwz;
#else
#if PARTNERS
fn finish(at: u32, product0: $T, partner0: $T) {
    let i0 = at / $SHARE;
#else
fn finish(i0: u32, product0: $T) {
#end
#end
$PROGRAM
}

// Four results from `col` on, in the row that starts at `start` and has `cols` columns.
fn finish_quad(start: u32, col: u32, cols: u32, products: vec4<$T>) {
    if col >= cols { return; }
#if WIDE
    finish(start + col, products);
#else
    var rest = products;
    for (var at = col; at < min(col + 4u, cols); at += $SHARE) {
        #if PARTNERS
        // Only a halved program comes here, since any other with partners takes quads.
        finish(start + at, rest.x, rest.y);
        #else
        finish(start + at, rest.x);
        #end
        rest = select(rest.yzwx, rest.zwxy, $SHARE == 2);
    }
#end
}
