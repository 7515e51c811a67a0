// A triangle for each boid, coloured by its heading. The world's SIDE comes before this text.

struct Corner {
    @builtin(position) position: vec4f,
    @location(0) color: vec3f,
}

@vertex
fn place(
    @builtin(vertex_index) corner: u32,
    @location(0) position: vec2f,
    @location(1) velocity: vec2f,
) -> Corner {
    let ahead = normalize(velocity);
    let shape = array(vec2(0.5, 0.0), vec2(-0.25, 0.2), vec2(-0.25, -0.2));
    let at = (position + mat2x2(ahead, vec2(-ahead.y, ahead.x)) * shape[corner]) / SIDE;
    let color = 0.55 + 0.45 * cos(atan2(ahead.y, ahead.x) + vec3(0.0, 2.1, 4.2));
    return Corner(vec4(2.0 * at.x - 1.0, 1.0 - 2.0 * at.y, 0.0, 1.0), color);
}

@fragment
fn paint(corner: Corner) -> @location(0) vec4f {
    return vec4(corner.color, 1.0);
}
