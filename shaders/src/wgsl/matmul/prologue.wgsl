// The left operand of a matrix-vector product, which every workgroup computes for itself, in
// workgroup memory. That takes less time than a dispatch of its own.

#import infinity

fn prologue(index: u32, subgroup_size: u32) {
    let thread = Thread(index, 0u, index);
    let lanes = Lanes(firstTrailingBit(${THREADS}u), 0u, subgroup_size);
    let row = 0u;
    let live = true;
    #for n in ITEMS
    let inside$n = (thread.index + $n * $THREADS) * $WIDTH < args.k;
    let i$n = select(0u, (thread.index + $n * $THREADS) * $WIDTH, inside$n);
    #end
$LOADS
    // Without this barrier, a compiler starts the loads of the weight only when the vector has arrived.
    workgroupBarrier();
$PROGRAM
    workgroupBarrier();
}
