// Sums the planes of some channels of one image, and multiplies the sums by their part of the first layer's weight.

#include pooled/team
$ACTIVATIONS

// The loads that a thread has in flight.
const EACH = 8u;

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let workgroup = workgroup_index(id, groups);
    let image = workgroup / args.blocks;
    let first = workgroup % args.blocks * $BLOCK;
    if image >= args.images { return; }

    let row = args.a$WEIGHT_OFFSET + min(thread, args.hidden - 1u) * args.weight_row;
    #for c in BLOCK
    let at$c = row + min(first + $c, args.channels - 1u) * args.weight_column;
    let weight$c = fetch_$WEIGHT(at$c);
    #end

    let channel = min(first + thread / LANES, args.channels - 1u);
    let plane = args.a$INPUT_OFFSET + image * args.image_stride + channel * args.channel_stride;
    var sum = $ITEM();
    for (var at = thread % LANES * $WIDTH; at < args.pixels; at += EACH * LANES * $WIDTH + args.zero) {
        #for e in 8
        let pixel$e = at + $e * LANES * $WIDTH;
        let loaded$e = ${LOAD}_$INPUT(plane + min(pixel$e, args.pixels - $WIDTH) * args.pixel_stride);
        #end
        #for e in 8
        sum += select($ITEM(), loaded$e, pixel$e < args.pixels);
        #end
    }
    add_up(thread, dot(vec4f(sum), vec4(f32($WIDTH) / 4.0)));
    if thread % LANES == 0u { shares[thread] = activation_0(shares[thread], channel); }
    workgroupBarrier();

    var total = 0.0;
    #for c in BLOCK
    total += select(0.0, pick_$WEIGHT(weight$c, at$c) * shares[$c * LANES], first + $c < args.channels);
    #end
    if thread < args.pitch { store_$SCRATCH(workgroup * args.pitch + thread, total); }
}
