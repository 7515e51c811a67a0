// Copies a convolution's weight into the order that `cooperative.wgsl` reads it in: for each tile of outputs,
// each chunk of 16 channels, each 16 outputs and each tap, a fragment. What the weight lacks is 0. A thread writes a quad.

$BOUNDS
const PHASES = ${PHASES_Y}u * $PHASES_X;
const TAPS = ${TAPS_Y}u * $TAPS_X;

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let own = workgroup_index(id, groups) * $THREADS + thread;
    if own >= args.quads { return; }
    // Neighbouring threads read neighbouring taps.
    let tap = own % TAPS;
    let quad = own / TAPS % 64u;
    let fragments = own / TAPS / 64u;
    let chunk = fragments / args.blocks % args.chunks;
    let output = (fragments / args.blocks / args.chunks * args.blocks + fragments % args.blocks) * 16u + quad / 4u;
    // The first chunk of this chunk's part of the images, and that part's first and last channels.
    var part = vec3u();
    #for p in PARTS
    if chunk >= start_$p().y { part = vec3(start_$p().yx, end_$p().x); }
    #end
    #for e in 4
    let channel$e = 16u * (chunk - part.x) + quad % 4u * 4u + $e;
    let place$e = vec4(
        output,
        part.y + channel$e / PHASES,
        tap / $TAPS_X * $PHASES_Y + channel$e % PHASES / $PHASES_X,
        tap % $TAPS_X * $PHASES_X + channel$e % $PHASES_X,
    );
    let exists$e = all(place$e < vec4(args.outputs, part.z, args.window_y, args.window_x));
    let distance$e = dot(place$e, vec4(args.weight_n, args.weight_c, args.weight_y, args.weight_x));
    let weight$e = select(0.0, load_$WEIGHT(args.a$WEIGHT_OFFSET + select(0u, distance$e, exists$e)), exists$e);
    #end
    store4_$WEIGHTS(4u * ((fragments * TAPS + tap) * 64u + quad), vec4(weight0, weight1, weight2, weight3));
}
