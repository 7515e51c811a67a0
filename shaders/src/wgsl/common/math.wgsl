// Scalar functions with PyTorch's results where WGSL's are undefined, or differ between drivers.
// Each stands after those that it calls, and ends with a brace in the first column.

// The same bits, which a compiler cannot see. Metal's compiler assumes that no float is infinite or NaN, and deletes
// the code in which it sees one.
fn opaque(bits: u32) -> u32 {
    return bits | args.zero;
}

fn infinity() -> f32 {
    return bitcast<f32>(opaque(0x7f800000u));
}

fn not_a_number() -> f32 {
    return bitcast<f32>(opaque(0x7fc00000u));
}

// Orders workgroup memory within a subgroup. On matrix units the runtime narrows it, so that the others need not wait.
fn subgroup_barrier() {
    workgroupBarrier();
}

// Compilers may assume that `x != x` is false, so these look at bits.
fn is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & opaque(0x7fffffffu)) > 0x7f800000u;
}

fn is_nonzero(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) != 0u;
}

fn differs(a: f32, b: f32) -> bool {
    return (a != b) | is_nan(a) | is_nan(b);
}

// Rounds to nearest, ties to even. Drivers differ in how they round a conversion, and may drop one that is converted
// straight back. So this adds 2¹³ times the leading bit, which leaves a sum with the last place of a half, and takes that
// off again. The factor of 1 keeps a compiler from cancelling the two.
fn round_to_f16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let exponent = opaque(0x7f800000u);
    let leading = bitcast<f32>(max(bits & exponent, 0x38800000u));
    // Mesa drops the `abs` of what it takes to be positive, such as `inverseSqrt(-0.0)`.
    let size = bitcast<f32>(bits & 0x7fffffffu);
    let rounded = fma(fma(leading, 8192.0, size), bitcast<f32>(opaque(0x3f800000u)), leading * -8192.0);
    return bitcast<f32>(select(bitcast<u32>(rounded), exponent, size >= 65520.0) | (bits & 0x80000000u));
}

// WGSL does not say how an infinity is packed. SwiftShader makes it a NaN, which spills into the other half.
fn half_bits(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let is_infinite = (bits & 0x7fffffffu) == opaque(0x7f800000u);
    return select(pack2x16float(vec2(x, 0.0)) & 0xffffu, ((bits >> 16u) & 0x8000u) | 0x7c00u, is_infinite);
}

fn pack_halves(pair: vec2f) -> u32 {
    return half_bits(pair.x) | (half_bits(pair.y) << 16u);
}

fn max_f32(a: f32, b: f32) -> f32 {
    return select(max(a, b), not_a_number(), is_nan(a) | is_nan(b));
}

fn min_f32(a: f32, b: f32) -> f32 {
    return select(min(a, b), not_a_number(), is_nan(a) | is_nan(b));
}

fn relu_f32(x: f32) -> f32 {
    return select(max(x, 0.0), x, is_nan(x));
}

fn sign_f32(x: f32) -> f32 {
    return select(f32(x > 0.0) - f32(x < 0.0), 0.0, is_nan(x));
}

fn is_finite(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) < opaque(0x7f800000u);
}

// Four values that halves can hold. They are nearly always finite, and then need no care.
fn pack_quad(quad: vec4f) -> vec2u {
    var words = vec2(pack2x16float(quad.xy), pack2x16float(quad.zw));
    if !is_finite((quad.x + quad.y) + (quad.z + quad.w)) { words = vec2(pack_halves(quad.xy), pack_halves(quad.zw)); }
    return words;
}

// A GPU's quotient or root may be off in its last place, which `floor` would make a whole step. A GPU also divides
// through the reciprocal, which past 2¹²⁶ is too small to keep.
fn div_f32(a: f32, b: f32) -> f32 {
    let scale = select(1.0, 0.25, abs(b) > 8e37);
    let quotient = (a * scale) / (b * scale);
    let whole = round(quotient);
    return select(quotient, whole, whole * b == a);
}

fn sqrt_f32(x: f32) -> f32 {
    let whole = round(sqrt(x));
    return select(sqrt(x), whole, whole * whole == x);
}

