// Joins the few parts that the keys of many queries were split into. A thread has one quad of a query.

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let own = workgroup_index(id, groups) * $THREADS + thread;
    let row = own / QUADS;
    if row >= args.batch * args.queries { return; }
    var highest = LOWEST;
    #for p in MOST_PARTS
    let last$p = min($p, args.a$PARTS - 1u);
    let softmax$p = load4_$SCRATCH(part_quad(row, last$p, QUADS));
    let quad$p = load4_$SCRATCH(part_quad(row, last$p, own % QUADS));
    highest = max(highest, softmax$p.x);
    #end
    var total = 0.0;
    var mixed = vec4f();
    #for p in MOST_PARTS
    if $p < args.a$PARTS {
        let fade = exp(softmax$p.x - highest);
        total += fade * softmax$p.y;
        mixed += fade * quad$p;
    }
    #end
    put(row / args.queries, row % args.queries, own % QUADS, mixed, total);
}
