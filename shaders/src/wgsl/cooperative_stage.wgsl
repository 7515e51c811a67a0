// Moves DEPTH steps of one matrix from storage to the cooperative product's stage, which holds it
// as it lies in memory, in rows of ACROSS quads. Two more keep the rows in different banks.

const PITCH_$SIDE = ${ACROSS}u + 2u;
var<workgroup> staged_$SIDE: array<vec4h, $UNITS / $ACROSS * PITCH_$SIDE>;

// The line and step of a thread's quad.
fn place_$SIDE(thread: u32, fetch: u32) -> vec2u {
    let at = vec2(thread / $ACROSS + fetch * ($THREADS / $ACROSS), thread % $ACROSS * 4u);
    return select(at.yx, at, $ALONG_K);
}

fn fetch_stage_$SIDE(origin: u32, corner: u32, k: u32, thread: u32) -> array<$FETCHED, $FETCHES> {
    return array(
        #for f in FETCHES
        fetch_$SIDE(origin, corner + place_$SIDE(thread, $f).x, k + place_$SIDE(thread, $f).y),
        #end
    );
}

fn stage_$SIDE(fetched: array<$FETCHED, $FETCHES>, k: u32, thread: u32) {
    let first = thread / $ACROSS * PITCH_$SIDE + thread % $ACROSS;
    if $WHOLE || k + $DEPTH <= args.k {
        #for f in FETCHES
        staged_$SIDE[first + $f * ($THREADS / $ACROSS) * PITCH_$SIDE] = unchecked_$SIDE(fetched[$f], k + place_$SIDE(thread, $f).y);
        #end
        return;
    }
    #for f in FETCHES
    staged_$SIDE[first + $f * ($THREADS / $ACROSS) * PITCH_$SIDE] = values_$SIDE(fetched[$f], k + place_$SIDE(thread, $f).y);
    #end
}

// Where the fragment at this line and step starts.
fn fragment_$SIDE(line: u32, k: u32) -> u32 {
    return select(k * PITCH_$SIDE + line / 4u, line * PITCH_$SIDE + k / 4u, $ALONG_K);
}
