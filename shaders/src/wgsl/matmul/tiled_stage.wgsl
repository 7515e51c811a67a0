// Moves DEPTH steps of one matrix from storage to the register-tiled product's stage, which has a line of ACROSS quads
// for each step. So that threads which store along k meet different banks, every four lines are shifted by PADDING more
// quads, or else each eight quads are swizzled.
const SWIZZLE_$SIDE = select(0u, 7u, $ALONG_K && PADDING == 0u);

// A matrix that lies along k is fetched in blocks of 4 by 4, which are transposed in registers.
fn fetch_stage_$SIDE(origin: u32, corner: u32, k: u32, thread: u32) -> array<$FETCHED, $FETCHED_QUADS> {
    return array(
        #for f in FETCHES
        #if ALONG_K
        #for e in 4
        fetch_$SIDE(origin, corner + (thread + $f * $THREADS) % $RUNS / K_QUADS * 4u + $e, k + thread % K_QUADS * 4u),
        #end
        #else
        fetch_$SIDE(origin, corner + thread % $ACROSS * 4u, k + (thread + $f * $THREADS) % $RUNS / $ACROSS),
        #end
        #end
    );
}

fn stage_$SIDE(start: u32, fetched: array<$FETCHED, $FETCHED_QUADS>, k: u32, thread: u32) {
    #if SPARE_THREADS
    if thread >= $RUNS { return; }
    #end
    #for f in FETCHES
    {
        let unit = thread + $f * $THREADS;
        #if ALONG_K
        let block = transpose(mat4x4(
            #for e in 4
            values_$SIDE(fetched[4 * $f + $e], k + thread % K_QUADS * 4u),
            #end
        ));
        let across = (unit / K_QUADS) ^ ((thread % K_QUADS) & SWIZZLE_$SIDE);
        #for e in 4
        staged[start + thread % K_QUADS * (4u * $ACROSS + PADDING) + across + $e * $ACROSS] = block[$e];
        #end
        #else
        staged[start + unit + unit / (4u * $ACROSS) * PADDING] = values_$SIDE(fetched[$f], k + unit / $ACROSS);
        #end
    }
    #end
}
