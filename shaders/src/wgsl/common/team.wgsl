// The entry point of kernels in which a team of threads shares each result.
// The team's size is an argument, so one pipeline serves short rows and long ones.

struct Thread {
    // The thread's position in the workgroup.
    index: u32,
    // The team's position in the dispatch, and the thread's position in the team.
    team: u32,
    lane: u32,
}

// What decides whether a team meets at barriers. A browser's compiler must see that it is the same
// for every thread, so it cannot be part of `Thread`.
struct Lanes {
    bits: u32,
    shift: u32,
    subgroup_size: u32,
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
#if SUBGROUPS
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) width: u32,
    @builtin(subgroup_invocation_id) invocation: u32,
) {
    // Nothing ties `local_invocation_index` to subgroups, so threads are numbered by subgroup. That
    // needs full subgroups. Where a driver does not fill them, teams meet in workgroup memory alone.
    let full = subgroups * width == $THREADS;
    let index = select(thread, subgroup * width + invocation, full);
    let subgroup_size = select(1u, width, full);
#else
) {
    let index = thread;
    let subgroup_size = 1u;
#end
    let lane = (index >> args.lane_shift) & ((1u << args.lane_bits) - 1u);
    let below = index & ((1u << args.lane_shift) - 1u);
    let above = index >> (args.lane_shift + args.lane_bits);
    let first_team = workgroup_index(group, groups) * (${THREADS}u >> args.lane_bits);
    work(Thread(index, first_team + below + above, lane), Lanes(args.lane_bits, args.lane_shift, subgroup_size));
}
