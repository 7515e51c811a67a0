// Runs an elementwise program. A thread takes ITEMS elements or quads, and loads them all before it stores any. A last,
// partial quad runs into the tensors' padding.

fn workgroups_$P() -> u32 {
    return args.a$WORKGROUPS;
}

fn part_$P(group: u32, thread: u32) {
    let count = args.a$COUNT;
#if TILED
    // The result as a matrix, down whose columns an operand is contiguous. A workgroup takes 32 by 32 elements and each
    // 32 threads 4 by 8, so that loads and stores both use whole cache sectors. Where rows do not start at a sector,
    // the 32 threads take 2 by 16.
    let cols = args.a$COLS;
    let across = (cols + 31u) / 32u;
    let bits = select(4u, 3u, cols % 8u == 0u);
    let warp = thread / 32u;
    let down = (32u >> bits) - 1u;
    // FXC computes the equal `(warp & down) << bits` wrongly.
    let col = group % across * 32u + ((warp << bits) & 31u) + (thread & ((1u << bits) - 1u));
    let row = group / across * 32u + (warp & ~down) + ((thread % 32u) >> bits);
    if col >= cols || row >= count / cols { return; }
    let first = row * cols + col;
    let step = 8u * cols;
#else
    let first = (group * $THREADS * $ITEMS + thread) * $WIDTH;
    if first >= count { return; }
    let step = ${THREADS}u * $WIDTH;
#end
    #for n in ITEMS
    let inside$n = $n * step < count - first;
    let i$n = first + select(0u, $n * step, inside$n);
    #end
$PROGRAM
}
