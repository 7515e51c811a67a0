// Stockham's FFT, in workgroup memory. A workgroup transforms as many lines as fit there.
// Each stage has a radix r, and makes transforms r times as long as those of the stage before.
// A thread works out single results, so one kernel serves every length and every radix.

#import near_sine

const CAPACITY = ${CAPACITY}u;

// Stages read one half and write the other.
var<workgroup> points: array<vec2f, 2u * CAPACITY>;

fn load_part(at: u32) -> f32 {
    return load_$SIGNAL($ADDRESS);
}

fn times(a: vec2f, b: vec2f) -> vec2f {
    return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

// The root of 1 that is `k` parts in `parts` of a turn. Quarter turns are taken away among the integers,
// where that is exact.
fn root(k: u32, parts: u32) -> vec2f {
    let quarters = (4u * k + parts / 2u) / parts;
    let angle = f32(i32(4u * k) - i32(quarters * parts)) * (1.570796327 / f32(parts));
    let near = vec2(near_sine(angle, 1), near_sine(angle, 0));
    let turned = select(near, vec2(-near.y, near.x), (quarters & 1u) != 0u);
    return select(turned, -turned, (quarters & 2u) != 0u);
}

// The radix for what is `left` of the length: its largest factor up to 8, or else its least.
fn radix_of(left: u32) -> u32 {
    var radix = 8u;
    while left % radix != 0u { radix--; }
    if radix == 1u {
        radix = 11u;
        while left % radix != 0u { radix += 2u; }
    }
    return radix;
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let n = args.length;
    let first = workgroup_index(id, groups) * (CAPACITY / n);
    if first >= args.lines { return; }
    let lines = min(CAPACITY / n, args.lines - first);

    for (var at = thread; at < lines * n; at += $THREADS) {
        #if IS_COMPLEX
        points[at] = vec2(load_part(2u * (first * n + at)), load_part(2u * (first * n + at) + 1u));
        #else
        points[at] = vec2(load_part(first * n + at), 0.0);
        #end
    }
    workgroupBarrier();

    var source = 0u;
    var done = 1u;
    while done < n {
        let radix = radix_of(n / done);
        let span = done * radix;
        let apart = n / radix;
        for (var at = thread; at < lines * n; at += $THREADS) {
            let place = at % n;
            let k = place % span;
            let twiddle = root(select(span - k, k, args.is_inverse != 0u), span);
            let start = source + at - place + place / span * done + k % done;
            // The sum of each term times a power of the twiddle factor, by Horner's rule.
            var sum = points[start + (radix - 1u) * apart];
            for (var term = radix - 1u; term > 0u; term--) {
                sum = times(sum, twiddle) + points[start + (term - 1u) * apart];
            }
            points[CAPACITY - source + at] = sum;
        }
        workgroupBarrier();
        source = CAPACITY - source;
        done = span;
    }

    for (var at = thread; at < 2u * lines * args.bins; at += $THREADS) {
        let point = points[source + at / 2u / args.bins * n + at / 2u % args.bins];
        finish(2u * first * args.bins + at, select(point.x, point.y, at % 2u == 1u));
    }
}
