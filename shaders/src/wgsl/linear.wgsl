// The product of few rows and a large weight that lies along k, which is bound by reading the weight once.
// A thread loads it in cells of 16 bytes: CELLS of them from each of COLS columns in a round. Four neighbouring
// threads read neighbouring cells, and each 32 are eight such teams.

const CELL_QUADS = ${STEPS}u / 4u;
const ROUND_QUADS = 32u * $CELLS * CELL_QUADS;
const RESULTS = 8u * $COLS;
// First a round of the left matrix, unless a prologue has computed all of it. In the end, each thread's sums.
var<workgroup> staged: array<vec4f, $STAGED_QUADS>;

// So that threads which read eight quads apart meet different banks.
fn twisted(quad: u32) -> u32 {
    return quad ^ ((quad >> 3u) & 3u);
}

fn work(thread: Thread, lanes: Lanes) {
    let row_blocks = (args.m + $ROWS - 1u) / $ROWS;
    var place = vec2(0u, thread.team);
    if row_blocks > 1u { place = vec2(thread.team % row_blocks, thread.team / row_blocks); }
    let corner = place * vec2($ROWS, RESULTS);
    let lane = thread.index / 32u * 4u + thread.index % 4u;
    let own = thread.index / 4u % 8u;
    let cells = args.k / $STEPS;
    #for c in COLS
    let line$c = min(corner.y + own + 8u * $c, args.n - 1u);
    let start$c = (origin_b(0u) + line_b(line$c)) / $STEPS;
    #end
    // In the end a thread has one result.
    let result = vec2(thread.index / RESULTS, thread.index % RESULTS);
    let inside0 = result.x < $ROWS && all(corner + result < vec2(args.m, args.n));
    let i0 = select(0u, (corner.x + result.x) * args.n + corner.y + result.y, inside0);
$LOADS

    var sums = array<f32, 4 * $SUM_QUADS>();
    var first = 0u;
    loop {
        #for u in CELLS
        let is_real$u = $WHOLE || first + lane + 32u * $u < cells;
        let cell$u = select(cells - 1u, first + lane + 32u * $u, is_real$u);
        #for c in COLS
        #if B_PACKED
        let fetched_${u}_$c = fetch_packed_cell(start$c + cell$u, line$c);
        #else
        let fetched_${u}_$c = ${B_FETCH}_$B(start$c + cell$u);
        #end
        #end
        #end
        #if PROLOGUE
        if !$MANY_ROUNDS || first == 0u { prologue(thread.index, lanes.subgroup_size); }
        #else
        #for f in LEFT_FETCHES
        let quad$f = thread.index + $f * $THREADS;
        let left$f = fetch_a(origin_a(0u), corner.x + quad$f / ROUND_QUADS, min($STEPS * first + quad$f % ROUND_QUADS * 4u, args.k - 4u));
        #end
        #for f in LEFT_FETCHES
        if ($f + 1u) * $THREADS <= $ROWS * ROUND_QUADS || quad$f < $ROWS * ROUND_QUADS { staged[twisted(quad$f)] = widen_$A(left$f); }
        #end
        workgroupBarrier();
        #end

        // Codes are taken a word at a time, in a loop. Most threads run this once, and would wait for longer code to be fetched.
        var word = 0u;
        loop {
            #for u in CELLS
            {
                #for c in COLS
                #if B_PACKED
                let run$c = from_word(muted(fetched_${u}_$c, is_real$u), word);
                var part$c = 0.0;
                #else
                let run$c = select($B_FETCHED(), fetched_${u}_$c, is_real$u);
                #end
                #end
                #for q in WORD_QUADS
                {
                    let quad = $WORD_QUADS * word + $q;
                    let k = $STEPS * cell$u + 4u * quad;
                    #for r in ROWS
                    #if PROLOGUE
                    let x$r = widen_$A(fetch4_$A(CELL_QUADS * cell$u + quad));
                    #else
                    let x$r = staged[twisted(CELL_QUADS * lane + quad) + ($r * ROUND_QUADS + 32u * CELL_QUADS * $u)];
                    #end
                    #end
                    #for c in COLS
                    #if SCALES_LAST
                    // With one row, a word's products share one multiplication by their scale.
                    let steps$c = steps_of(quad_of_b(run$c, $q));
                    #for e in 4
                    part$c = fma(steps$c[$e], x0[$e], part$c);
                    #end
                    if $q + 1 == $WORD_QUADS { sums[$c] = fma(part$c, scales_of(run$c.scales, k).x, sums[$c]); }
                    #else
                    let weights$c = unchecked_b(quad_of_b(run$c, $q), k);
                    #for e in 4
                    #for r in ROWS
                    sums[$r * $COLS + $c] = fma(weights$c[$e], x$r[$e], sums[$r * $COLS + $c]);
                    #end
                    #end
                    #end
                    #end
                }
                #end
            }
            #end
            word++;
            if !$B_PACKED || word == 4u + args.zero { break; }
        }
        #if PROLOGUE
        #else
        workgroupBarrier();
        #end
        first += 32u * $CELLS;
        if !$MANY_ROUNDS || first >= cells { break; }
    }

    #for s in SUM_QUADS
    staged[(32u * $s + lane) * 8u + own] = vec4(sums[4 * $s], sums[4 * $s + 1], sums[4 * $s + 2], sums[4 * $s + 3]);
    #end
    workgroupBarrier();
    if result.x >= $ROWS { return; }
    let sum = thread.index / 8u;
    var totals = vec4f();
    #loop l in 8
    totals += vec4(
        #for e in 4
        staged[(sum / 4u * 32u + 4u * $l + $e) * 8u + thread.index % 8u][sum % 4u],
        #end
    );
    #end
    let product0 = (totals.x + totals.y) + (totals.z + totals.w);
$PROGRAM
}
