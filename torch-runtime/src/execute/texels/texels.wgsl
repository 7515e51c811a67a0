// Texels to and from the words that a copy would move. The format comes before this text, as the
// constants BGRA, HALVES, FLOAT and SRGB, and so do `picture` and `texel`, which loads from it.
// The GPU decodes and encodes sRGB formats, which we undo.

@group(0) @binding(1) var<storage, read_write> loaded: array<u32>;
@group(0) @binding(2) var<storage, read> drawn: array<u32>;

@compute @workgroup_size(64)
fn load(@builtin(global_invocation_id) id: vec3u) {
    let size = textureDimensions(picture);
    if id.x >= size.x { return; }
    let at = id.y * (arrayLength(&loaded) / size.y) + id.x * select(1u, 2u, HALVES);
    var color = texel(id.xy);
    if FLOAT {
        loaded[at] = bitcast<u32>(color.r);
    } else if HALVES {
        loaded[at] = pack2x16float(color.rg);
        loaded[at + 1u] = pack2x16float(color.ba);
    } else {
        if SRGB {
            let curve = 1.055 * pow(color.rgb, vec3(1.0 / 2.4)) - 0.055;
            color = vec4(select(curve, 12.92 * color.rgb, color.rgb <= vec3(0.0031308)), color.a);
        }
        loaded[at] = pack4x8unorm(select(color, color.bgra, BGRA));
    }
}

struct Pixel {
    @builtin(position) position: vec4f,
    @location(0) @interpolate(flat, either) pitch: u32,
}

// One triangle over the whole target.
@vertex
fn cover(@builtin(vertex_index) corner: u32, @builtin(instance_index) pitch: u32) -> Pixel {
    return Pixel(vec4(vec2f(vec2(corner & 1u, corner >> 1u)) * 4.0 - 1.0, 0.0, 1.0), pitch);
}

@fragment
fn draw(pixel: Pixel) -> @location(0) vec4f {
    let at = u32(pixel.position.y) * pixel.pitch + u32(pixel.position.x);
    if FLOAT { return vec4(bitcast<f32>(drawn[at]), 0.0, 0.0, 1.0); }
    if HALVES { return vec4(unpack2x16float(drawn[2u * at]), unpack2x16float(drawn[2u * at + 1u])); }
    var color = unpack4x8unorm(drawn[at]);
    if SRGB {
        let curve = pow((color.rgb + 0.055) / 1.055, vec3(2.4));
        color = vec4(select(curve, color.rgb / 12.92, color.rgb <= vec3(0.04045)), color.a);
    }
    return select(color, color.bgra, BGRA);
}
