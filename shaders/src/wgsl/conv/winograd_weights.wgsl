// Transforms a 3×3 weight for `winograd.wgsl`. For each block of outputs, each input and each term, the result has that block's
// weights. What the weight lacks is 0. A thread writes a quad.

// The three taps along one axis, as one of the four terms along it.
fn transformed(taps: array<vec4f, 3>, term: u32) -> vec4f {
    let middle = 0.5 * (taps[0] + taps[2] + select(-taps[1], taps[1], term == 1u));
    return select(select(middle, taps[0], term == 0u), taps[2], term == 3u);
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let own = workgroup_index(id, groups) * $THREADS + thread;
    if own >= args.quads { return; }
    let term = own / args.block_quads % 16u;
    let row = own / args.block_quads / 16u;
    let input = row % args.weight_rows;
    let outputs = 4u * (row / args.weight_rows * args.block_quads + own % args.block_quads) + vec4u(0, 1, 2, 3);
    let starts = args.a$WEIGHT_OFFSET + min(outputs, vec4(args.outputs - 1u)) * args.weight_n + min(input, args.inputs - 1u) * args.weight_c;
    var rows: array<vec4f, 3>;
    for (var y = 0u; y < 3u + args.zero; y++) {
        #for x in 3
        let at$x = starts + y * args.weight_y + $x * args.weight_x;
        let tap$x = vec4(load_$WEIGHT(at$x.x), load_$WEIGHT(at$x.y), load_$WEIGHT(at$x.z), load_$WEIGHT(at$x.w));
        #end
        rows = array(rows[1], rows[2], transformed(array(tap0, tap1, tap2), term % 4u));
    }
    store4_$WEIGHTS(4u * own, select(vec4f(), transformed(rows, term / 4u), input < args.inputs));
}
