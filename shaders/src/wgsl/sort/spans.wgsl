// Batcher's bitonic network, over as many spans as fit in workgroup memory. A thread compares two quads in each step,
// and the steps within a quad stay in its registers. Positions break ties, so the sort is stable.

#import sort_key_$T

struct Quad { keys: vec4u, positions: vec4u }

const QUADS = 2u * $THREADS;
const LAST = vec4(0xffffffffu);

#if IS_TIGHT
// Some devices have 32 bytes less than all quads take. Only thread 0 touches the first quad, so it keeps that itself.
var<private> first_keys: vec4u;
var<private> first_positions: vec4u;
var<workgroup> keys: array<vec4u, QUADS - 1u>;
var<workgroup> positions: array<vec4u, QUADS - 1u>;

fn quad_at(at: u32) -> Quad {
    var quad = Quad(first_keys, first_positions);
    if at > 0u { quad = Quad(keys[at - 1u], positions[at - 1u]); }
    return quad;
}

fn set_quad(at: u32, quad: Quad) {
    if at == 0u {
        first_keys = quad.keys;
        first_positions = quad.positions;
    } else {
        keys[at - 1u] = quad.keys;
        positions[at - 1u] = quad.positions;
    }
}
#else
var<workgroup> keys: array<vec4u, QUADS>;
var<workgroup> positions: array<vec4u, QUADS>;

fn quad_at(at: u32) -> Quad {
    return Quad(keys[at], positions[at]);
}

fn set_quad(at: u32, quad: Quad) {
    keys[at] = quad.keys;
    positions[at] = quad.positions;
}
#end

fn precedes(a: Quad, b: Quad) -> vec4<bool> {
    return (a.keys < b.keys) | ((a.keys == b.keys) & (a.positions < b.positions));
}

fn choose(a: Quad, b: Quad, takes_b: vec4<bool>) -> Quad {
    return Quad(select(a.keys, b.keys, takes_b), select(a.positions, b.positions, takes_b));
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
    if place.x >= args.rows || col >= args.len { return Quad(LAST, LAST); }
    #if IS_FIRST
    let cols = col + vec4(0u, 1u, 2u, 3u);
    let at = place.x * args.len + min(cols, vec4(args.len - 1u));
    let own = vec4(
        #for e in 4
        sort_key_$T(load_$KEYS(at[$e])) ^ args.flip,
        #end
    );
    return order_quad(choose(Quad(LAST, LAST), Quad(own, cols), cols < vec4(args.len)));
    #else
    // An earlier pass has put each quad in order.
    return Quad(load4_$KEYS(place.x * args.len + col), vec4u(load4_$POSITIONS(place.x * args.len + col)));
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
    for (var at = thread; at < QUADS; at += $THREADS) {
        set_quad(at, read(locate(workgroup, at)));
    }
    workgroupBarrier();

    // Runs and distances count quads. A stage's first step compares a run with its neighbour turned round.
    for (var run = 1u; 4u * run < args.span; run *= 2u) {
        for (var distance = run; distance > 0u; distance /= 2u) {
            let low = thread + (thread & ~(distance - 1u));
            let high = low ^ select(distance, 2u * run - 1u, distance == run);
            let a = quad_at(low);
            var b = quad_at(high);
            if distance == run { b = reversed(b); }
            let swaps = precedes(b, a);
            var first = choose(a, b, swaps);
            var second = choose(b, a, swaps);
            if distance == run { second = reversed(second); }
            if distance == 1u {
                first = order_bitonic(first);
                second = order_bitonic(second);
            }
            set_quad(low, first);
            set_quad(high, second);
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
