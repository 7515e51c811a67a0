// One time step of a recurrent layer: the state times the weight, the gates, and the new state.
// A workgroup has UNITS hidden units of four samples, and each unit's LANES threads share out its sums.
// The scratch has two planes of hidden states, which steps read and write in turn, and one of cells.

var<workgroup> state: array<vec4f, $THREADS>;
var<workgroup> partial: array<vec4f, $THREADS * $GATES>;

fn added(at: u32) -> f32 {
    return load_$ADDED($ADDED_ADDRESS);
}

fn initial(at: u32) -> f32 {
    return load_$INITIAL($INITIAL_ADDRESS);
}

fn hidden_before(at: u32) -> f32 {
    if args.step == 0u { return initial(at); }
    return load_$SCRATCH(args.step % 2u * args.batch * args.hidden + at);
}

#if HAS_LENGTHS
fn length_of(at: u32) -> i32 {
    return load_$LENGTHS($LENGTHS_ADDRESS);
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
    let samples = min(first_sample + vec4(0u, 1u, 2u, 3u), vec4(args.batch - 1u)) * args.hidden;
    for (var first = 0u; first < args.hidden; first += $THREADS) {
        let own = samples + min(first + thread, args.hidden - 1u);
        state[thread] = vec4(hidden_before(own.x), hidden_before(own.y), hidden_before(own.z), hidden_before(own.w));
        workgroupBarrier();
        for (var k = lane; k < min(${THREADS}u, args.hidden - first); k += $LANES) {
            #for g in GATES
            sum$g = fma(vec4(load_$WEIGHT(row$g + (first + k) * args.weight_column)), state[k], sum$g);
            #end
        }
        workgroupBarrier();
    }
    #for g in GATES
    partial[thread * $GATES + $g] = sum$g;
    #end
    workgroupBarrier();

    // Four lanes of each unit go on, with a sample each.
    let member = first_sample + lane;
    if lane >= 4u || member >= args.batch || unit >= args.hidden { return; }
    let plane = args.batch * args.hidden;
    let at = member * args.hidden + unit;
    #for g in GATES
    var own$g = 0.0;
    for (var other = thread - lane; other < thread - lane + $LANES; other++) {
        own$g += partial[other * $GATES + $g][lane];
    }
    let input$g = added(((args.time * args.batch + member) * $GATES + $g) * args.hidden + unit);
    #end

    let before = hidden_before(at);
    var is_running = true;
    #if HAS_LENGTHS
    is_running = i32(args.time) < length_of(member);
    #end
    #if LSTM
    var cell = initial(plane + at);
    if args.step > 0u { cell = load_$SCRATCH(2u * plane + at); }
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