// Interpolates from the nearer end, so that both ends are exact.
fn lerp_f32(start: f32, end: f32, weight: f32) -> f32 {
    let near = abs(weight) < 0.5;
    return select(end, start, near) + select(weight - 1.0, weight, near) * (end - start);
}

// log(1 + x) for x from -0.3 to 0.42, as the series of 2·atanh(x / (2 + x)). WGSL's `log` has an error there that does
// not shrink with the result.
fn log_near_one(x: f32) -> f32 {
    let z = x / (2.0 + x);
    let s = z * z;
    return 2.0 * z * (1.0 + s * (1.0 / 3.0 + s * (0.2 + s * (1.0 / 7.0 + s / 9.0))));
}

// `inside` where x is positive and finite, and elsewhere what every logarithm gives.
fn log_or_edge(x: f32, inside: f32) -> f32 {
    let edge = select(select(not_a_number(), x, x > 0.0), -infinity(), x == 0.0);
    return select(edge, inside, (x > 0.0) & is_finite(x));
}

fn log_f32(x: f32) -> f32 {
    return log_or_edge(x, select(log(x), log_near_one(x - 1.0), abs(x - 1.0) < 0.3));
}

fn log1p_f32(x: f32) -> f32 {
    return select(log_or_edge(1.0 + x, log(1.0 + x)), log_near_one(x), abs(x) < 0.3);
}

// Exact at powers of two. The mantissa is taken from √½ to √2.
fn log2_f32(x: f32) -> f32 {
    let exponent = (bitcast<i32>(x) - 0x3f3504f3) >> 23u;
    let mantissa = bitcast<f32>(bitcast<i32>(x) - (exponent << 23u));
    return log_or_edge(x, f32(exponent) + log_near_one(mantissa - 1.0) * 1.4426950409);
}

// Raises to an integer power by squaring, so that small powers are exact.
fn whole_power(base: f32, power: f32) -> f32 {
    var result = 1.0;
    var factor = base;
    for (var left = u32(abs(power)); left != 0u; left >>= 1u) {
        result *= select(1.0, factor, (left & 1u) != 0u);
        factor *= factor;
    }
    return select(result, 1.0 / result, power < 0.0);
}

// Exact at powers of ten, since the logarithm is counted from the nearest power.
fn log10_f32(x: f32) -> f32 {
    let exponent = clamp(round(log2(select(1.0, x, x > 0.0)) * 0.3010299957), -37.0, 37.0);
    let power = whole_power(10.0, exponent);
    return log_or_edge(x, exponent + log_f32(div_f32(x, power)) * 0.4342944819);
}

// SwiftShader's exponentials turn a NaN into a number, so these pass it on themselves.
fn exp_f32(x: f32) -> f32 {
    return select(exp(x), x, is_nan(x));
}

fn exp2_f32(x: f32) -> f32 {
    return select(exp2(x), x, is_nan(x));
}

fn expm1_f32(x: f32) -> f32 {
    let near = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0 + x / 720.0)))));
    return select(exp_f32(x) - 1.0, near, abs(x) < 0.25);
}

// The fraction of a turn in an angle of 2¹³ or more, in 32 bits (Payne and Hanek's reduction). The mantissa is
// multiplied by those 64 bits of 1 / 2π that give neither whole turns nor too little to matter.
fn fraction_of_turn(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let first = ((bits >> 23u) & 255u) - 118u;
    var words = vec3(0u, 0x28be60dbu, 0x9391054au);
    words = select(words, vec3(words.yz, 0x7f09d5f4u), first >= 32u);
    words = select(words, vec3(words.yz, 0x7d4d3770u), first >= 64u);
    words = select(words, vec3(words.yz, 0x36d8a566u), first >= 96u);
    words = select(words, vec3(words.yz, 0x4f10e410u), first >= 128u);
    let window = (words.xy << vec2(first & 31u)) | ((words.yz >> vec2(1u)) >> vec2(31u - (first & 31u)));
    let mantissa = (bits & 0x7fffffu) | 0x800000u;
    let turn = mantissa * window.x + u32(f32(mantissa) * f32(window.y) * 2.3283064365e-10);
    return select(turn, 0u - turn, x < 0.0);
}

