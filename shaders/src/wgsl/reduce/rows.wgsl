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
    // A division takes as long as the rest of a short row, so those that can be skipped are.
    var part = 0u;
    if team >= args.rows { part = team / args.rows; }
    let row = team - part * args.rows;
    var outer = row >> countTrailingZeros(args.inner);
    if (args.inner & (args.inner - 1u)) != 0u { outer = row / args.inner; }
    let start = outer * (args.cols - 1u) * args.inner + row;
    let part_start = part * args.part_cols;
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
