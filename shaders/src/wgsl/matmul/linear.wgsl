// The product of few rows and a large weight that lies along k, which is bound by reading the weight once. A packet is
// 16 bytes of the weight, loaded at once. LANES threads share COLS columns. In a round each thread loads PACKETS
// packets from each column, while it multiplies those of the round before. NEAR neighbouring threads read neighbouring
// packets.

const PACKET_QUADS = ${STEPS}u / 4u;
const ROUND = ${LANES}u * $PACKETS;
const ROUND_QUADS = ROUND * PACKET_QUADS;
const TEAMS = ${THREADS}u / $LANES;
const RESULTS = TEAMS * $COLS;
#if PROLOGUE
#else
// A round of the left matrix: the bits of floats, or `Quantized`.
var<workgroup> staged: array<vec4u, $ROWS * ROUND_QUADS>;
#end
// Each lane's share of each result, and then the result itself.
const PITCH = ${LANES}u + 4u;
var<workgroup> shares: array<f32, $ROWS * RESULTS * PITCH>;

// Permutes each eight quads, so that threads which read eight quads apart meet different banks.
fn swizzle(quad: u32) -> u32 {
    return quad ^ ((quad >> 3u) & ($NEAR - 1u));
}

// Loads a thread's packets for one round. Past the end of k, the last packet is repeated.
fn fetch_round(lines: array<vec2u, $COLS>, first: u32) -> array<$B_FETCHED, $PACKETS * $COLS> {
    #for u in PACKETS
    let packet$u = select(min(first + $LANES * $u, args.k / $STEPS - 1u), first + $LANES * $u, $WHOLE);
    #end
    return array(
        #for u in PACKETS
        #for c in COLS
        #if B_PACKED
        fetch_packet(lines[$c].y + packet$u, lines[$c].x),
        #else
        ${B_FETCH}_$B(lines[$c].y + packet$u),
        #end
        #end
        #end
    );
}

// The bits of one quad of the left matrix, at the steps of a packet that has the place `in_round`. With INT8_DOTS, each
// two quads are one `Quantized`.
#if PROLOGUE
fn left_quad(row: u32, packet: u32, in_round: u32, quad: u32) -> vec4u {
    return page${A}_0[place_$A(PACKET_QUADS * packet + quad)];
}
#else
fn left_quad(row: u32, packet: u32, in_round: u32, quad: u32) -> vec4u {
    return staged[swizzle(PACKET_QUADS * in_round + quad) + row * ROUND_QUADS];
}

// A thread takes two neighbouring quads at a time.
fn fetch_left(row: u32, first: u32, thread: u32) -> array<$A_FETCHED, 2 * $LEFT_FETCHES> {
    #for f in LEFT_FETCHES
    let quad$f = 2u * (thread + $f * $THREADS);
    #end
    return array(
        #for f in LEFT_FETCHES
        #for h in 2
        fetch_a(origin_a(0u), row + quad$f / ROUND_QUADS, min($STEPS * first + (quad$f % ROUND_QUADS + $h) * 4u, args.k - 4u)),
        #end
        #end
    );
}

fn stage_left(left: array<$A_FETCHED, 2 * $LEFT_FETCHES>, thread: u32) {
    #for f in LEFT_FETCHES
    let quad$f = 2u * (thread + $f * $THREADS);
    if 2u * ($f + 1u) * $THREADS <= $ROWS * ROUND_QUADS || quad$f < $ROWS * ROUND_QUADS {
        let values = mat2x4(widen_$A(left[2 * $f]), widen_$A(left[2 * $f + 1]));
        #if INT8_DOTS
        let quantized = quantize(values);
        let octet = array(quantized.bytes, quantized.sums);
        #else
        let octet = array(bitcast<vec4u>(values[0]), bitcast<vec4u>(values[1]));
        #end
        #for h in 2
        staged[swizzle(quad$f % ROUND_QUADS + $h) + quad$f / ROUND_QUADS * ROUND_QUADS] = octet[$h];
        #end
    }
    #end
    workgroupBarrier();
}
#end