// The sine of an angle below 2¹³ and some quarter turns. WGSL's `sin` may be off by 2⁻¹¹, and by any amount past one
// turn. Quarter turns are taken away in three parts, of which the first two are short enough to multiply exactly, and
// the rest is a Taylor series.
fn near_sine(x: f32, shift: i32) -> f32 {
    let quarters = round(x * 0.6366197724);
    let r = fma(quarters, -7.549789955e-8, fma(quarters, -4.837512970e-4, fma(quarters, -1.5703125, x)));
    let s = r * r;
    let sine = r + r * s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0))));
    let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0))));
    let quadrant = i32(quarters) + shift;
    let size = select(sine, cosine, (quadrant & 1) != 0);
    return select(size, -size, (quadrant & 2) != 0);
}

// `near_sine` for an angle of any size.
fn shifted_sine(x: f32, shift: i32) -> f32 {
    var near = x;
    var quarters = shift;
    if abs(x) >= 8192.0 {
        let turn = fraction_of_turn(x) + 0x20000000u;
        near = f32(i32(turn & 0x3fffffffu) - 0x20000000) * 1.4629180793e-9;
        quarters += i32(turn >> 30u);
    }
    return select(not_a_number(), near_sine(near, quarters), is_finite(x));
}

fn sin_f32(x: f32) -> f32 {
    return shifted_sine(x, 0);
}

fn cos_f32(x: f32) -> f32 {
    return shifted_sine(x, 1);
}

// WGSL's `atan2` may be off by 4096 units in the last place. This is the Taylor series within π/8.
fn atan2_f32(y: f32, x: f32) -> f32 {
    let small = min(abs(x), abs(y));
    let large = max(abs(x), abs(y));
    let ratio = select(select(small / large, 1.0, small == large), 0.0, small == 0.0);
    let far = ratio > 0.4142135624;
    let z = select(ratio, (ratio - 1.0) / (ratio + 1.0), far);
    let s = z * z;
    let series = 1.0 - s * (1.0 / 3.0 - s * (0.2 - s * (1.0 / 7.0 - s * (1.0 / 9.0 - s * (1.0 / 11.0 - s / 13.0)))));
    var angle = z * series + select(0.0, 0.7853981634, far);
    angle = select(angle, 1.5707963268 - angle, abs(y) > abs(x));
    angle = select(angle, 3.1415926536 - angle, bitcast<i32>(x) < 0);
    angle = select(angle, -angle, bitcast<i32>(y) < 0);
    return select(angle, not_a_number(), is_nan(x) | is_nan(y));
}

// An exact remainder, by long division of the mantissas, eight bits at a time.
fn fmod_f32(a: f32, b: f32) -> f32 {
    let sizes = bitcast<vec2u>(vec2(a, b)) & vec2(0x7fffffffu);
    let exponents = max(sizes >> vec2(23u), vec2(1u));
    let mantissas = max(sizes - ((exponents - 1u) << vec2(23u)), vec2(1u));
    var rest = mantissas.x % mantissas.y;
    for (var left = i32(exponents.x) - i32(exponents.y); left > 0; left -= 8) {
        rest = (rest << u32(min(left, 8))) % mantissas.y;
    }
    let scaled = bitcast<i32>(f32(rest)) + (i32(exponents.y) - 150) * 0x800000;
    let size = select(u32(scaled), 0u, (rest == 0u) | (scaled < 0x800000));
    let result = select(bitcast<f32>(size | (bitcast<u32>(a) & 0x80000000u)), a, sizes.x < sizes.y);
    return select(result, not_a_number(), !is_finite(a) | is_nan(b) | (sizes.y == 0u));
}

// Whether rounding down differs from rounding toward zero, given the `fmod`.
fn opposes(rest: f32, divisor: f32) -> bool {
    return is_nonzero(rest) & ((rest < 0.0) != (divisor < 0.0));
}

fn remainder_f32(a: f32, b: f32) -> f32 {
    let rest = fmod_f32(a, b);
    return select(rest, rest + b, opposes(rest, b));
}

fn floor_divide_f32(a: f32, b: f32) -> f32 {
    let rest = fmod_f32(a, b);
    return select(round(div_f32(a - rest, b)) - f32(opposes(rest, b)), a / b, b == 0.0);
}

