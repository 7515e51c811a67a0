// The same network, written for its own sizes. `by_hand.rs` adds the bindings, `row`, `add` and the calls of them.

struct Biases {
    first: array<vec4f, 16>,
    second: array<vec4f, 16>,
    last: array<vec4f, 1>,
}

fn level(uv: vec2f, cells: u32, first: u32, rows: u32) -> vec2f {
    let at = uv * f32(cells);
    let cell = min(vec2u(at), vec2(cells - 1u));
    let far = at - vec2f(cell);
    let x = cell.x + vec4(0u, 1u, 0u, 1u);
    let y = cell.y + vec4(0u, 0u, 1u, 1u);
    let side = cells + 1u;
    let corners = first + select((x ^ (y * 2654435761u)) & vec4(rows - 1u), x + y * side, side * side == rows);
    return mix(mix(row(corners.x), row(corners.y), far.x), mix(row(corners.z), row(corners.w), far.x), far.y);
}

fn unpacked(words: vec2u) -> vec4f {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}
