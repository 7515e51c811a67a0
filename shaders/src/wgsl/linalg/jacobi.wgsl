// What Jacobi's methods share. A matrix is padded with zeros to 3×3, and zeros are never turned.
//
// A step turns the first two axes, and then renames all three, so that the next step meets the next pair. A sweep of three
// steps leaves each axis with its own name again.

#import is_finite
#include linalg/item

// Most matrices take three or four. The last sweep is one that finds nothing to turn.
const MOST_SWEEPS = 12u;

// A matrix is `unit` times `columns`, whose largest element is near 1, so that no square overflows.
struct Scaled {
    columns: mat3x3f,
    unit: f32,
    has_failed: bool,
}

fn load_scaled(matrix: u32) -> Scaled {
    var columns = mat3x3f();
    var largest = 0u;
    #for row in ROWS
    #for col in COLS
    #if IS_SYMMETRIC
    columns[$col][$row] = load_element(matrix, max(${row}u, ${col}u), min(${row}u, ${col}u));
    #else
    columns[$col][$row] = load_element(matrix, ${row}u, ${col}u);
    #end
    largest = max(largest, bitcast<u32>(columns[$col][$row]) & 0x7fffffffu);
    #end
    #end
    // The unit is a power of two, so scaling is exact.
    let exponent = clamp(largest >> 23u, 1u, 253u);
    let has_failed = !is_finite(bitcast<f32>(largest));
    if has_failed { columns = mat3x3f(); }
    return Scaled(columns * bitcast<f32>((254u - exponent) << 23u), bitcast<f32>(exponent << 23u), has_failed);
}

// The tangent of the least angle that makes the symmetric matrix [[p, off], [off, q]] diagonal. It is 0 if only rounding is left.
fn tangent(p: f32, q: f32, off: f32) -> f32 {
    var result = 0.0;
    if abs(off) > 2e-7 * sqrt(abs(p)) * sqrt(abs(q)) + 1e-30 {
        let sides = vec2(q - p, 2.0 * off) / max(abs(q - p), abs(2.0 * off));
        result = select(sides.y, -sides.y, sides.x < 0.0) / (abs(sides.x) + length(sides));
    }
    return result;
}

// Turns the first two columns by the angle whose tangent is `t`, and renames the columns for the next step.
fn turned(m: mat3x3f, t: f32) -> mat3x3f {
    let cosine = select(inverseSqrt(1.0 + t * t), 1.0, t == 0.0);
    return mat3x3f(cosine * (t * m[0] + m[1]), m[2], cosine * (m[0] - t * m[1]));
}

// The permutation that puts the first `COLS` keys in rising order, and the padding after them. A matrix or a row
// vector is multiplied by it from the right. Equals keep their order.
fn rising(keys: vec3f) -> mat3x3f {
    let axes = vec3(0u, 1u, 2u);
    let padded = select(vec3(1e30), keys, axes < vec3(${COLS}u));
    let places = vec3u(padded.yxx < padded) + vec3u(padded.zzy < padded)
        + vec3(0u, u32(padded.x == padded.y), u32(padded.x == padded.z) + u32(padded.y == padded.z));
    return mat3x3f(vec3f(places == vec3(0u)), vec3f(places == vec3(1u)), vec3f(places == vec3(2u)));
}

fn identity() -> mat3x3f {
    return mat3x3f(1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0);
}