// Division by zero gives 0 here. The op that divides checks for it, and raises a fault.
fn floor_divide_u32(a: u32, b: u32) -> u32 {
    return select(a / max(b, 1u), 0u, b == 0u);
}

fn fmod_u32(a: u32, b: u32) -> u32 {
    return a % max(b, 1u);
}

fn remainder_u32(a: u32, b: u32) -> u32 {
    return fmod_u32(a, b);
}

fn fmod_i32(a: i32, b: i32) -> i32 {
    return i32(fmod_u32(u32(abs(a)), u32(abs(b)))) * sign(a);
}

fn remainder_i32(a: i32, b: i32) -> i32 {
    let rest = fmod_i32(a, b);
    return rest + select(0, b, (rest != 0) & ((a ^ b) < 0));
}

fn floor_divide_i32(a: i32, b: i32) -> i32 {
    let size = i32(floor_divide_u32(u32(abs(a)), u32(abs(b))));
    return select(size, -size - i32(fmod_i32(a, b) != 0), (a ^ b) < 0);
}

fn shift_left_u32(a: u32, bits: u32) -> u32 {
    return select(a << (bits & 31u), 0u, bits > 31u);
}

fn shift_left_i32(a: i32, bits: i32) -> i32 {
    return i32(shift_left_u32(u32(a), u32(bits)));
}

fn shift_right_u32(a: u32, bits: u32) -> u32 {
    return select(a >> (bits & 31u), 0u, bits > 31u);
}

fn shift_right_i32(a: i32, bits: i32) -> i32 {
    return a >> min(u32(bits), 31u);
}

fn sort_key_u32(x: u32) -> u32 {
    return x;
}

fn sort_key_i32(x: i32) -> u32 {
    return u32(x) ^ 0x80000000u;
}

fn sort_key_f32(x: f32) -> u32 {
    let bits = select(0u, bitcast<u32>(x), is_nonzero(x));
    return select(select(bits | 0x80000000u, ~bits, bits >= 0x80000000u), 0xffffffffu, is_nan(x));
}

fn sigmoid_f32(x: f32) -> f32 {
    let e = exp(-abs(x));
    return select(select(1.0, e, x < 0.0) / (1.0 + e), x, is_nan(x));
}

// The exponential form cannot overflow, and the Taylor series avoids its cancellation near 0.
fn tanh_f32(x: f32) -> f32 {
    let e = exp(-2.0 * abs(x));
    let far = sign(x) * (1.0 - e) / (1.0 + e);
    let s = x * x;
    let near = x * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
    return select(far, near, (abs(x) < 0.25) | is_nan(x));
}

// 1 - erf(|x|), by Abramowitz and Stegun 7.1.26.
fn erf_tail(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return series * exp(-x * x);
}

// Near 0, only the Taylor series keeps the relative error small.
fn erf_f32(x: f32) -> f32 {
    let s = x * x;
    let near = 1.1283791671 * x * (1.0 + s * (-1.0 / 3.0 + s * (0.1 + s * (-1.0 / 42.0))));
    return select(sign(x) * (1.0 - erf_tail(x)), near, (abs(x) < 0.25) | is_nan(x));
}

fn gelu_f32(x: f32) -> f32 {
    let tail = 0.5 * erf_tail(x * 0.7071067812);
    return x * select(1.0 - tail, tail, x < 0.0);
}

fn gelu_tanh_f32(x: f32) -> f32 {
    return 0.5 * x * (1.0 + tanh_f32(0.7978845608 * (x + 0.044715 * x * x * x)));
}

fn pow_f32(base: f32, power: f32) -> f32 {
    // Small powers of a square root, as in inverse-square laws, take a fraction of the work.
    let size_of_power = abs(power);
    if (size_of_power == 0.5 || size_of_power == 1.5) && bitcast<u32>(base) - 0x00800000u < 0x7f000000u {
        var root = inverseSqrt(base);
        if power > 0.0 { root = sqrt_f32(base); }
        return root * select(1.0, root * root, size_of_power > 1.0);
    }
    if !differs(power, 0.0) || !differs(base, 1.0) { return 1.0; }
    if is_nan(base) || is_nan(power) { return not_a_number(); }
    let whole = power == floor(power);
    var size = 1.0;
    if whole && abs(power) <= 64.0 {
        size = whole_power(abs(base), power);
    } else if base == 0.0 || abs(base) == infinity() {
        size = select(infinity(), 0.0, (base == 0.0) == (power > 0.0));
    } else if base < 0.0 && !whole {
        return not_a_number();
    } else if base != -1.0 {
        size = exp2(power * log2_f32(abs(base)));
    }
    let odd = whole && 0.5 * power != floor(0.5 * power);
    return select(size, -size, odd && bitcast<i32>(base) < 0);
}

