// The product of one row and a large weight in blocks, by int8 dot products. A team has a thread for each packet of a
// column, so a thread multiplies the same steps of every column, and holds those of the row in its registers. In a round,
// each of the TEAMS takes four columns. One workgroup fills a core, and quantises the row once for all its columns.

const PACKET_OCTETS = ${STEPS}u / 8u;
const OCTETS = $PACKETS * PACKET_OCTETS;
const ROUND = 4u * $TEAMS;
// Four neighbouring threads leave one share of each column. An odd pitch keeps columns in different banks.
const PITCH = (${PACKETS}u / 4u) | 1u;

// The row as `Quantized` has it: the bytes, and the scale with the sum of the integers.
var<workgroup> staged_bytes: array<vec4u, OCTETS>;
var<workgroup> staged_sums: array<vec2u, OCTETS>;
var<workgroup> shares: array<f32, $ROUNDS * ROUND * PITCH>;

// Permutes each four octets, so that threads which read a packet apart meet different banks.
fn swizzle(octet: u32) -> u32 {
    return octet ^ ((octet >> 3u) & 3u);
}

fn fetch_column(col: u32, packet: u32) -> Packet {
    return fetch_packet((origin_b(0u) + line_b(col)) / $STEPS + packet, col);
}

fn work(thread: Thread, lanes: Lanes) {
    let first = thread.team / $THREADS * args.a$COLUMNS;
    let last = min(first + args.a$COLUMNS, args.n) - 1u;
    // Spare threads repeat the work of the last four.
    let own = min(thread.index, $TEAMS * $PACKETS - 4u + thread.index % 4u);
    let team = own / $PACKETS;
    let packet = own % $PACKETS;

    #if PROLOGUE
    #else
    #for f in LEFT_FETCHES
    #for h in 2
    let left_${f}_$h = fetch_a(origin_a(0u), 0u, 8u * min(thread.index + $f * $THREADS, OCTETS - 1u) + 4u * $h);
    #end
    #end
    #end
    #for c in 2
    var run$c = fetch_column(min(first + team + $c * $TEAMS, last), packet);
    #end
    #if PROLOGUE
    prologue(thread.index, lanes.subgroup_size);
    #end
    #for f in LEFT_FETCHES
    let octet$f = thread.index + $f * $THREADS;
    if octet$f < OCTETS {
        #if PROLOGUE
        let quantized = quantize(mat2x4(load4_$A(8u * octet$f), load4_$A(8u * octet$f + 4u)));
        #else
        let quantized = quantize(mat2x4(widen_$A(left_${f}_0), widen_$A(left_${f}_1)));
        #end
        staged_bytes[swizzle(octet$f)] = quantized.bytes;
        staged_sums[octet$f] = quantized.sums.xw;
    }
    #end
    workgroupBarrier();
    #for o in PACKET_OCTETS
    let sums$o = staged_sums[PACKET_OCTETS * packet + $o];
    let x$o = Quantized(staged_bytes[swizzle(PACKET_OCTETS * packet + $o)], sums_of(sums$o.x, bitcast<i32>(sums$o.y)));
    #end

    var done = args.zero;
    loop {
        let is_last = $ROUNDS == 1 || done + ROUND >= args.a$COLUMNS;
        var sums = vec4f();
        #for h in 2
        #for c in 2
        #for o in PACKET_OCTETS
        sums[${2*h+c}] = add_octet(sums[${2*h+c}], octet_of(run$c, $o, $STEPS * packet + 8u * $o), x$o);
        #end
        // Two packets are in flight. The last round fetches in vain, since a branch would make the thread wait for them.
        if $h == 0 || $ROUNDS > 1 { run$c = fetch_column(min(first + done + team + (${2*h+c} + 2) * $TEAMS, last), packet); }
        #end
        #end
        let start = (done + team) * PITCH + packet / 4u;
        if lanes.subgroup_size >= 4u {
            // Neighbours trade sums until each has the total of one column.
            let is_odd = (own & 1u) != 0u;
            let is_high = (own & 2u) != 0u;
            let pairs = select(sums.xz, sums.yw, is_odd) + subgroupShuffleXor(select(sums.yw, sums.xz, is_odd), 1u);
            let total = select(pairs.x, pairs.y, is_high) + subgroupShuffleXor(select(pairs.y, pairs.x, is_high), 2u);
            if own == thread.index { shares[start + own % 4u * ($TEAMS * PITCH)] = total; }
        } else {
            for (var turn = 0u; turn < 4u; turn++) {
                if own == thread.index && own % 4u == turn {
                    #for c in 4
                    shares[start + $c * $TEAMS * PITCH] = select(shares[start + $c * $TEAMS * PITCH], 0.0, turn == 0u) + sums[$c];
                    #end
                }
                workgroupBarrier();
            }
        }
        if is_last { break; }
        // Adding a run-time 0 keeps a compiler from unrolling this loop.
        done += ROUND + args.zero;
    }

    // In the end a thread has one result.
    let inside0 = first + thread.index <= last && thread.index % $SHARE == 0u;
    let i0 = select(0u, first + thread.index, inside0) / $SHARE;
$LOADS
    workgroupBarrier();
    var totals = vec4f();
    if first + thread.index <= last {
        #for s in SHARES
        totals[$s % 4] += shares[thread.index * PITCH + $s];
        #end
    }
    let total = (totals.x + totals.y) + (totals.z + totals.w);
    #if MEETS
    if first + thread.index <= last { shares[thread.index * PITCH] = total; }
    workgroupBarrier();
    #end
    if first + thread.index > last { return; }
    #if NORMED
    var squares = vec4f();
    #loop q in HEAD_QUADS
    let others = vec4(
        #for e in 4
        shares[(thread.index / $HEAD * $HEAD + 4u * $q + $e) * PITCH],
        #end
    );
    squares = fma(others, others, squares);
    #end
    let factor = inverseSqrt(dot(squares, vec4(1.0)) / $HEAD + bitcast<f32>(args.a$EPS));
    #else
    const factor = 1.0;
    #end
    let product0 = total * factor;
    #if PARTNERS
    let partner0 = shares[(thread.index ^ 1u) * PITCH] * factor;
    #end
$PROGRAM
}
