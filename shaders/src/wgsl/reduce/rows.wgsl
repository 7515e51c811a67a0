// A team for each row, or for each part of a long one. Softmax and the norms are programs in here.

#import infinity

fn work(thread: Thread, lanes: Lanes) {
    let team = thread.team;
    // Teams past the end still take part in barriers, with no columns.
    let live = team < args.rows * args.parts;
#if IN_REGISTERS
    let row = select(0u, team, live);
    let start = row * args.cols;
    let part_start = 0u;
#else
    let row = team % args.rows;
    let start = (row / args.inner) * args.cols * args.inner + row % args.inner;
    let part_start = (team / args.rows) * args.part_cols;
#end
    let end = select(0u, min(args.cols, part_start + args.part_cols), live);
    let first = part_start + thread.lane * $WIDTH;
    // The first SURE items are in every row, which then has the whole workgroup.
    let step = select(${WIDTH}u << args.lane_bits, ${WIDTH}u * $THREADS, $SURE > 0);

    // Items that stay in registers across passes. An item outside the row loads column 0, unused.
    #for n in ITEMS
    let inside$n = select((first + $n * step < end), live, $SURE > $n);
    let col$n = select(0u, first + $n * step, inside$n || $SURE > $n);
    let i$n = start + col$n;
    #end
$LOADS
$PROGRAM
}
