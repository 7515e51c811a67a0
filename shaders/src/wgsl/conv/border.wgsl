#if HAS_WORK
$WORK
#end

// A pixel of an image's channel, after any work on it. A place past the last image or channel is taken as the last.
fn worked(pixel: f32, image: u32, channel: u32) -> f32 {
#if HAS_WORK
    return activation_0(pixel, min(image, args.images - 1u) * args.a$CHANNELS + min(channel, args.a$CHANNELS - 1u));
#else
    return pixel;
#end
}

// The row or column that a position shows. A position before the image has wrapped around to a large number. The result
// is always inside, even for a position past the padding.
fn within(at: u32, size: u32) -> u32 {
#if IS_ZEROS
    let shown = at;
#else
#if REFLECTS
    let shown = size - 1u - u32(abs(abs(i32(at)) - i32(size - 1u)));
#else
#if WRAPS
    let shown = select(select(at, at - size, at >= size), at + size, i32(at) < 0);
#else
    let shown = u32(max(i32(at), 0));
#end
#end
#end
    return min(shown, size - 1u);
}
