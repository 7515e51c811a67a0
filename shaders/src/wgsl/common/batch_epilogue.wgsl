// Runs the fused program on ITEMS results or quads. All its loads come before its stores, so that the
// thread waits for memory once.

// The index of a result that does not exist.
const NOWHERE = 0xffffffffu;

fn finish_all(indices: array<u32, $ITEMS>, products: array<$T, $ITEMS>) {
    finish_in_channels(indices, array<u32, $ITEMS>(), products);
}

// `finish_all` for a program that is given each result's channel.
fn finish_in_channels(indices: array<u32, $ITEMS>, channels: array<u32, $ITEMS>, products: array<$T, $ITEMS>) {
    #for n in ITEMS
    let col$n = channels[$n];
    let inside$n = indices[$n] != NOWHERE;
    let i$n = select(0u, indices[$n], inside$n);
    let product$n = products[$n];
    #end
$PROGRAM
}
