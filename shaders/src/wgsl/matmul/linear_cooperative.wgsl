// The product of up to 16 rows of halves and a large weight that lies along k, on matrix units. A workgroup has COLS
// columns, and its eight subgroups share out each stage of DEPTH steps. The loads of AHEAD stages are in flight. The
// kernel is bound by its trips through workgroup memory, which is the only way to fill a fragment.

#include fragments/entry
#include fragments/factors staged
#include fragments/sums results

// Stages are made of octets, which are two quads of halves. One more octet keeps the rows in different banks.
const OCTETS = ${DEPTH}u / 8u;
// The packets of 16 bytes that a column has in a stage.
const ACROSS = OCTETS / $PACKET_OCTETS;
// Eight rows fill a fragment by being folded: its last eight have the second half of their steps.
const LEFT_OCTETS = OCTETS * $ROWS / 16u;
// Where the right matrix starts.
const RIGHT = 16u * (LEFT_OCTETS + 1u);
var<workgroup> staged: array<$HALVES, $PER_QUAD * 2u * (RIGHT + $COLS * (OCTETS + 1u))>;

// The subgroups that share the steps of a block of 16 columns.
const SHARERS = 8u / $BLOCKS;
// The sums of AT_ONCE subgroups.
var<workgroup> results: array<$FLOATS, $PER_QUAD * 64 * $AT_ONCE>;

struct Stage {
    left: array<vec4u, $LEFT_FETCHES>,
    right: array<$B_FETCHED, $FETCHES>,
}

// Loads a thread's share of one stage. Past the end of k, the last packet is repeated.
fn fetch_stage(col: u32, k: u32, thread: u32) -> Stage {
    let left_step = min(k + thread % OCTETS * 8u, args.k - 8u);
    let right_step = min(k + thread % ACROSS * $STEPS, args.k - $STEPS);
    return Stage(
        array(
            #for f in LEFT_FETCHES
            fetch_a(origin_a(0u), (thread + $f * $THREADS) / OCTETS, left_step),
            #end
        ),
        array(
            #for f in FETCHES
            fetch_b(origin_b(0u), col + (thread + $f * $THREADS) / ACROSS, right_step),
            #end
        ),
    );
}

// Where a staged row has one octet of a packet. Any order gives the same sums. This swizzle has neighbouring threads
// write to different banks, whether they hold neighbouring packets or neighbouring octets.
fn place_of(packet: u32, octet: u32) -> u32 {
    return octet * ACROSS + (packet ^ (octet * 8u / $PACKET_OCTETS));
}

fn store_octet(at: u32, low: vec4h, high: vec4h) {
    set_staged(2u * at, low);
    set_staged(2u * at + 1u, high);
}

fn halves_in(words: vec2u) -> vec4h {
    return vec4h(vec4(unpack2x16float(words.x), unpack2x16float(words.y)));
}

// Stores a fetched stage in workgroup memory, with zeros past the end of k.
fn store_stage(stage: Stage, k: u32, thread: u32) {
    let place = place_of(thread % OCTETS / $PACKET_OCTETS, thread % $PACKET_OCTETS);
    #for f in LEFT_FETCHES
    let left$f = select(vec4u(), stage.left[$f], $WHOLE || k + thread % OCTETS * 8u < args.k);
    let row$f = (thread + $f * $THREADS) / OCTETS + place / LEFT_OCTETS * 8u;
    store_octet(row$f * (LEFT_OCTETS + 1u) + place % LEFT_OCTETS, halves_in(left$f.xy), halves_in(left$f.zw));
    #end
    let step = k + thread % ACROSS * $STEPS;
    #for f in FETCHES
    #if B_PACKED
    let packet$f = muted(stage.right[$f], $WHOLE || step < args.k);
    #else
    let packet$f = select(vec4u(), stage.right[$f], $WHOLE || step < args.k);
    #end
    #for o in PACKET_OCTETS
    {
        #if IN_HALVES
        // A nibble under the exponent of 1024 is a half, and two of those are scaled by one instruction. Every other
        // nibble lies four bits further up, and so is 16 times too large.
        let words = vec2(packet$f.codes[$o]) >> vec2(0u, 8u);
        let bits = (words.xxyy & vec2(0x000f000fu, 0x00f000f0u).xyxy) | vec4(0x64006400u + args.zero);
        #for e in 4
        const UNIT$e = select(1.0, 1.0 / 16.0, $e % 2 == 1);
        let steps$e = fma(vec2h(unpack2x16float(bits[$e])), vec2h(UNIT$e), vec2h(-1024.0 * UNIT$e - 8.0));
        let pair$e = steps$e * packet$f.scales.scale;
        #end
        #for h in 2
        let quad$h = vec4(pair0[$h], pair1[$h], pair2[$h], pair3[$h]);
        #end
        #else
        #for h in 2
        let quad$h = vec4h(unchecked_b(quad_of_b(packet$f, 2u * $o + $h), step + 8u * $o + 4u * $h));
        #end
        #end
        let col = (thread + $f * $THREADS) / ACROSS;
        store_octet(RIGHT + col * (OCTETS + 1u) + place_of(thread % ACROSS, $o), quad0, quad1);
    }
    #end
    #end
}

