// A stage's elementwise work on one quad. A tile gets zeros past the last row and the last column, which add nothing to
// any sum.
fn work_$STAGE(first: u32, row: u32, quad: u32, product: vec4f) {
    let at = row * $PITCH + quad;
    let is_inside = vec4(first + row < args.rows) & (4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(${WIDTH}u));
$VALUES
$STORES
}
