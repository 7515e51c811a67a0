// A quad of an operand that has a row for each of the kernel's. Places past its edges repeat the last.
fn rows_$OPERAND(row: u32, quad: u32) -> vec4<$T> {
    let start = args.a$OFFSET + min(row, args.rows - 1u) * args.a$ROW_STRIDE;
#if IN_QUADS
    return load4_$BINDING(start + 4u * quad);
#else
    let places = start + min(4u * quad + vec4(0u, 1u, 2u, 3u), vec4(${WIDTH}u - 1u)) * args.a$COLUMN_STRIDE;
    return vec4(load_$BINDING(places.x), load_$BINDING(places.y), load_$BINDING(places.z), load_$BINDING(places.w));
#end
}
