// Runs an elementwise program for each texel of a rectangle, and writes four of its values there. It is a compute shader
// for a storage texture, and a fragment shader for an attachment.

// What to give the GPU, so that it has nothing left to round. Each GPU would do that in its own way.
fn encoded(given: $SCALAR, is_alpha: bool) -> $SCALAR {
    var value = given;
#if TO_LINEAR
    #import to_linear
    value = select(to_linear(value), value, is_alpha);
#end
#if TO_SRGB
    #import to_srgb
    value = select(to_srgb(value), value, is_alpha);
#end
#if NORMALISED
    let most = f32(select(${MOST}u, ${MOST_ALPHA}u, is_alpha));
    let is_nan = (bitcast<u32>(given) & 0x7fffffffu) > 0x7f800000u;
    value = select(floor(clamp(value, -f32($SIGNED), 1.0) * most + 0.5) / most, 0.0, is_nan);
#end
#if SRGB
    #import to_linear
    value = select(to_linear(value), value, is_alpha);
#end
#if OF_HALVES
    #import round_to_f16
    value = round_to_f16(value);
#end
#if INTEGERS
    let most = $SCALAR(select(${MOST}u, ${MOST_ALPHA}u, is_alpha));
    value = clamp(value, select($SCALAR(), ~most, $SIGNED), most);
#end
    return value;
}

fn texel(column: u32, row: u32) -> vec4<$SCALAR> {
    let i0 = select(row, args.height - 1u - row, $FLIPPED) * args.width + column;
$PROGRAM
    return vec4(encoded($RED, false), encoded($GREEN, false), encoded($BLUE, false), encoded($ALPHA, true));
}

#if RENDERED
// One triangle over the whole attachment. The scissor leaves the rectangle.
@vertex
fn cover(@builtin(vertex_index) corner: u32) -> @builtin(position) vec4f {
    return vec4(vec2f(vec2(corner & 1u, corner >> 1u)) * 4.0 - 1.0, 0.0, 1.0);
}

@fragment
fn main(@builtin(position) position: vec4f) -> @location(0) vec4<$SCALAR> {
    // Helper invocations run outside the rectangle.
    let at = min(vec2u(position.xy) - vec2(args.a0, args.a1), vec2(args.width, args.height) - 1u);
    return texel(at.x, at.y);
}
#else
#if LAYERED
@group(0) @binding(0) var drawn: texture_storage_2d_array<$FORMAT, write>;
#else
@group(0) @binding(0) var drawn: texture_storage_2d<$FORMAT, write>;
#end

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let group = workgroup_index(id, groups);
    let across = (args.width + $TILE_WIDTH - 1u) / $TILE_WIDTH;
    let column = group % across * $TILE_WIDTH + thread % $TILE_WIDTH;
    let row = group / across * ($THREADS / $TILE_WIDTH) + thread / $TILE_WIDTH;
    if column >= args.width || row >= args.height { return; }
#if LAYERED
    textureStore(drawn, vec2(args.a0 + column, args.a1 + row), 0, texel(column, row));
#else
    textureStore(drawn, vec2(args.a0 + column, args.a1 + row), texel(column, row));
#end
}
#end