fn work(thread: Thread, lanes: Lanes) {
    let row_blocks = (args.m + $ROWS - 1u) / $ROWS;
    var place = vec2(0u, thread.team);
    if $ROWS > 1 && row_blocks > 1u { place = vec2(thread.team % row_blocks, thread.team / row_blocks); }
    let corner = place * vec2($ROWS, RESULTS);
    let lane = thread.index / 32u % ($LANES / $NEAR) * $NEAR + thread.index % $NEAR;
    let own = thread.index / 32u / ($LANES / $NEAR) * (32u / $NEAR) + thread.index % 32u / $NEAR;
    let packets = args.k / $STEPS;
    #for c in COLS
    let line$c = min(corner.y + own + TEAMS * $c, args.n - 1u);
    #end
    // The thread's columns, each with the number of its first packet.
    let lines = array(
        #for c in COLS
        vec2(line$c, (origin_b(0u) + line_b(line$c)) / $STEPS),
        #end
    );
    #if PROLOGUE
    #else
    var left = fetch_left(corner.x, 0u, thread.index);
    #end
    var current = fetch_round(lines, lane);
    // In the end a thread has one result.
    let result = vec2(thread.index / RESULTS, thread.index % RESULTS);
    let inside0 = result.x < $ROWS && result.y % $SHARE == 0u && all(corner + result < vec2(args.m, args.n));
    let i0 = select(0u, (corner.x + result.x) * args.n + corner.y + result.y, inside0) / $SHARE;
$LOADS

    #if PROLOGUE
    prologue(thread.index, lanes.subgroup_size);
    #if INT8_DOTS
    for (var at = 8u * thread.index; at < args.k; at += 8u * $THREADS) {
        let quantized = quantize(mat2x4(load4_$A(at), load4_$A(at + 4u)));
        page${A}_0[place_$A(at / 4u)] = quantized.bytes;
        page${A}_0[place_$A(at / 4u + 1u)] = quantized.sums;
    }
    workgroupBarrier();
    #end
    #end

    var sums = array<f32, $ROWS * $COLS>();
    var first = 0u;
    loop {
        let is_last = !$MANY_ROUNDS || first + ROUND >= packets;
        var next: array<$B_FETCHED, $PACKETS * $COLS>;
        if !is_last { next = fetch_round(lines, first + ROUND + lane); }
        #if PROLOGUE
        #else
        stage_left(left, thread.index);
        if !is_last { left = fetch_left(corner.x, first + ROUND, thread.index); }
        #end

        // A packet of codes is multiplied in parts, in a loop. Unrolled code would be slower to fetch.
        var part = 0u;
        loop {
            #for u in PACKETS
            // A packet past the end is skipped. Multiplying it by 0 would turn an infinity into NaN.
            if $WHOLE || first + lane + $LANES * $u < packets {
                let in_round = lane + $LANES * $u;
                let packet = first + in_round;
                #for c in COLS
                let run$c = current[$u * $COLS + $c];
                #end
                #if INT8_DOTS
                #for o in PART_OCTETS
                {
                    let octet = $PART_OCTETS * part + $o;
                    #for c in COLS
                    let codes$c = octet_of(run$c, octet, $STEPS * packet + 8u * octet);
                    #end
                    #for r in ROWS
                    let x$r = Quantized(left_quad($r, packet, in_round, 2u * octet), left_quad($r, packet, in_round, 2u * octet + 1u));
                    #for c in COLS
                    sums[$r * $COLS + $c] = add_octet(sums[$r * $COLS + $c], codes$c, x$r);
                    #end
                    #end
                }
                #end
                #else
                #for c in COLS
                #if B_PACKED
                let word$c = from_word(run$c, part);
                var unscaled$c = 0.0;
                #else
                let word$c = run$c;
                #end
                #end
                #for q in WORD_QUADS
                {
                    let quad = $WORD_QUADS * part + $q;
                    let k = $STEPS * packet + 4u * quad;
                    #for r in ROWS
                    let x$r = bitcast<vec4f>(left_quad($r, packet, in_round, quad));
                    #end
                    #for c in COLS
                    #if SCALES_LAST
                    // With one row, a word's products share one multiplication by their scale.
                    let steps$c = steps_of(quad_of_b(word$c, $q));
                    #for e in 4
                    unscaled$c = fma(steps$c[$e], x0[$e], unscaled$c);
                    #end
                    if $q + 1 == $WORD_QUADS { sums[$c] = fma(unscaled$c, scales_of(run$c.scales, k).x, sums[$c]); }
                    #else
                    let weights$c = unchecked_b(quad_of_b(word$c, $q), k);
                    #for e in 4
                    #for r in ROWS
                    sums[$r * $COLS + $c] = fma(weights$c[$e], x$r[$e], sums[$r * $COLS + $c]);
                    #end
                    #end
                    #end
                    #end
                }
                #end
                #end
            }
            #end
            part++;
            if $PARTS == 1 || part == $PARTS + args.zero { break; }
        }
        if is_last { break; }
        #if PROLOGUE
        #else
        workgroupBarrier();
        #end
        current = next;
        // Adding a run-time 0 to the stride keeps a compiler from unrolling this loop.
        first += ROUND + args.zero;
    }

    #for r in ROWS
    #for c in COLS
    shares[($r * RESULTS + TEAMS * $c + own) * PITCH + lane] = sums[$r * $COLS + $c];
    #end
    #end
    workgroupBarrier();
    var totals = vec4f();
    if result.x < $ROWS {
        #loop l in LANE_QUADS
        totals += vec4(
            #for e in 4
            shares[thread.index * PITCH + 4u * $l + $e],
            #end
        );
        #end
    }
    let product0 = (totals.x + totals.y) + (totals.z + totals.w);
    #if PARTNERS
    if result.x < $ROWS { shares[thread.index * PITCH] = product0; }
    workgroupBarrier();
    #end
    if result.x >= $ROWS { return; }
    #if PARTNERS
    let partner0 = shares[(thread.index ^ 1u) * PITCH];
    #end
$PROGRAM
}
