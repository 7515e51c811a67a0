// Copies each layer's weight and bias into scratch. A thread writes a quad.

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let own = workgroup_index(id, groups) * $THREADS + thread;
$LAYERS
}
