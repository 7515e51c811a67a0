// Replaces the portable rounding, which takes 9 instructions. NVIDIA's compiler drops a conversion that is converted
// straight back, so a negative zero that it cannot see is added in between.
fn round_to_f16(x: f32) -> f32 {
    return f32(f16(x) + f16(bitcast<f32>(opaque(0x80000000u))));
}
