// Pooling, or its gradient. A position in the padding wraps around to a large number.

#import infinity is_nan

#if SPREAD
#if HAS_WINNERS
fn winner(at: u32) -> u32 {
    return u32(load_$WINNERS($WINNER_ADDRESS));
}
#end

#if BY_TAPS
// Finds the window, if there is one, of which each pixel is each tap.
fn compute(plane: u32, row: u32, cols: vec4u) -> vec4f {
    let origin = origin_of(plane);
    var sums = vec4f();
    for (var tap_y = 0u; tap_y < $size_y; tap_y++) {
        let top = row + args.padding_y - tap_y * $dilation_y;
        let y = top / $stride_y;
        let has_row = (top <= row + args.padding_y) & (top % $stride_y == 0u) & (y < args.height);
        for (var tap_x = 0u; tap_x < $size_x; tap_x++) {
            let left = cols + args.padding_x - tap_x * $dilation_x;
            let x = left / $stride_x;
            var counts = vec4(has_row) & (left <= cols + args.padding_x)
                & (left % $stride_x == vec4u()) & (x < vec4(args.width));
            #if HAS_WINNERS
            let at = (plane * args.height + min(y, args.height - 1u)) * args.width + min(x, vec4(args.width - 1u));
            counts &= vec4(winner(at.x), winner(at.y), winner(at.z), winner(at.w)) == vec4(tap_y * $size_x + tap_x);
            #end
            sums += select(vec4f(), pixels(origin, y, x), counts);
        }
    }
    return sums;
}
#else
// Goes back through the windows that may cover each pixel, from the last.
fn compute(plane: u32, row: u32, cols: vec4u) -> vec4f {
    let origin = origin_of(plane);
    let last_y = min((row + args.padding_y) / $stride_y, args.height - 1u);
    let last_x = min((cols + args.padding_x) / $stride_x, vec4(args.width - 1u));
    var sums = vec4f();
    for (var back_y = 0u; back_y < $cover_y; back_y++) {
        let y = last_y - back_y;
        let down = row + args.padding_y - y * $stride_y;
        let has_row = (back_y <= last_y) & (down % $dilation_y == 0u) & (down / $dilation_y < $size_y);
        for (var back_x = 0u; back_x < $cover_x; back_x++) {
            let x = last_x - back_x;
            let across = cols + args.padding_x - x * $stride_x;
            var counts = vec4(has_row) & (vec4(back_x) <= last_x)
                & (across % $dilation_x == vec4u()) & (across / $dilation_x < vec4($size_x));
            #if HAS_WINNERS
            let at = (plane * args.height + min(y, last_y)) * args.width + min(x, last_x);
            let winners = vec4(winner(at.x), winner(at.y), winner(at.z), winner(at.w));
            counts &= winners == down / $dilation_y * $size_x + across / $dilation_x;
            #end
            sums += select(vec4f(), pixels(origin, y, x), counts);
        }
    }
    return sums;
}
#end
#else
fn are_nan(x: vec4f) -> vec4<bool> {
    return vec4(is_nan(x.x), is_nan(x.y), is_nan(x.z), is_nan(x.w));
}

fn compute(plane: u32, row: u32, cols: vec4u) -> vec4<$RESULT> {
    let origin = origin_of(plane);
    var sums = vec4f();
    var best = vec4(-infinity());
    var winners = vec4(-1i);
    for (var tap_y = 0u; tap_y < $size_y; tap_y++) {
        let y = row * $stride_y + tap_y * $dilation_y - args.padding_y;
        #if IN_QUADS
        // The quads that hold this row of all four windows. The first window starts LEAD pixels into the first.
        let start = cols.x * $stride_x - args.padding_x - $LEAD;
        let line = array(
            #for q in ROW_QUADS
            load4_$IMAGE(origin + min(y, args.height - 1u) * args.row_stride + min(start + 4u * $q, args.width - 4u)),
            #end
        );
        #end
        #for t in COPIES
        for (var tap_x = ${t}u; tap_x < select($size_x, $t + 1u, $IN_QUADS); tap_x++) {
            let x = cols * $stride_x + tap_x * $dilation_x - args.padding_x;
            let is_inside = vec4(y < args.height) & (x < vec4(args.width));
            #if IN_QUADS
            const AT = $LEAD + $t * $dilation_x + vec4(0u, 1u, 2u, 3u) * $stride_x;
            let values = vec4(
                #for e in 4
                line[AT[$e] / 4u][AT[$e] % 4u],
                #end
            );
            #else
            let values = pixels(origin, y, x);
            #end
            #if SUM
            sums += select(vec4f(), values, is_inside);
            #else
            let wins = is_inside & ((vec4(!$MAX) & (winners < vec4i())) | are_nan(values) | ((values > best) & !are_nan(best)));
            best = select(best, values, wins);
            winners = select(winners, vec4(i32(tap_y * $size_x + tap_x)), wins);
            #end
        }
        #end
    }
    #if SUM
    return sums;
    #else
    #if MAX
    return best;
    #else
    return winners;
    #end
    #end
}
#end

#include image/plane
