// Batcher's bitonic network, over as many spans as fit in workgroup memory. A thread takes four quads through two steps
// at a time, and the steps within a quad stay in its registers too. Positions break ties, so the sort is stable.

#import sort_key_$T

struct Quad { keys: vec4u, positions: vec4u }

const QUADS = 4u * $THREADS;
const LAST = vec4(0xffffffffu);

// Permutes each eight quads, so that neighbouring threads meet different banks at every distance.
fn swizzle(at: u32) -> u32 {
    let eighth = (at >> 3u) & 3u;
    return at ^ eighth ^ (eighth << 1u);
}

#if IS_TIGHT
// Some devices have 32 bytes less than all quads take. Only thread 0 touches the first quad, so it keeps that itself.
var<private> first_keys: vec4u;
var<private> first_positions: vec4u;
var<workgroup> keys: array<vec4u, QUADS - 1u>;
var<workgroup> positions: array<vec4u, QUADS - 1u>;

fn quad_at(at: u32) -> Quad {
    var quad = Quad(first_keys, first_positions);
    if at > 0u { quad = Quad(keys[swizzle(at) - 1u], positions[swizzle(at) - 1u]); }
    return quad;
}

fn set_quad(at: u32, quad: Quad) {
    if at == 0u {
        first_keys = quad.keys;
        first_positions = quad.positions;
    } else {
        keys[swizzle(at) - 1u] = quad.keys;
        positions[swizzle(at) - 1u] = quad.positions;
    }
}
#else
var<workgroup> keys: array<vec4u, QUADS>;
var<workgroup> positions: array<vec4u, QUADS>;

fn quad_at(at: u32) -> Quad {
    return Quad(keys[swizzle(at)], positions[swizzle(at)]);
}

fn set_quad(at: u32, quad: Quad) {
    keys[swizzle(at)] = quad.keys;
    positions[swizzle(at)] = quad.positions;
}
#end

fn precedes(a: Quad, b: Quad) -> vec4<bool> {
    return (a.keys < b.keys) | ((a.keys == b.keys) & (a.positions < b.positions));
}

fn choose(a: Quad, b: Quad, takes_b: vec4<bool>) -> Quad {
    return Quad(select(a.keys, b.keys, takes_b), select(a.positions, b.positions, takes_b));
}

// Leaves the earlier of each two elements in `low`.
fn exchange(low: ptr<function, Quad>, high: ptr<function, Quad>) {
    let swaps = precedes(*high, *low);
    let earlier = choose(*low, *high, swaps);
    *high = choose(*high, *low, swaps);
    *low = earlier;
}

fn reversed(quad: Quad) -> Quad {
    return Quad(quad.keys.wzyx, quad.positions.wzyx);
}

// Sorts the first two elements of a quad, and the last two.
fn order_pairs(quad: Quad) -> Quad {
    let other = Quad(quad.keys.yxwz, quad.positions.yxwz);
    return choose(quad, other, precedes(other, quad).xxzz);
}

// Sorts a quad that rises and then falls, or the reverse.
fn order_bitonic(quad: Quad) -> Quad {
    let other = Quad(quad.keys.zwxy, quad.positions.zwxy);
    return order_pairs(choose(quad, other, precedes(other, quad).xyxy));
}

fn order_quad(quad: Quad) -> Quad {
    let pairs = order_pairs(quad);
    return order_bitonic(Quad(pairs.keys.xywz, pairs.positions.xywz));
}

// The row of one of a workgroup's quads, the span in that row, and the place in that span.
fn locate(workgroup: u32, at: u32) -> vec3u {
    let spans = (args.len + args.span - 1u) / args.span;
    let span = workgroup * (4u * QUADS / args.span) + 4u * at / args.span;
    return vec3(span / spans, span % spans, 4u * at % args.span);
}

fn read(place: vec3u) -> Quad {
    let col = place.y * args.span + place.z;
    // With no branch, all of a thread's loads are in flight at once.
    let is_inside = place.x < args.rows && col < args.len;
    let start = select(0u, place.x * args.len, is_inside);
    #if IS_FIRST
    let cols = col + vec4(0u, 1u, 2u, 3u);
    let at = start + min(cols, vec4(args.len - 1u));
    let own = vec4(
        #for e in 4
        sort_key_$T(load_$KEYS(at[$e])) ^ args.flip,
        #end
    );
    return order_quad(choose(Quad(LAST, LAST), Quad(own, cols), vec4(is_inside) & (cols < vec4(args.len))));
    #else
    // An earlier pass has put each quad in order.
    let at = start + select(0u, col, is_inside);
    return choose(Quad(LAST, LAST), Quad(load4_$KEYS(at), vec4u(load4_$POSITIONS(at))), vec4(is_inside));
    #end
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let workgroup = workgroup_index(id, groups);
    if locate(workgroup, 0u).x >= args.rows { return; }
    #for q in 4
    let read$q = read(locate(workgroup, thread + $q * $THREADS));
    #end
    #for q in 4
    set_quad(thread + $q * $THREADS, read$q);
    #end
    workgroupBarrier();

    // Runs and distances count quads. A stage's first step compares a run with its neighbour turned round.
    for (var run = 1u; 4u * run < args.span; run *= 2u) {
        // A round takes the steps at `far` and at `near`. If only the step at 1 is left, that is its second.
        for (var far = run; far > 0u; far /= 4u) {
            let near = max(far / 2u, 1u);
            let first = thread + 3u * (thread & ~(near - 1u));
            let turns = far == run && far > 1u;
            let others = (first + vec2(0u, near)) ^ vec2(select(2u * near, 4u * near - 1u, turns));
            var q0 = quad_at(first);
            var q1 = quad_at(first + near);
            var q2 = quad_at(others.x);
            var q3 = quad_at(others.y);
            if turns {
                // The upper two quads are turned round, and have also changed places.
                q2 = reversed(q2);
                q3 = reversed(q3);
                exchange(&q0, &q2);
                exchange(&q1, &q3);
                exchange(&q3, &q2);
                q2 = reversed(q2);
                q3 = reversed(q3);
            } else {
                if far > 1u {
                    exchange(&q0, &q2);
                    exchange(&q1, &q3);
                } else if run == 1u {
                    q1 = reversed(q1);
                    q3 = reversed(q3);
                }
                exchange(&q2, &q3);
            }
            exchange(&q0, &q1);
            if near == 1u {
                #for q in 4
                q$q = order_bitonic(q$q);
                #end
            }
            set_quad(first, q0);
            set_quad(first + near, q1);
            set_quad(others.x, q2);
            set_quad(others.y, q3);
            workgroupBarrier();
        }
    }

    for (var at = thread; at < QUADS; at += $THREADS) {
        let place = locate(workgroup, at);
        let col = place.y * args.keep + place.z;
        if place.x < args.rows && place.z < args.keep && col < args.pitch {
            store4_$NEW_POSITIONS(place.x * args.pitch + col, vec4i(quad_at(at).positions));
            #if GIVES_KEYS
            store4_$NEW_KEYS(place.x * args.pitch + col, quad_at(at).keys);
            #end
        }
    }
}
