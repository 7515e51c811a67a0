// Scans one segment of some lines. Each line has `lanes` threads, `apart` from each other, and in a round
// each takes four neighbouring elements. A stretch of a line is summed up as what it does to the value before it.

#if HAS_FACTORS
// A stretch multiplies the value before it by `x`, and then adds `y`.
const NOTHING = vec2<$T>(1, 0);
var<workgroup> exchange: array<vec2<$T>, 2 * $THREADS>;

// Zero times anything is zero here, so that a factor of zero starts a line anew.
fn times(a: $T, b: $T) -> $T {
    return select(a * b, $T(), (a == $T()) | (b == $T()));
}

fn then(a: vec2<$T>, b: vec2<$T>) -> vec2<$T> {
    return vec2(times(a.x, b.x), times(a.y, b.x) + b.y);
}
#else
// A stretch adds `y` to the value before it. Lanes exchange only `y`.
const NOTHING = vec2<$T>(0, 0);
var<workgroup> exchange: array<$T, 2 * $THREADS>;

fn then(a: vec2<$T>, b: vec2<$T>) -> vec2<$T> {
    return vec2($T(), a.y + b.y);
}
#end

fn share(at: u32, stretch: vec2<$T>) {
    #if HAS_FACTORS
    exchange[at] = stretch;
    #else
    exchange[at] = stretch.y;
    #end
    workgroupBarrier();
}

// Scans the lanes' stretches. `xy` joins those of the lanes before this one, and `zw` those of all lanes.
fn over_lanes(own: vec2<$T>, thread: u32, lane: u32) -> vec4<$T> {
    var sum = own;
    // Steps take turns with the halves of `exchange`, so that one barrier is enough for each.
    var at = thread;
    for (var reach = 1u; reach < args.lanes; reach *= 2u) {
        share(at, sum);
        if lane >= reach { sum = then(vec2<$T>(exchange[at - reach * args.apart]), sum); }
        at ^= ${THREADS}u;
    }
    share(at, sum);
    var before = NOTHING;
    if lane > 0u { before = vec2<$T>(exchange[at - args.apart]); }
    let whole = vec2<$T>(exchange[at + (args.lanes - 1u - lane) * args.apart]);
    workgroupBarrier();
    return vec4(before, whole);
}

struct Steps { factors: vec4<$T>, terms: vec4<$T> }

// Four steps of a line from `time` on. Those from `end` on repeat earlier ones.
fn fetch(origin: u32, time: u32, end: u32) -> Steps {
#if LOADS_QUADS
    let at = origin + min(time, end - 4u);
    return Steps(load4_$FACTORS($FACTOR_ADDRESS), load4_$TERMS($TERM_ADDRESS));
#else
    var steps = Steps();
    #for e in 4
    {
        let at = origin + min(time + $e, end - 1u) * args.inner;
        steps.factors[$e] = load_$FACTORS($FACTOR_ADDRESS);
        steps.terms[$e] = load_$TERMS($TERM_ADDRESS);
    }
    #end
    return steps;
#end
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let workgroup = workgroup_index(id, groups);
    let first_line = workgroup / args.segments * ($THREADS / args.lanes);
    if first_line >= args.lines { return; }
    let own_line = first_line + thread % args.apart + thread / (args.apart * args.lanes) * args.apart;
    let line = min(own_line, args.lines - 1u);
    let lane = thread / args.apart % args.lanes;
    let origin = line / args.inner * args.len * args.inner + line % args.inner;
    let segment = workgroup % args.segments;

    var carried = NOTHING;
    #if FINISHES
    #if IS_CUT
    let each = (segment + args.lanes - 1u) / args.lanes;
    for (var earlier = lane * each; earlier < min((lane + 1u) * each, segment); earlier++) {
        let at = 2u * (line * args.segments + earlier);
        carried = then(carried, vec2(load_$SCRATCH(at), load_$SCRATCH(at + 1u)));
    }
    carried = over_lanes(carried, thread, lane).zw;
    #end
    #end

    let end = min((segment + 1u) * args.segment, args.len);
    var fetched = fetch(origin, segment * args.segment + 4u * lane, end);
    for (var first = segment * args.segment; first < end; first += 4u * args.lanes) {
        let time = first + 4u * lane;
        var own = NOTHING;
        #for e in 4
        own = then(own, select(NOTHING, vec2(fetched.factors[$e], fetched.terms[$e]), time + $e < end));
        let upto$e = own;
        #end
        // The next round's loads are in flight while the lanes meet.
        fetched = fetch(origin, time + 4u * args.lanes, end);
        #if MEETS_EACH_ROUND
        let others = over_lanes(own, thread, lane);
        #else
        let others = vec4(NOTHING, own);
        #end

        #if FINISHES
        let before = then(carried, others.xy);
        var results = vec4(then(before, upto0).y, then(before, upto1).y, then(before, upto2).y, then(before, upto3).y);
        if own_line == line {
            #if IS_WIDE
            if time < end { finish(origin + time, results); }
            #else
            for (var step = time; step < min(time + 4u, end); step++) {
                finish(origin + step * args.inner, results.x);
                results = results.yzwx;
            }
            #end
        }
        #end
        carried = then(carried, others.zw);
    }

    #if FINISHES
    #else
    #if MEETS_EACH_ROUND
    #else
    // Plain sums can be taken in any order.
    carried = over_lanes(carried, thread, lane).zw;
    #end
    if lane == 0u && own_line == line {
        store_$SCRATCH(2u * (line * args.segments + segment), carried.x);
        store_$SCRATCH(2u * (line * args.segments + segment) + 1u, carried.y);
    }
    #end
}
