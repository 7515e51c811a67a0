// Reads a matrix of a product, read in runs as it lies in memory: four or eight steps of k in one line (a row of the
// left matrix, or a column of the right), or as many lines at one step.

$PACKING
#if HAS_WORK
$WORK
var<private> first_line: u32;
#end

// The elements of a quad at `k`, after any work on them.
fn worked_$SIDE(quad: vec4<$E>, k: u32) -> vec4<$E> {
#if HAS_WORK
    return vec4<$E>(vec4(
        #for e in 4
        activation_0(f32(quad[$e]), first_line + within_$SIDE(k + $e * $K_STRIDE) / $LINE_STEPS),
        #end
    ));
#else
    return quad;
#end
}

fn origin_$SIDE(batch: u32) -> u32 {
#if HAS_WORK
    first_line = batch * (args.k / $LINE_STEPS);
#end
    return $ORIGIN;
}

// Past an edge, loads repeat the last line or step. A branch there would make the thread wait for each load, and that
// halves a tiled product's speed.
fn line_$SIDE(wanted: u32) -> u32 {
    let line = min(wanted, $EXTENT - 1u);
    return $LINE;
}

fn within_$SIDE(k: u32) -> u32 {
#if WHOLE
    return k;
#else
    return min(k, args.k - 1u);
#end
}

fn step_$SIDE(wanted: u32) -> u32 {
    let k = within_$SIDE(wanted);
    return $STEP;
}

#if IN_RUNS
#else
// Four elements as they were loaded, and their addresses. Of pixels, there is a bit for each that is in the image. What
// was loaded for the others is not used.
struct Scattered_$SIDE {
    #for e in 4
    loaded$e: $ELEMENT,
    #end
    at: vec4u,
    inside: u32,
}
#end

#if PADDED
// The address of one pixel of a window, and a flag of 1. In the padding, the address is `origin` and the flag 0.
fn pixel(origin: u32, line: u32, step: u32) -> vec2u {
    let window = min(line, $EXTENT - 1u);
    let corner = vec2(window / $WINDOWS_IN_ROW, window % $WINDOWS_IN_ROW) * $STRIDE - $PADDING;
    let k = within_$SIDE(step);
    let tap = vec2(k / $WINDOW_X % $WINDOW_Y, k % $WINDOW_X) * $DILATION;
    // Before the image's start, a place wraps around to a large number.
    let inside = all(corner + tap < $IMAGE_SIZE);
    let in_window = k / ($WINDOW_Y * $WINDOW_X) * $CHANNEL + dot(tap, $IMAGE_STRIDES);
    return vec2(origin + select(0u, dot(corner, $IMAGE_STRIDES) + in_window, inside), u32(inside));
}
#end

// Starts the loads of a run, and does nothing that would wait for them, not even a conversion.
// A last, partial run takes whatever follows it, which reaches no result.
fn fetch_$SIDE(origin: u32, line: u32, k: u32) -> $FETCHED {
#if IN_RUNS
    #if ALONG_K
    let run = (origin + line_$SIDE(line)) / $RUN + within_$SIDE(k) / $RUN;
    #else
    let run = (origin + step_$SIDE(k)) / $RUN + min(line, $EXTENT - 1u) / $RUN;
    #end
    #if PACKED
    return $FETCH(run, min(line, $EXTENT - 1u));
    #else
    return ${FETCH}_$B(run);
    #end
#else
    #if PADDED
    #for e in 4
    let at$e = pixel(origin, line + $e * (1u - $K_STRIDE), k + $e * $K_STRIDE);
    #end
    let at = vec4(at0.x, at1.x, at2.x, at3.x);
    let inside = at0.y + 2u * at1.y + 4u * at2.y + 8u * at3.y;
    #else
    let at = origin + vec4(
        #for e in 4
        line_$SIDE(line + $e * (1u - $K_STRIDE)) + step_$SIDE(k + $e * $K_STRIDE),
        #end
    );
    let inside = 15u;
    #end
    return $FETCHED(fetch_$B(at.x), fetch_$B(at.y), fetch_$B(at.z), fetch_$B(at.w), at, inside);
#end
}

// Picks a quad out of a fetched run.
fn quad_of_$SIDE(run: $FETCHED, quad: u32) -> $QUAD {
#if OCTETS
    return select(run.xy, run.zw, quad == 1u);
#else
    #if IN_PACKETS
    return packed_quad(run, quad);
    #else
    return run;
    #end
#end
}

// The values of a quad that was fetched at `k`.
fn unchecked_$SIDE(fetched: $QUAD, k: u32) -> vec4<$E> {
#if PACKED
    return vec4<$E>(unpack(fetched, k));
#else
    #if IN_RUNS
    return worked_$SIDE(vec4<$E>(widen_$B(fetched)), k);
    #else
    let values = vec4<$E>(vec4(
        #for e in 4
        pick_$B(fetched.loaded$e, fetched.at[$e]),
        #end
    ));
    #if PADDED
    return select(vec4<$E>(), worked_$SIDE(values, k), (vec4(fetched.inside) & vec4(1u, 2u, 4u, 8u)) != vec4u());
    #else
    return worked_$SIDE(values, k);
    #end
    #end
#end
}

// The values of a quad that was fetched at `k`, with zeros past the last step.
fn values_$SIDE(fetched: $QUAD, k: u32) -> vec4<$E> {
#if WHOLE
    return unchecked_$SIDE(fetched, k);
#else
    return select(vec4<$E>(), unchecked_$SIDE(fetched, k), k + vec4(0u, 1u, 2u, 3u) * $K_STRIDE < vec4(args.k));
#end
}