fn work(subgroup: u32, lane: u32, workgroup: u32) {
    let thread = 32u * subgroup + lane;
    let col = workgroup * $COLS;
    if col >= args.n { return; }
    #for a in AHEAD
    var stage$a = fetch_stage(col, $a * $DEPTH, thread);
    #end
    // In the end a thread has ITEMS results.
    #for n in ITEMS
    let result$n = vec2((thread + $n * $THREADS) / $COLS, thread % $COLS);
    let inside$n = thread % $SHARE == 0u && result$n.x < args.m && col + result$n.y < args.n;
    let i$n = select(0u, result$n.x * args.n + col + result$n.y, inside$n) / $SHARE;
    #end
$LOADS

    var sum = no_sums();
    let own = subgroup / $BLOCKS * (OCTETS / SHARERS);
    let right = RIGHT + subgroup % $BLOCKS * 16u * (OCTETS + 1u) + own;
    var k = 0u;
    loop {
        #for a in AHEAD
        {
            store_stage(stage$a, k, thread);
            if k + $AHEAD * $DEPTH < args.k { stage$a = fetch_stage(col, k + $AHEAD * $DEPTH, thread); }
            workgroupBarrier();
            #for s in SHARE_STEPS
            let a$s = left_rows_staged(2u * (own % LEFT_OCTETS) + 4u * $s, 2u * (LEFT_OCTETS + 1u));
            let b$s = right_columns_staged(2u * right + 4u * $s, 2u * (OCTETS + 1u));
            #end
            #for s in SHARE_STEPS
            sum = multiply_add(a$s, b$s, sum);
            #end
            workgroupBarrier();
            k += $DEPTH;
        }
        #end
        if k >= args.k { break; }
    }

    var quads = array<vec4f, $ITEMS>();
    #for t in TURNS
    if $t > 0 { workgroupBarrier(); }
    #if IN_PAIRS
    store_rows_results(sum, select(NO_STORE, 64u * (subgroup % $AT_ONCE), subgroup / $AT_ONCE == $t), 4u);
    #else
    if subgroup / $AT_ONCE == $t { store_rows_results(sum, 64u * (subgroup % $AT_ONCE), 4u); }
    #end
    workgroupBarrier();
    #for s in TURN_SHARERS
    #for n in ITEMS
    {
        let row = result$n.x % $ROWS + ${TURN_SHARERS*t+s} * (OCTETS / SHARERS) / LEFT_OCTETS * 8u;
        quads[$n] += quad_in_results(64u * ($BLOCKS * $s + result$n.y / 16u) + 4u * row + thread % 16u / 4u);
    }
    #end
    #end
    #end
    #for n in ITEMS
    let pair$n = select(quads[$n].xy, quads[$n].zw, thread % 4u >= 2u);
    let product$n = select(pair$n.x, pair$n.y, thread % 2u == 1u);
    let partner$n = select(pair$n.y, pair$n.x, thread % 2u == 1u);
    #end
$PROGRAM
}
