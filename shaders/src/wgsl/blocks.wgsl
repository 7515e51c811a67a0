// A matrix of small integers, four at a time. `Blocks` in `body/matmul.rs` describes its planes.

// The words that four neighbouring codes need, as they were loaded.
struct Packed {
    codes: u32,
    scale: f32,
#if HAS_ZEROS
    zero: f32,
#end
#if HAS_OFFSETS
    offset: f32,
#end
#if HAS_HIGH
    high: u32,
#end
#if HAS_SUBSCALES
    subscales: u32,
#end
}

// `quad` counts through the whole matrix.
fn fetch_packed(quad: u32, line: u32) -> Packed {
#if IN_BLOCKS
    let block = quad / (${BLOCK}u / 4u);
#else
    let block = line;
#end
    return Packed(
        load_$CODES(quad / (8u / $BITS)),
        #if HAS_OFFSETS
        load_$SCALES(2u * block),
        load_$SCALES(2u * block + 1u),
        #else
        load_$SCALES(block),
        #end
        #if HAS_ZEROS
        load_$ZEROS(block),
        #end
        #if HAS_HIGH
        load_$HIGH(quad / (8u / $HIGH_BITS)),
        #end
        #if HAS_SUBSCALES
        load_$SUBSCALES(quad / 16u),
        #end
    );
}

// The four fields of a word from the field `k` on.
fn fields(word: u32, bits: u32, k: u32) -> vec4u {
    return (vec4(word >> (k * bits % 32u)) >> (vec4(0u, 1u, 2u, 3u) * bits)) & vec4((1u << bits) - 1u);
}

// The values from the step `k` on.
fn unpack(packed: Packed, k: u32) -> vec4f {
    var codes = fields(packed.codes, ${BITS}u, k);
#if HAS_HIGH
    codes |= fields(packed.high, ${HIGH_BITS}u, k) << vec4(${BITS}u);
#end
#if HAS_LEVELS
    const LEVELS = vec4($LEVELS);
    let is_odd = (codes & vec4(4u)) != vec4u();
    let words = select(select(LEVELS.xxxx, LEVELS.yyyy, is_odd), select(LEVELS.zzzz, LEVELS.wwww, is_odd), codes >= vec4(8u));
    codes = (words >> (8u * (codes & vec4(3u)))) & vec4(255u);
#end
    // A code under the exponent of 2²³ is a float, which is quicker than converting it.
    let whole = bitcast<vec4f>(codes | vec4(0x4b000000u));
#if HAS_OFFSETS
    var scales = vec2(packed.scale, packed.offset);
    #if HAS_SUBSCALES
    scales *= vec2f((vec2(packed.subscales >> (k / 32u % 2u * 16u)) >> vec2(0u, 8u)) & vec2(255u));
    #end
    return (whole - 8388608.0) * scales.x + scales.y;
#else
    var scale = packed.scale;
    #if HAS_SUBSCALES
    scale *= f32(bitcast<i32>(packed.subscales << (24u - k / 16u % 4u * 8u)) >> 24u);
    #end
    #if HAS_ZEROS
    return (whole - (8388608.0 + packed.zero)) * scale;
    #else
    return (whole - f32(0x800000u + ${MIDDLE}u)) * scale;
    #end
#end
}
