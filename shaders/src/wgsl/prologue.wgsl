// The left operand of a matrix-vector product, which every workgroup computes for itself, in
// workgroup memory. That takes less time than a dispatch of its own.

fn prologue(own: Thread) {
    let thread = Thread(own.index, 0u, own.index, firstTrailingBit(${THREADS}u), 0u, own.subgroup_size);
    let row = 0u;
    let live = true;
    #for n in ITEMS
    let inside$n = (thread.index + $n * $THREADS) * $WIDTH < args.k;
    let i$n = select(0u, (thread.index + $n * $THREADS) * $WIDTH, inside$n);
    #end
$PROGRAM
    workgroupBarrier();
}
