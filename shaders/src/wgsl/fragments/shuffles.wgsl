// Subgroup operations among 32 threads that no subgroup holds, for tests. All threads of the workgroup must reach them.
// The functions with WGSL's own names hide the built-in ones.

var<private> own_thread: u32;
var<private> own_turn: u32;
// Offers go to the two halves in turn, so that none is overwritten while another thread still reads it.
var<workgroup> offered: array<u32, 2 * $THREADS>;

// Shows a value to all threads, and gives the start of everyone's in `offered`.
fn offer(value: u32) -> u32 {
    own_turn = $THREADS - own_turn;
    offered[own_turn + own_thread] = value;
    workgroupBarrier();
    return own_turn;
}

fn subgroupShuffleXor(value: f32, mask: u32) -> f32 {
    let turn = offer(bitcast<u32>(value));
    return bitcast<f32>(offered[turn + (own_thread ^ mask)]);
}

// Votes over the whole workgroup, so that all of its subgroups take the same branch.
fn subgroupAny(holds: bool) -> bool {
    let turn = offer(0u);
    if holds { offered[turn] = 1u; }
    workgroupBarrier();
    return workgroupUniformLoad(&offered[turn]) != 0u;
}
