// Joins the parts that a query's keys were split into. A workgroup has one query, and each band some of its parts.

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let row = workgroup_index(id, groups);
    if row >= args.batch * args.queries { return; }
    var own = Mix(vec4f(), LOWEST, 0.0);
    #for p in PARTS_EACH
    let part$p = thread / $LANES + $p * BANDS;
    let last$p = min(part$p, args.a$PARTS - 1u);
    let softmax$p = load4_$SCRATCH(part_quad(row, last$p, QUADS));
    let quad$p = load4_$SCRATCH(part_quad(row, last$p, min(thread % $LANES, QUADS - 1u)));
    own.highest = max(own.highest, softmax$p.x);
    #end
    #for p in PARTS_EACH
    let fade$p = select(0.0, exp(softmax$p.x - own.highest), part$p < args.a$PARTS);
    own.total += fade$p * softmax$p.y;
    own.quad += fade$p * quad$p;
    #end
    let joined = join_bands(array(own), thread);
    if thread < QUADS { put(row / args.queries, row % args.queries, thread, joined.quad, joined.total); }
}
