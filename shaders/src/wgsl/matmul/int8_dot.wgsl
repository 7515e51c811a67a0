// Multiplies codes by int8 dot products (DP4a), four bytes to an instruction. Each eight floats of the left matrix are
// quantised to 16-bit integers that share a power of two, and their low and high bytes are multiplied in turn.

// What stands for 0 in a code as `octet_of` gives it, unless there are zero points.
const TOP = select(0, 128, $BITS == 8);
const MIDDLE = $MIDDLE - TOP;

// Eight quantised activations, as words. A driver may flush or change a float, so no integer is ever held in one.
struct Quantized {
    // The low and the high bytes, in the order of `Octet.codes`.
    bytes: vec4u,
    // The integers' scale, their dot product with codes that are all -MIDDLE, their sum as a float, and that sum.
    sums: vec4u,
}

fn sums_of(unit: u32, total: i32) -> vec4u {
    return vec4(unit, bitcast<u32>(-MIDDLE * total), bitcast<u32>(f32(total)), bitcast<u32>(total));
}

fn quantize(values: mat2x4f) -> Quantized {
    let sizes = max(bitcast<vec4u>(values[0]) & vec4(0x7fffffffu), bitcast<vec4u>(values[1]) & vec4(0x7fffffffu));
    let largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    // The exponent has a little headroom, so that nothing rounds up past 0x7f7f, the most that two signed bytes hold.
    let exponent = max((largest + 0x20000u) >> 23u, 15u);
    let per_unit = vec4(bitcast<f32>((268u - exponent) << 23u));
    // Floats of this size are integers. Their two low bytes are then the int8 halves of a value, each plus 128.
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
    let sum = dot(whole0 + whole1, vec4(1u)) - 8u * (BIAS + args.zero);

    // An infinity's low bytes are 0, which stands for -0x8080, and the others beside it round to 0. So a unit of the
    // opposite infinity gives the right products, with no branch. Where an infinity is alone, `sum` has its bits less
    // BIAS. Two may cancel, so they give NaN.
    let sign = sum + BIAS - (255u << 23u);
    let infinite_unit = select(0xffffffffu, sign ^ (511u << 23u), (sign << 1u) == 0u);
    let is_finite = largest < (255u << 23u);
    let unit = select(infinite_unit, (exponent - 14u) << 23u, is_finite);
    let total = select(-0x8080, bitcast<i32>(sum), is_finite);
    return Quantized(vec4(low0, low1, high0, high1) ^ vec4(0x80808080u), sums_of(unit, total));
}

// Eight codes as signed bytes, their scale, and what is added to each value. Of nibbles, the even ones come first.
struct Octet {
    codes: vec2u,
    scale: f32,
    offset: f32,
}

// Unpacks one octet of a packet, whose first step is `k`.
fn octet_of(packet: Packet, octet: u32, k: u32) -> Octet {
#if IN_NIBBLES
    let word = from_word(packet, octet);
    #if IN_TWO_BITS
    // Each two codes are moved to a byte of their own.
    let apart = (word.codes.x & 0xffu) | ((word.codes.x << 8u) & 0xff0000u);
    var codes = (vec2(apart | (apart << 4u)) >> vec2(0u, 2u)) & vec2(0x03030303u);
    #else
    var codes = (vec2(word.codes.x) >> vec2(0u, 4u)) & vec2(0x0f0f0f0fu);
    #end
    #if HAS_HIGH
    // Every other field is moved to a byte of its own, by halving the distances that are left.
    var high = (vec2(word.high.x) >> vec2(0u, $HIGH_BITS)) & vec2(select(0x55u, 0x3333u, $HIGH_BITS == 2));
    high = (high | (high << vec2(16u - 4u * $HIGH_BITS))) & vec2(((1u << (4u * $HIGH_BITS)) - 1u) * 0x10001u);
    high = (high | (high << vec2(8u - 2u * $HIGH_BITS))) & vec2(((1u << $HIGH_BITS) - 1u) * 0x01010101u);
    codes |= high << vec2(${BITS}u);
    #end
#else
    let codes = select(packet.codes.xy, packet.codes.zw, octet == 1u) ^ vec2(0x80808080u);
#end
    let scales = scales_of(packet.scales, k);
#if HAS_ZEROS
    return Octet(codes, scales.x, (f32(MIDDLE + TOP) - f32(packet.scales.zero)) * scales.x);
#else
    return Octet(codes, scales.x, scales.y);
#end
}

fn add_octet(sum: f32, octet: Octet, left: Quantized) -> f32 {
    let bytes = left.bytes;
    let low = bitcast<i32>(left.sums.y) + dot4I8Packed(octet.codes.x, bytes.x) + dot4I8Packed(octet.codes.y, bytes.y);
    let high = dot4I8Packed(octet.codes.x, bytes.z) + dot4I8Packed(octet.codes.y, bytes.w);
    let product = f32(256 * high + low);
    let unit = bitcast<f32>(left.sums.x);
    if $HAS_ZEROS || $HAS_OFFSETS {
        return fma(fma(product, octet.scale, octet.offset * bitcast<f32>(left.sums.z)), unit, sum);
    }
    return fma(product, unit * octet.scale, sum);
}
