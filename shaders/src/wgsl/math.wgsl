// Scalar functions with PyTorch's results where WGSL's are undefined, or differ between drivers.
// Each stands after those that it calls, and ends with a brace in the first column.

// The same bits, which a compiler cannot see. Metal's assumes that no float is infinite or NaN, and
// deletes the code in which it sees one.
fn opaque(bits: u32) -> u32 {
    return bits | args.zero;
}

fn infinity() -> f32 {
    return bitcast<f32>(opaque(0x7f800000u));
}

fn not_a_number() -> f32 {
    return bitcast<f32>(opaque(0x7fc00000u));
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

// To nearest, ties to even, in integers: drivers differ in how they round a conversion, and may
// drop one that is converted straight back.
fn round_to_f16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    var rounded = (size + 0xfffu + ((size >> 13u) & 1u)) & 0xffffe000u;
    rounded = select(rounded, opaque(0x7f800000u), rounded >= 0x47800000u);
    let subnormal = round(abs(x) * 16777216.0) * (1.0 / 16777216.0);
    rounded = select(rounded, bitcast<u32>(subnormal), size < 0x38800000u);
    return select(bitcast<f32>(rounded | (bits & 0x80000000u)), x, is_nan(x));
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

fn log_f32(x: f32) -> f32 {
    let outside = select(not_a_number(), -infinity(), x == 0.0);
    return select(outside, log(x), x > 0.0);
}

fn sign_f32(x: f32) -> f32 {
    return select(f32(x > 0.0) - f32(x < 0.0), 0.0, is_nan(x));
}

// Near 0, the series of 2·atanh(x / (2 + x)).
fn log1p_f32(x: f32) -> f32 {
    let z = x / (2.0 + x);
    let s = z * z;
    let near = 2.0 * z * (1.0 + s * (1.0 / 3.0 + s * (0.2 + s * (1.0 / 7.0 + s / 9.0))));
    return select(log_f32(1.0 + x), near, abs(x) < 0.3);
}

fn expm1_f32(x: f32) -> f32 {
    let near = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0 + x / 720.0)))));
    return select(exp(x) - 1.0, near, abs(x) < 0.25);
}

// WGSL promises its accuracy only within one turn of 0. A turn is taken away in three parts, of
// which the first two are short enough to multiply exactly.
fn within_one_turn(x: f32) -> f32 {
    let turns = round(x * 0.1591549431);
    return fma(turns, -3.019915981e-7, fma(turns, -1.935005188e-3, fma(turns, -6.28125, x)));
}

fn sin_f32(x: f32) -> f32 {
    let s = x * x;
    return select(sin(within_one_turn(x)), x * (1.0 + s * (-1.0 / 6.0 + s / 120.0)), abs(x) < 0.25);
}

fn cos_f32(x: f32) -> f32 {
    return cos(within_one_turn(x));
}

// WGSL's own may be off by 4096 units in the last place. This is the Taylor series within π/8.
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

// The quotient may be rounded across a whole number, which leaves the rest one step out.
fn fmod_f32(a: f32, b: f32) -> f32 {
    let size = abs(b);
    var rest = fma(-floor(abs(a) / size), size, abs(a));
    rest = select(rest, rest + size, rest < 0.0);
    rest = select(rest, rest - size, rest >= size);
    rest = select(rest, abs(a), abs(a) < size);
    return select(select(rest, -rest, a < 0.0), not_a_number(), size == 0.0);
}

// Division by zero gives 0: a kernel cannot raise an error.
fn quotient_u32(a: u32, b: u32) -> u32 {
    return select(a / max(b, 1u), 0u, b == 0u);
}

fn quotient_i32(a: i32, b: i32) -> i32 {
    return i32(quotient_u32(u32(abs(a)), u32(abs(b)))) * select(1, -1, (a ^ b) < 0);
}

fn fmod_u32(a: u32, b: u32) -> u32 {
    return a % max(b, 1u);
}

fn fmod_i32(a: i32, b: i32) -> i32 {
    return i32(fmod_u32(u32(abs(a)), u32(abs(b)))) * sign(a);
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
    if !differs(power, 0.0) || !differs(base, 1.0) { return 1.0; }
    if is_nan(base) || is_nan(power) { return not_a_number(); }
    let whole = power == floor(power);
    var size = 1.0;
    if whole && abs(power) <= 64.0 {
        // By squaring, so that small whole powers are exact.
        var factor = abs(base);
        for (var left = u32(abs(power)); left != 0u; left >>= 1u) {
            size *= select(1.0, factor, (left & 1u) != 0u);
            factor *= factor;
        }
        size = select(size, 1.0 / size, power < 0.0);
    } else if base == 0.0 || abs(base) == infinity() {
        size = select(infinity(), 0.0, (base == 0.0) == (power > 0.0));
    } else if base < 0.0 && !whole {
        return not_a_number();
    } else if base != -1.0 {
        size = exp2(power * log2(abs(base)));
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

fn random_uniform(counter: u32, k0: u32, k1: u32) -> f32 {
    return f32(threefry(counter, k0, k1).x >> 8u) * (1.0 / 16777216.0);
}

// Box and Muller's transform.
fn random_normal(counter: u32, k0: u32, k1: u32) -> f32 {
    let unit = vec2f(threefry(counter, k0, k1) >> vec2(8u)) * (1.0 / 16777216.0);
    return sqrt(max(-2.0 * log(1.0 - unit.x), 0.0)) * cos(6.2831853072 * (unit.y - 0.5));
}
