// A thread for each element or quad. A last, partial quad runs into the tensors' padding.

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let i0 = ((group.y * groups.x + group.x) * $THREADS + thread) * $WIDTH;
    if i0 >= args.count { return; }
$PROGRAM
}
