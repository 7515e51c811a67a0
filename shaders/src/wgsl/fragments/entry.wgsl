// The entry point of a kernel for matrix units, which calls its `work(unit, lane, workgroup)`. Kernels call a unit of 32
// threads a subgroup, which on most GPUs it is.

#if EMULATED
#include fragments/emulation
#else
#if IN_TILES
#include fragments/tiles
#else
fn no_sums() -> coop_mat16x16<f32, C> {
    return coop_mat16x16<f32, C>();
}

fn multiply_add(left: coop_mat16x16<f16, A>, right: coop_mat16x16<f16, B>, sums: coop_mat16x16<f32, C>) -> coop_mat16x16<f32, C> {
    return coopMultiplyAdd(left, right, sums);
}
#end

@compute @workgroup_size($THREADS)
fn main(
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    #if ANY_SIZE
    @builtin(subgroup_size) size: u32,
    #end
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
#if ANY_SIZE
    let thread = subgroup * size + lane;
    is_pair = size != 32u;
    #if REPEATED
    own_thread = thread;
    #end
    work(thread / 32u, thread % 32u, workgroup_index(id, groups));
#else
    work(subgroup, lane, workgroup_index(id, groups));
#end
}
#end
