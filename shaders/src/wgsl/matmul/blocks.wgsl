// A matrix of small integers, four at a time. `Blocks` in `body/matmul.rs` describes its planes.

// The words that four neighbouring codes need, as they were loaded. Scales stay narrow, since widening one would wait
// for its load.
struct Packed {
    codes: u32,
    scale: $SCALE,
#if HAS_ZEROS
    zero: $SCALE,
#end
#if HAS_OFFSETS
    offset: $SCALE,
#end
#if HAS_HIGH
    high: u32,
#end
#if HAS_SUBSCALES
    subscales: u32,
#end
}

// Loads all of a `Packed` but its codes. `quad` counts through the whole matrix.
fn fetch_scales(quad: u32, line: u32) -> Packed {
#if IN_BLOCKS
    let block = quad / (${BLOCK}u / 4u);
#else
    let block = line;
#end
    return Packed(
        0u,
        #if HAS_OFFSETS
        $SCALE(load_$SCALES(2u * block)),
        $SCALE(load_$SCALES(2u * block + 1u)),
        #else
        $SCALE(load_$SCALES(block)),
        #end
        #if HAS_ZEROS
        $SCALE(load_$ZEROS(block)),
        #end
        #if HAS_HIGH
        0u,
        #end
        #if HAS_SUBSCALES
        load_$SUBSCALES(quad / ${SUBSCALED_QUADS}u),
        #end
    );
}

#if IN_PACKETS
// A packet of codes, which is 16 bytes, with the high bits and scales that those need.
struct Packet {
#if IN_TWO_BITS
    // Half as many bytes, for as many codes as a packet of nibbles has.
    codes: vec2u,
#else
    codes: vec4u,
#end
    high: vec2u,
    scales: Packed,
}

fn fetch_packet(packet: u32, line: u32) -> Packet {
    var high = vec2u();
    #for w in HIGH_BITS
    high[$w] = load_$HIGH(packet * $HIGH_BITS + $w);
    #end
#if IN_TWO_BITS
    return Packet(vec2(load_$CODES(2u * packet), load_$CODES(2u * packet + 1u)), high, fetch_scales(packet * 8u, line));
#else
    return Packet(fetch4_$CODES(packet), high, fetch_scales(packet * (32u / $BITS), line));
#end
}

// A quad of a packet, with its codes in the lowest bits.
fn packed_quad(packet: Packet, quad: u32) -> Packed {
    var packed = packet.scales;
    packed.codes = packet.codes[quad * $BITS / 8u] >> (4u * quad * $BITS % 32u);
    #if HAS_HIGH
    packed.high = packet.high[quad * $HIGH_BITS / 8u] >> (4u * quad * $HIGH_BITS % 32u);
    #end
    return packed;
}

// The packet, with the codes of `word` moved to the front.
fn from_word(packet: Packet, word: u32) -> Packet {
    var moved = packet;
    #if IN_TWO_BITS
    moved.codes.x = select(packet.codes.x, packet.codes.y, word >= 2u) >> (word % 2u * 16u);
    #else
    let pair = select(packet.codes.xy, packet.codes.zw, word >= 2u);
    moved.codes.x = select(pair.x, pair.y, word % 2u == 1u);
    #end
    #if HAS_HIGH
    moved.high.x = select(packet.high.x, packet.high.y, word * $HIGH_BITS >= 4u) >> (8u * word * $HIGH_BITS % 32u);
    #end
    return moved;
}

// The packet if `is_kept`, and otherwise a packet whose values are 0.
fn muted(packet: Packet, is_kept: bool) -> Packet {
    var kept = packet;
    kept.scales.scale = select($SCALE(), packet.scales.scale, is_kept);
    #if HAS_OFFSETS
    kept.scales.offset = select($SCALE(), packet.scales.offset, is_kept);
    #end
    return kept;
}
#else
fn fetch_packed(quad: u32, line: u32) -> Packed {
    var packed = fetch_scales(quad, line);
    packed.codes = load_$CODES(quad / (8u / $BITS));
    #if HAS_HIGH
    packed.high = load_$HIGH(quad / (8u / $HIGH_BITS));
    #end
    return packed;
}
#end

fn fields(word: u32, bits: u32) -> vec4u {
    return (vec4(word) >> (vec4(0u, 1u, 2u, 3u) * bits)) & vec4((1u << bits) - 1u);
}

// The integers in the lowest bits, less what stands for 0. A code under the exponent of 2²³ is a float, which is
// quicker than converting it. So is a code that is `n` bits further up, under 2²³⁻ⁿ, and that saves its shift.
fn steps_of(packed: Packed) -> vec4f {
#if IS_PLAIN
    const UP = vec4(0u, 1u, 2u, 3u) * $BITS % 16u;
    let words = vec4(packed.codes) >> (vec4(0u, 1u, 2u, 3u) * $BITS - UP);
    let codes = words & (vec4((1u << $BITS) - 1u) << UP);
#else
    const UP = vec4u();
    var codes = fields(packed.codes, ${BITS}u);
#end
#if HAS_HIGH
    codes |= fields(packed.high, ${HIGH_BITS}u) << vec4(${BITS}u);
#end
#if HAS_LEVELS
    const LEVELS = vec4($LEVELS);
    let is_odd = (codes & vec4(4u)) != vec4u();
    let words = select(select(LEVELS.xxxx, LEVELS.yyyy, is_odd), select(LEVELS.zzzz, LEVELS.wwww, is_odd), codes >= vec4(8u));
    codes = (words >> (8u * (codes & vec4(3u)))) & vec4(255u);
#end
    // With the exponents in registers, masking and joining are one instruction.
    let whole = bitcast<vec4f>(codes | (((vec4(150u) - UP) << vec4(23u)) + args.zero));
    const BASES = vec4f(vec4(0x800000u) >> UP);
#if HAS_ZEROS
    return whole - (BASES + f32(packed.zero));
#else
    return whole - (BASES + $MIDDLE);
#end
}

// The scale and the offset at the step `k`.
fn scales_of(packed: Packed, k: u32) -> vec2f {
#if HAS_OFFSETS
    var scales = vec2f(vec2(packed.scale, packed.offset));
    #if HAS_SUBSCALES
    #if IN_TWO_BITS
    scales *= vec2f((vec2(packed.subscales >> (k / 16u % 4u * 8u)) >> vec2(0u, 4u)) & vec2(15u));
    #else
    scales *= vec2f((vec2(packed.subscales >> (k / 32u % 2u * 16u)) >> vec2(0u, 8u)) & vec2(255u));
    #end
    #end
#else
    var scales = vec2(f32(packed.scale), 0.0);
    #if HAS_SUBSCALES
    scales.x *= f32(bitcast<i32>(packed.subscales << (24u - k / ${SUBSCALED_QUADS}u % 4u * 8u)) >> 24u);
    #end
#end
    return scales;
}

// The values from the step `k` on.
fn unpack(fetched: Packed, k: u32) -> vec4f {
    var packed = fetched;
#if IN_PACKETS
#else
    packed.codes >>= k * $BITS % 32u;
    #if HAS_HIGH
    packed.high >>= k * $HIGH_BITS % 32u;
    #end
#end
    let scales = scales_of(packed, k);
#if HAS_OFFSETS
    return steps_of(packed) * scales.x + scales.y;
#else
    return steps_of(packed) * scales.x;
#end
}
