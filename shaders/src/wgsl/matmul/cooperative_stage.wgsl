// Moves DEPTH steps of one matrix from storage to the cooperative product's stage, which holds it
// as it lies in memory, in rows of ACROSS runs. Two more quads keep the rows in different banks.

const PITCH_$SIDE = ${ACROSS}u * $RUN / 4u + 2u;
var<workgroup> staged_$SIDE: array<$HALVES, $PER_QUAD * $RUNS / $ACROSS * PITCH_$SIDE>;

// The row and column of one of a thread's runs.
fn spot_$SIDE(thread: u32, fetch: u32) -> vec2u {
    // Spare threads repeat the work of others.
    let left = $RUNS - fetch * $THREADS;
    let unit = select(thread, thread % left, left < $THREADS) + fetch * $THREADS % $ACROSS;
    var row = unit / $ACROSS;
    // Two rows of 32 halves are written at once. Rows that are four apart share no bank.
    if $ACROSS * $RUN == 32 && $THREADS % (8 * $ACROSS) == 0 {
        row = row / 8u * 8u + row % 2u * 4u + row % 8u / 2u;
    }
    return vec2(row + fetch * $THREADS / $ACROSS, unit % $ACROSS * $RUN);
}

// The line and the step of `k` at which one of a thread's runs starts.
fn place_$SIDE(thread: u32, fetch: u32) -> vec2u {
    let spot = spot_$SIDE(thread, fetch);
    return select(spot.yx, spot, $ALONG_K);
}

fn fetch_stage_$SIDE(origin: u32, corner: u32, k: u32, thread: u32) -> array<$FETCHED, $FETCHES> {
    return array(
        #for f in FETCHES
        fetch_$SIDE(origin, corner + place_$SIDE(thread, $f).x, k + place_$SIDE(thread, $f).y),
        #end
    );
}

fn stage_$SIDE(fetched: array<$FETCHED, $FETCHES>, k: u32, thread: u32) {
    #for f in FETCHES
    let at$f = spot_$SIDE(thread, $f).x * PITCH_$SIDE + spot_$SIDE(thread, $f).y / 4u;
    let k$f = k + place_$SIDE(thread, $f).y;
    #end
    if $WHOLE || k + $DEPTH <= args.k {
        #for f in FETCHES
        #for q in RUN_QUADS
        set_staged_$SIDE(at$f + $q, unchecked_$SIDE(quad_of_$SIDE(fetched[$f], $q), k$f + 4u * $q * $K_STRIDE));
        #end
        #end
        return;
    }
    #for f in FETCHES
    #for q in RUN_QUADS
    set_staged_$SIDE(at$f + $q, values_$SIDE(quad_of_$SIDE(fetched[$f], $q), k$f + 4u * $q * $K_STRIDE));
    #end
    #end
}

// Where the fragment at this line and step starts.
fn fragment_$SIDE(line: u32, k: u32) -> u32 {
    return select(k * PITCH_$SIDE + line / 4u, line * PITCH_$SIDE + k / 4u, $ALONG_K);
}
