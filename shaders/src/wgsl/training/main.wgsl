// Takes a workgroup's share of the rows through every stage of a program, ROWS rows at a time. What passes between
// stages lies in tiles of workgroup memory. Sums over rows stay in registers until the share is done.

var<workgroup> tiles: array<vec4f, $QUADS>;

$FUNCTIONS
@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let part = workgroup_index(id, groups);
    if part >= args.parts { return; }
    #each SUM in ACCUMULATORS
    var $SUM = vec4f();
    #end
    let end = min((part + 1u) * args.share, args.rows);
    for (var first = part * args.share; first < end; first += $ROWS) {
        // A compiler cannot move what depends on this out of the loop, where each stage's addresses would hold registers.
        let own = thread + first * args.zero;
$STAGES
    }
    let own = thread;
$ENDS
}
