// One triangle that covers the screen with `material`, which is put before this.

struct Corner {
    @builtin(position) position: vec4f,
    @location(0) uv: vec2f,
}

@vertex
fn corner(@builtin(vertex_index) index: u32) -> Corner {
    let uv = vec2f(vec2(index & 1u, index >> 1u)) * 2.0;
    return Corner(vec4(2.0 * uv.x - 1.0, 1.0 - 2.0 * uv.y, 0.0, 1.0), uv);
}

@fragment
fn shade(corner: Corner) -> @location(0) vec4f {
    // The network learns a picture's sRGB values, and the screen takes linear ones.
    let color = saturate(material(corner.uv));
    return vec4(select(pow((color + 0.055) / 1.055, vec3(2.4)), color / 12.92, color <= vec3(0.04045)), 1.0);
}
