// Runs the fused program on results of a product.

#if WIDE
fn finish(i0: u32, product0: vec4<$T>) {
#else
fn finish(i0: u32, product0: $T) {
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
    for (var at = col; at < min(col + 4u, cols); at++) {
        finish(start + at, rest.x);
        rest = rest.yzwx;
    }
#end
}
