// The entry point of a kernel for matrix units, which calls its `work(subgroup, lane, workgroup)`.

#if EMULATED
#include fragments/emulation
#else
fn no_sums() -> coop_mat16x16<f32, C> {
    return coop_mat16x16<f32, C>();
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    work(subgroup, lane, workgroup_index(id, groups));
}
#end
