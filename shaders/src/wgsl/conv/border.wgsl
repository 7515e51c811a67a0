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
