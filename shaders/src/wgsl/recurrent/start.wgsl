// Copies a recurrent layer's first states and its lengths into the scratch, after the three planes that the steps use.

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let at = workgroup_index(id, groups) * $THREADS + thread;
    let plane = args.batch * args.hidden;
    if at < 2u * plane { store_$SCRATCH(3u * plane + at, load_$INITIAL($INITIAL_ADDRESS)); }
    #if HAS_LENGTHS
    // A float holds any length that a sequence can have, and keeps the order of the rest.
    if at < args.batch { store_$SCRATCH(5u * plane + at, f32(load_$LENGTHS($LENGTHS_ADDRESS))); }
    #end
}
