// Runs the fused program on results of a matrix product.

#if WIDE
fn finish(i0: u32, product: vec4f) {
#else
fn finish(i0: u32, product: f32) {
#end
$PROGRAM
}

fn finish_quad(batch: u32, row: u32, col: u32, products: vec4f) {
    if row >= args.m || col >= args.n { return; }
    let start = (batch * args.m + row) * args.n + col;
#if WIDE
    finish(start, products);
#else
    var rest = products;
    for (var i = start; i < start + min(4u, args.n - col); i++) {
        finish(i, rest.x);
        rest = rest.yzwx;
    }
#end
}
