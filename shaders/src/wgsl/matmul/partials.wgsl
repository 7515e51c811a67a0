// Adds up the parts of a product that was split along k, in order, and finishes it.

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let index = (workgroup_index(group, groups) * $THREADS + thread) * $WIDTH;
    if index >= args.count { return; }
    var sum = $SUM();
    for (var part = 0u; part < args.parts; part += 4u) {
        #for u in 4
        let share$u = $LOAD(min(part + $u, args.parts - 1u) * args.count + index);
        sum += select($SUM(), share$u, part + $u < args.parts);
        #end
    }
    #if HALVED
    finish_quad(0u, index, args.count, sum);
    #else
    finish(index, sum);
    #end
}
