// Multiplies codes as integers, four bytes to an instruction. Each eight floats of the left matrix become integers of
// 16 bits that share a power of two, and are multiplied a byte at a time: as two digits.

// What stands for 0 in a code as `octet_of` gives it, unless there are zero points.
const TOP = select(0, 128, $BITS == 8);
const MIDDLE = $MIDDLE - TOP;

// Its first quad has the bits of the low and high digits, in the order of `Octet.codes`. The second has the value of
// a unit, the sum of the eight, and the bits of what their integers give with codes that are all -MIDDLE.
fn digits_of(values: mat2x4f) -> mat2x4f {
    let sizes = max(bitcast<vec4u>(values[0]) & vec4(0x7fffffffu), bitcast<vec4u>(values[1]) & vec4(0x7fffffffu));
    let largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    // With a little headroom, so that nothing is rounded up to 2¹⁵.
    let exponent = max((largest + 0x10000u) >> 23u, 15u);
    let per_unit = vec4(bitcast<f32>((268u - exponent) << 23u));
    // Floats of this size are integers. Their two low bytes are then the digits, each plus 128.
    const BIAS = 0x4b408080u;
    #for h in 2
    let whole$h = bitcast<vec4u>(fma(values[$h], per_unit, vec4(f32(0xc08080u))));
    #end
#if IN_NIBBLES
    let ordered = array(vec4(whole0.xz, whole1.xz), vec4(whole0.yw, whole1.yw));
#else
    let ordered = array(whole0, whole1);
#end
    #for h in 2
    let pairs$h = (ordered[$h].xy & vec2(0xffffu)) | (ordered[$h].zw << vec2(16u));
    let low$h = (pairs$h.x & 0x00ff00ffu) | ((pairs$h.y << 8u) & 0xff00ff00u);
    let high$h = ((pairs$h.x >> 8u) & 0x00ff00ffu) | (pairs$h.y & 0xff00ff00u);
    #end
    let total = bitcast<i32>(dot(whole0 + whole1, vec4(1u)) - 8u * (BIAS + args.zero));
    let unit = select(bitcast<f32>((exponent - 14u) << 23u), not_a_number(), largest >> 23u == 255u);
    return mat2x4(
        bitcast<vec4f>(vec4(low0, low1, high0, high1) ^ vec4(0x80808080u)),
        vec4(unit, bitcast<f32>(-MIDDLE * total), f32(total) * unit, 0.0),
    );
}

// Eight codes as signed bytes, their scale, and what is added to each value. Of nibbles, the even ones come first.
struct Octet {
    codes: vec2u,
    scale: f32,
    offset: f32,
}

// `k` is its first step.
fn octet_of(cell: PackedCell, octet: u32, k: u32) -> Octet {
#if IN_NIBBLES
    let word = from_word(cell, octet);
    var codes = (vec2(word.codes.x) >> vec2(0u, 4u)) & vec2(0x0f0f0f0fu);
    #if HAS_HIGH
    // Every other field is moved to a byte of its own, by halving the distances that are left.
    var high = (vec2(word.high.x) >> vec2(0u, $HIGH_BITS)) & vec2(select(0x55u, 0x3333u, $HIGH_BITS == 2));
    high = (high | (high << vec2(16u - 4u * $HIGH_BITS))) & vec2(((1u << (4u * $HIGH_BITS)) - 1u) * 0x10001u);
    high = (high | (high << vec2(8u - 2u * $HIGH_BITS))) & vec2(((1u << $HIGH_BITS) - 1u) * 0x01010101u);
    codes |= high << vec2(4u);
    #end
#else
    let codes = select(cell.codes.xy, cell.codes.zw, octet == 1u) ^ vec2(0x80808080u);
#end
    let scales = scales_of(cell.scales, k);
#if HAS_ZEROS
    return Octet(codes, scales.x, (f32(MIDDLE + TOP) - f32(cell.scales.zero)) * scales.x);
#else
    return Octet(codes, scales.x, scales.y);
#end
}

fn add_octet(sum: f32, octet: Octet, left: mat2x4f) -> f32 {
    let digits = bitcast<vec4u>(left[0]);
    let low = bitcast<i32>(left[1].y) + dot4I8Packed(octet.codes.x, digits.x) + dot4I8Packed(octet.codes.y, digits.y);
    let high = dot4I8Packed(octet.codes.x, digits.z) + dot4I8Packed(octet.codes.y, digits.w);
    let scaled = fma(f32(256 * high + low), left[1].x * octet.scale, sum);
    return select(scaled, fma(octet.offset, left[1].z, scaled), $HAS_ZEROS || $HAS_OFFSETS);
}
