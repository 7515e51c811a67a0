// Resizing, or its gradient.

// The two old pixels along one axis that each of four new ones is made of, and the second one's share.
struct Taps { low: vec4u, high: vec4u, share: vec4f }

fn taps(at: vec4u, step: u32, old_size: u32) -> Taps {
    let source = max((vec4f(at) + $CENTRE) * bitcast<f32>(step) - $SHIFT, vec4f());
    let low = min(vec4u(source), vec4(old_size - 1u));
    #if BLENDS
    return Taps(low, min(low + 1u, vec4(old_size - 1u)), source - vec4f(low));
    #else
    return Taps(low, low, vec4f());
    #end
}

#if IS_ADJOINT
// The first of `count` new pixels that is made of each old one, or of a later one. An estimate that is
// sure to be low is raised until it is right.
fn first_user(old: vec4u, step: u32, old_size: u32, count: u32) -> vec4u {
    let estimate = (vec4f(old) - 1.0) / max(bitcast<f32>(step), 0x1p-31f) * 0x1.fffffp-1f - 1.0;
    var first = vec4u(clamp(estimate, vec4f(), vec4(f32(count))));
    loop {
        let is_early = (first < vec4(count)) & (taps(first, step, old_size).high < old);
        if !any(is_early) { break; }
        first += vec4u(is_early);
    }
    return first;
}

// What each old pixel gets of a new pixel's gradient. That is nothing unless it is one of the taps.
fn weighed(values: vec4f, made: Taps, old: vec4u) -> vec4f {
    let low = select(vec4f(), values * (1.0 - made.share), made.low == old);
    #if BLENDS
    return low + select(vec4f(), values * made.share, made.high == old);
    #else
    return low;
    #end
}

fn compute(plane: u32, row: u32, given: vec4u) -> vec4f {
    let origin = origin_of(plane);
    let cols = min(given, vec4(args.to_width - 1u));
    let first_x = first_user(cols, args.step_x, args.to_width, args.width);
    var sums = vec4f();
    for (var y = first_user(vec4(row), args.step_y, args.to_height, args.height).x; y < args.height; y++) {
        let down = taps(vec4(y), args.step_y, args.to_height);
        if down.low.x > row { break; }
        var line = vec4f();
        var x = first_x;
        loop {
            let across = taps(x, args.step_x, args.to_width);
            let goes_on = (x < vec4(args.width)) & (across.low <= cols);
            if !any(goes_on) { break; }
            line += select(vec4f(), weighed(pixels(origin, y, x), across, cols), goes_on);
            x += 1u;
        }
        sums += weighed(line, down, vec4(row));
    }
    return sums;
}
#else
#if BLENDS
// A weighted sum, in which an infinite pixel stays infinite.
fn blend(low: vec4f, high: vec4f, share: vec4f) -> vec4f {
    return low * (1.0 - share) + high * share;
}

fn picked(line: vec4f, at: vec4u) -> vec4f {
    let is_odd = (at & vec4(1u)) != vec4u();
    return select(select(line.xxxx, line.yyyy, is_odd), select(line.zzzz, line.wwww, is_odd), at >= vec4(2u));
}
#end

// The same for a strip, whose result and operand start at the pixels `first` and `first_old` of the whole images.
fn taps_in_strip(at: vec4u, step: u32, old_size: u32, first: u32, first_old: u32) -> Taps {
    let whole = taps(at + first, step, first_old + old_size);
    return Taps(whole.low - first_old, whole.high - first_old, whole.share);
}

fn compute(plane: u32, row: u32, cols: vec4u) -> vec4<$T> {
    let origin = origin_of(plane);
    let down = taps_in_strip(vec4(row), args.step_y, args.height, args.first_y, args.first_old_y);
    let across = taps_in_strip(cols, args.step_x, args.width, args.first_x, args.first_old_x);
    #if GROWS
    // The new pixels lie among four old columns, so each of those is loaded once.
    let old = across.low.x + vec4(0u, 1u, 2u, 3u);
    let line = blend(pixels(origin, down.low.x, old), pixels(origin, down.high.x, old), down.share);
    return blend(picked(line, across.low - old.x), picked(line, across.high - old.x), across.share);
    #else
    #if BLENDS
    let left = blend(pixels(origin, down.low.x, across.low), pixels(origin, down.high.x, across.low), down.share);
    let right = blend(pixels(origin, down.low.x, across.high), pixels(origin, down.high.x, across.high), down.share);
    return blend(left, right, across.share);
    #else
    return pixels(origin, down.low.x, across.low);
    #end
    #end
}
#end

#include image/plane
