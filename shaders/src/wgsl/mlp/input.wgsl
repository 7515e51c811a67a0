// Four inputs of the first layer. Rows past the last repeat the last row, and columns past the last are 0.
fn input_quad(row: u32, col: u32) -> vec4f {
    let start = args.a$INPUT_OFFSET + min(row, args.rows - 1u) * args.input_row;
    let cols = col + vec4(0u, 1u, 2u, 3u);
#if IN_QUADS
    let values = load4_$INPUT(start + min(col, ${INPUTS}u - 4u));
#else
    let places = start + min(cols, vec4(${INPUTS}u - 1u)) * args.input_column;
    let values = vec4(load_$INPUT(places.x), load_$INPUT(places.y), load_$INPUT(places.z), load_$INPUT(places.w));
#end
    return select(vec4f(), values, cols < vec4(${INPUTS}u));
}
