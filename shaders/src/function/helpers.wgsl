// What a function for the user's shader calls besides those in `math.wgsl`.

// As integers, the floats from -0 down to -infinity come before all others. So a NaN passes, whatever a compiler assumes.
fn relu_quad(x: vec4f) -> vec4f {
    return select(x, vec4f(), bitcast<vec4i>(x) <= vec4(-0x800000));
}

// `sum + block * x`, in 16 instructions and not 20.
fn add_product(sum: vec4f, block: mat4x4f, x: vec4f) -> vec4f {
    return fma(block[3], x.wwww, fma(block[2], x.zzzz, fma(block[1], x.yyyy, fma(block[0], x.xxxx, sum))));
}

fn unpack_quad(words: vec2u) -> vec4f {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn unpack_block(low: vec4u, high: vec4u) -> mat4x4f {
    return mat4x4f(unpack_quad(low.xy), unpack_quad(low.zw), unpack_quad(high.xy), unpack_quad(high.zw));
}

fn unpack_half(word: u32, at: u32) -> f32 {
    return unpack2x16float(word >> (16u * (at & 1u))).x;
}
