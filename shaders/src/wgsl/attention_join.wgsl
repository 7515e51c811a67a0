// Joins the parts that a query's keys were split into. A thread has one quad of one head's result.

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
    for (var part = 0u; part < args.a$PARTS; part++) {
        highest = max(highest, load4_$SCRATCH(part_quad(row, part, QUADS)).x);
    }
    var total = 0.0;
    var mixed = vec4f();
    for (var part = 0u; part < args.a$PARTS; part++) {
        let softmax = load4_$SCRATCH(part_quad(row, part, QUADS));
        let fade = exp(softmax.x - highest);
        total += fade * softmax.y;
        mixed += fade * load4_$SCRATCH(part_quad(row, part, own % QUADS));
    }
    put(row / args.queries, row % args.queries, own % QUADS, mixed, total);
}
