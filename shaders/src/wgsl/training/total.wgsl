// Adds up the parts that the workgroups of `main.wgsl` have left in scratch. A workgroup takes eight quads, with 32
// threads for each.

var<workgroup> totals: array<vec4f, 256>;

@compute @workgroup_size(256)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let quad = workgroup_index(id, groups) * 8u + thread % 8u;
    let start = args.start + min(quad, args.quads - 1u);
    var total = vec4f();
    for (var part = thread / 8u; part < args.parts; part += 256u) {
        #for s in 8
        let next$s = fetch4_$SCRATCH(start + min(part + 32u * $s, args.parts - 1u) * args.quads);
        #end
        #for s in 8
        total += select(vec4f(), next$s, part + 32u * $s < args.parts);
        #end
    }
    totals[thread] = total;
    workgroupBarrier();
    if thread >= 8u || quad >= args.quads { return; }
    for (var other = 1u; other < 32u; other++) { total += totals[thread + 8u * other]; }
    store4_$SUMS(4u * quad, total);
}
