// A time step of a recurrent layer: the state times the weight, the gates, and the new state. A workgroup has UNITS
// hidden units of four samples, and each unit's LANES threads share out its sums. The scratch has two planes of hidden
// states, which steps read and write in turn, and one of an LSTM's cell states. If IS_COPIED, what `start.wgsl` has put
// there follows.

#import relu_f32 sigmoid_f32 tanh_f32

// The part of the state that is staged at once: four quads for each lane.
const ROUND = 16u * $LANES;

// Each lane's four neighbours are a quarter of a round apart, which keeps the lanes in different banks.
var<workgroup> state: array<vec4f, ROUND>;
var<workgroup> partial: array<vec4f, $THREADS * $GATES>;

fn added(at: u32) -> f32 {
    return load_$ADDED($ADDED_ADDRESS);
}

fn initial(at: u32) -> f32 {
#if IS_COPIED
    return load_$SCRATCH(3u * args.batch * args.hidden + at);
#else
    return load_$INITIAL($INITIAL_ADDRESS);
#end
}

fn hidden_before(at: u32) -> f32 {
    if args.step == 0u { return initial(at); }
    return load_$SCRATCH(args.step % 2u * args.batch * args.hidden + at);
}

// Loads a quad of the weight. Past the end of the row, weights are repeated.
fn weight_quad(row: u32, k: u32) -> vec4f {
#if IN_QUADS
    return load4_$WEIGHT(row + min(k, args.hidden - 4u));
#else
    let places = row + min(k + vec4(0u, 1u, 2u, 3u), vec4(args.hidden - 1u)) * args.weight_column;
    return vec4(load_$WEIGHT(places.x), load_$WEIGHT(places.y), load_$WEIGHT(places.z), load_$WEIGHT(places.w));
#end
}

#if HAS_LENGTHS
fn length_of(at: u32) -> i32 {
    #if IS_COPIED
    return i32(load_$SCRATCH(5u * args.batch * args.hidden + at));
    #else
    return load_$LENGTHS($LENGTHS_ADDRESS);
    #end
}
#end

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let blocks = (args.hidden + $UNITS - 1u) / $UNITS;
    let workgroup = workgroup_index(id, groups);
    let first_sample = workgroup / blocks * 4u;
    if first_sample >= args.batch { return; }
    let unit = workgroup % blocks * $UNITS + thread / $LANES;
    let lane = thread % $LANES;

    #for g in GATES
    let row$g = args.a$WEIGHT_OFFSET + ($g * args.hidden + min(unit, args.hidden - 1u)) * args.weight_row;
    var sum$g = vec4f();
    #end

    // Four lanes of each unit compute its gates, with a sample each. A step is mostly latency, so their loads start
    // now.
    let member = min(first_sample + lane % 4u, args.batch - 1u);
    let plane = args.batch * args.hidden;
    let at = member * args.hidden + min(unit, args.hidden - 1u);
    #for g in GATES
    let input$g = added(((args.time * args.batch + member) * $GATES + $g) * args.hidden + min(unit, args.hidden - 1u));
    #end
    let before = hidden_before(at);
    #if LSTM
    var cell = select(load_$SCRATCH(2u * plane + at), initial(plane + at), args.step == 0u);
    #end

    let samples = min(first_sample + vec4(0u, 1u, 2u, 3u), vec4(args.batch - 1u)) * args.hidden;
    for (var first = 0u; first < args.hidden; first += ROUND) {
        #for u in 4
        #for g in GATES
        let weights_${g}_$u = weight_quad(row$g, first + 4u * (lane + $u * $LANES));
        #end
        #end
        #for f in 2
        let k$f = thread + $f * $THREADS;
        let own$f = samples + min(first + k$f, args.hidden - 1u);
        var fetched$f: vec4f;
        #end
        if args.step == 0u {
            #for f in 2
            fetched$f = vec4(initial(own$f.x), initial(own$f.y), initial(own$f.z), initial(own$f.w));
            #end
        } else {
            #for f in 2
            let places$f = args.step % 2u * plane + own$f;
            fetched$f = vec4(load_$SCRATCH(places$f.x), load_$SCRATCH(places$f.y), load_$SCRATCH(places$f.z), load_$SCRATCH(places$f.w));
            #end
        }
        #for f in 2
        state[k$f % 4u * (ROUND / 4u) + k$f / 4u] = select(vec4f(), fetched$f, first + k$f < args.hidden);
        #end
        workgroupBarrier();
        #for u in 4
        #for e in 4
        let state_${u}_$e = state[$e * (ROUND / 4u) + lane + $u * $LANES];
        // A weight that is repeated past the end may be infinite, so it is not even multiplied by 0.
        let is_real_${u}_$e = $WHOLE || first + 4u * (lane + $u * $LANES) + select(${e}u, 0u, $IN_QUADS) < args.hidden;
        #for g in GATES
        if is_real_${u}_$e { sum$g = fma(vec4(weights_${g}_$u[$e]), state_${u}_$e, sum$g); }
        #end
        #end
        #end
        workgroupBarrier();
    }
    #for g in GATES
    partial[$g * $THREADS + thread] = sum$g;
    #end
    workgroupBarrier();

    if lane >= 4u || first_sample + lane >= args.batch || unit >= args.hidden { return; }
    #for g in GATES
    var own$g = 0.0;
    #loop l in LANES
    own$g += partial[$g * $THREADS + thread - lane + $l][lane];
    #end
    #end

    var is_running = true;
    #if HAS_LENGTHS
    is_running = i32(args.time) < length_of(member);
    #end
    #if LSTM
    if is_running {
        cell = sigmoid_f32(input1 + own1) * cell + sigmoid_f32(input0 + own0) * tanh_f32(input2 + own2);
    }
    let output = sigmoid_f32(input3 + own3) * tanh_f32(cell);
    store_$SCRATCH(2u * plane + at, cell);
    if args.step + 1u == args.steps { finish((args.steps + 1u) * plane + at, cell); }
    #end
    #if GRU
    let candidate = tanh_f32(input2 + sigmoid_f32(input0 + own0) * (own2 + initial(plane + at)));
    let output = candidate + sigmoid_f32(input1 + own1) * (before - candidate);
    #end
    #if TANH
    let output = tanh_f32(input0 + own0);
    #end
    #if RELU
    let output = relu_f32(input0 + own0);
    #end

    let after = select(before, output, is_running);
    store_$SCRATCH((args.step + 1u) % 2u * plane + at, after);
    finish(args.time * plane + at, select(0.0, output, is_running));
    if args.step + 1u == args.steps { finish(args.steps * plane + at, after); }
}
