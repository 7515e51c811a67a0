// A texture as a tensor of [height, width, CHANNELS]. It gives `raw`, on which `common/binding.wgsl` builds the rest.

#import pack_halves

#if LAYERED
@group(0) @binding($FIRST_PAGE) var page${B}_0: texture_2d_array<$SCALAR>;
#else
@group(0) @binding($FIRST_PAGE) var page${B}_0: texture_2d<$SCALAR>;
#end

fn texel_$B(number: u32) -> vec4<$T> {
    let size = textureDimensions(page${B}_0);
    let row = number / size.x;
    // A last, partial quad runs past the last row.
    let at = vec2(number - row * size.x, min(row, size.y - 1u));
#if LAYERED
    return textureLoad(page${B}_0, at, 0, 0);
#else
    return textureLoad(page${B}_0, at, 0);
#end
}

fn decoded_$B(loaded: $T, is_alpha: bool) -> $T {
    var color = loaded;
#if SRGB
    // GPUs decode only roughly, and each in its own way. This gets the byte back.
    #import to_srgb
    color = round(to_srgb(color) * 255.0) / 255.0;
#end
#if TO_LINEAR
    #import to_linear
    color = to_linear(color);
#end
#if TO_SRGB
    #import to_srgb
    color = to_srgb(color);
#end
#if ROUNDS
    #import round_to_f16
    return round_to_f16(select(color, loaded, is_alpha));
#else
    return select(color, loaded, is_alpha);
#end
}

fn element_$B(at: u32) -> $T {
    let texel = texel_$B(at / $CHANNELS);
    let channel = at % $CHANNELS;
    let pair = select(texel.xy, texel.zw, channel >= 2u);
    return decoded_$B(select(pair.x, pair.y, (channel & 1u) != 0u), channel == 3u);
}

fn elements_$B(quad: u32) -> vec4<$T> {
    if $CHANNELS == 4u {
        let texel = texel_$B(quad);
        return vec4(decoded_$B(texel.x, false), decoded_$B(texel.y, false), decoded_$B(texel.z, false), decoded_$B(texel.w, true));
    }
    let at = 4u * quad;
    return vec4(element_$B(at), element_$B(at + 1u), element_$B(at + 2u), element_$B(at + 3u));
}

fn raw_$B(index: u32) -> $RAW {
#if OCTETS
    let low = elements_$B(2u * index);
    let high = elements_$B(2u * index + 1u);
    return vec4(pack_halves(low.xy), pack_halves(low.zw), pack_halves(high.xy), pack_halves(high.zw));
#else
    #if HALF
    #if QUADS
    let quad = elements_$B(index);
    return vec2(pack_halves(quad.xy), pack_halves(quad.zw));
    #else
    return pack_halves(vec2(element_$B(2u * index), element_$B(2u * index + 1u)));
    #end
    #else
    #if QUADS
    return $RAW(elements_$B(index));
    #else
    return $RAW(element_$B(index));
    #end
    #end
#end
}
