// Merges neighbouring runs. A thread finds by bisection how many of the elements before its quad come from
// the left run (the "merge path" of Odeh et al., 2012), and merges four from there. The left run wins ties.

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let own = workgroup_index(id, groups) * $THREADS + thread;
    let row = own / (args.pitch / 4u);
    if row >= args.rows { return; }
    let col = own % (args.pitch / 4u) * 4u;
    let before = col & (2u * args.run - 1u);
    let row_end = (row + 1u) * args.len;
    let start = row * args.len + col - before;
    let middle = min(start + args.run, row_end);
    let end = min(middle + args.run, row_end);

    var taken = before - min(before, end - middle);
    var most = min(before, middle - start);
    while taken < most {
        let guess = (taken + most) / 2u;
        if load_$KEYS(start + guess) <= load_$KEYS(middle + before - 1u - guess) {
            taken = guess + 1u;
        } else {
            most = guess;
        }
    }

    var next = vec2(start + taken, middle + before - taken);
    #for e in 4
    let heads$e = vec2(load_$KEYS(min(next.x, end - 1u)), load_$KEYS(min(next.y, end - 1u)));
    let is_left$e = (next.x < middle) & ((next.y >= end) | (heads$e.x <= heads$e.y));
    let key$e = select(heads$e.y, heads$e.x, is_left$e);
    let position$e = load_$POSITIONS(select(next.y, next.x, is_left$e));
    next += select(vec2(0u, 1u), vec2(1u, 0u), is_left$e);
    #end
    store4_$NEW_POSITIONS(4u * own, vec4(position0, position1, position2, position3));
    #if GIVES_KEYS
    store4_$NEW_KEYS(4u * own, vec4(key0, key1, key2, key3));
    #end
}
