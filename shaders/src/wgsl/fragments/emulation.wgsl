// Matrix units and subgroups as plain WGSL, so that a kernel's addressing can be tested on any adapter.
//
// Each 32 threads stand for a subgroup, and meet at the workgroup's barriers. So all subgroups of a kernel must reach the
// same subgroup operations. A thread has half a row of each fragment of sums, and that whole row of a left fragment.

#include fragments/shuffles

var<workgroup> turned: array<mat2x4f, $THREADS>;

fn own_row() -> u32 {
    return own_thread % 32u / 2u;
}

fn own_quad() -> u32 {
    return own_thread % 2u * 2u;
}

fn no_sums() -> mat2x4f {
    return mat2x4f();
}

// Half of the column that has the number of this thread's row.
fn transposed(sums: mat2x4f) -> mat2x4f {
    turned[own_thread] = sums;
    workgroupBarrier();
    let col = own_row();
    let first = own_thread / 32u * 32u + own_thread % 2u * 16u + col / 8u;
    let line = mat2x4f(
        #for r in 8
        turned[first + 2u * $r][col % 8u / 4u][col % 4u],
        #end
    );
    workgroupBarrier();
    return line;
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    own_thread = thread;
    work(thread / 32u, thread % 32u, workgroup_index(id, groups));
}
