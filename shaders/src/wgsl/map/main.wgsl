// Independent elementwise programs, each on a range of the workgroups.

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    var group = workgroup_index(id, groups);
    #for p in PARTS
    if group < workgroups_$p() {
        part_$p(group, thread);
        return;
    }
    group -= workgroups_$p();
    #end
}