fn pow_u32(base: u32, power: u32) -> u32 {
    var result = 1u;
    var factor = base;
    for (var left = power; left != 0u; left >>= 1u) {
        result *= select(1u, factor, (left & 1u) != 0u);
        factor *= factor;
    }
    return result;
}

fn pow_i32(base: i32, power: i32) -> i32 {
    return select(i32(pow_u32(u32(base), u32(abs(power)))), 0, power < 0 && abs(base) != 1);
}

fn threefry_round(x: vec2u, bits: u32) -> vec2u {
    let sum = x.x + x.y;
    return vec2(sum, ((x.y << bits) | (x.y >> (32u - bits))) ^ sum);
}

fn threefry_rounds(x: vec2u, bits: vec4u) -> vec2u {
    return threefry_round(threefry_round(threefry_round(threefry_round(x, bits.x), bits.y), bits.z), bits.w);
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011): it needs no 64-bit product.
fn threefry(counter: u32, k0: u32, k1: u32) -> vec2u {
    let k2 = k0 ^ k1 ^ 0x1bd11bdau;
    let odd = vec4(13u, 15u, 26u, 6u);
    let even = vec4(17u, 29u, 16u, 24u);
    var x = vec2(counter + k0, k1);
    x = threefry_rounds(x, odd) + vec2(k1, k2 + 1u);
    x = threefry_rounds(x, even) + vec2(k2, k0 + 2u);
    x = threefry_rounds(x, odd) + vec2(k0, k1 + 3u);
    x = threefry_rounds(x, even) + vec2(k1, k2 + 4u);
    return threefry_rounds(x, odd) + vec2(k2, k0 + 5u);
}

// Divides by multiplying, in four instructions where a division takes some twenty. `program.rs` has the reciprocal.
fn quotient_by(x: u32, divisor: u32, reciprocal: u32) -> u32 {
    return u32((u64(x) * u64(reciprocal)) >> (63u - countLeadingZeros(divisor - 1u)));
}

fn rest_by(x: u32, divisor: u32, reciprocal: u32) -> u32 {
    return x - quotient_by(x, divisor, reciprocal) * divisor;
}

// The high word of a product.
fn high_product(a: u32, b: u32) -> u32 {
    let cross = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let middle = (a & 0xffffu) * (b >> 16u) + (cross & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (cross >> 16u) + (middle >> 16u);
}

fn fraction_of(high: u32, low: u32, count: u32) -> u32 {
    let below = high * count;
    let carry = u32(below + high_product(low, count) < below);
    return select(high_product(high, count) + carry, high, count == 0u);
}

fn random_uniform(counter: u32, k0: u32, k1: u32) -> f32 {
    return f32(threefry(counter, k0, k1).x >> 8u) * (1.0 / 16777216.0);
}

// Box and Muller's transform.
fn random_normal(counter: u32, k0: u32, k1: u32) -> f32 {
    let unit = vec2f(threefry(counter, k0, k1) >> vec2(8u)) * (1.0 / 16777216.0);
    return sqrt(max(-2.0 * log(1.0 - unit.x), 0.0)) * cos(6.2831853072 * (unit.y - 0.5));
}

// The two curves of sRGB, from IEC 61966-2-1.
fn to_linear(color: f32) -> f32 {
    return select(pow((max(color, 0.0) + 0.055) / 1.055, 2.4), color / 12.92, color <= 0.04045);
}

fn to_srgb(color: f32) -> f32 {
    return select(1.055 * pow(max(color, 0.003), 1.0 / 2.4) - 0.055, 12.92 * color, color <= 0.0031308);
}
