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
    // The weights for the next AHEAD quads of terms are always on their way, since few threads share a core.
    #for a in AHEAD
    #for s in 4
    var weights_${a}_$s = fetch4_$SCRATCH($NEXT_WEIGHT + thread / 2u % $NEXT_QUADS + ${4*a+s} * $WEIGHT_PITCH);
    #end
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
