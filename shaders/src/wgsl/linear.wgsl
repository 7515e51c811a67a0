// The product of few rows and a large weight that lies along k, which is bound by reading the weight once.
// A thread loads it in cells of 16 bytes: CELLS of them from each of COLS columns in a round. Four neighbouring
// threads read neighbouring cells, and each 32 are eight such teams. Meanwhile the next round is on its way, be
// that of these columns or of the workgroup's next turn.

const CELL_QUADS = ${STEPS}u / 4u;
const ROUND_QUADS = 32u * $CELLS * CELL_QUADS;
const RESULTS = 8u * $COLS;
// First a round of the left matrix, unless a prologue has computed all of it. In the end, each thread's sums.
var<workgroup> staged: array<vec4f, $STAGED_QUADS>;

// So that threads which read eight quads apart meet different banks.
fn twisted(quad: u32) -> u32 {
    return quad ^ ((quad >> 3u) & 3u);
}

fn fetch_right(col: u32, first: u32) -> array<$B_FETCHED, $CELLS * $COLS> {
    let last = args.k / $STEPS - 1u;
    #for c in COLS
    let line$c = min(col + 8u * $c, args.n - 1u);
    let start$c = (origin_b(0u) + line_b(line$c)) / $STEPS;
    #end
    return array(
        #for u in CELLS
        #for c in COLS
        #if B_PACKED
        fetch_packed_cell(start$c + min(first + 32u * $u, last), line$c),
        #else
        ${B_FETCH}_$B(start$c + min(first + 32u * $u, last)),
        #end
        #end
        #end
    );
}

#if PROLOGUE
#else
fn fetch_left(row: u32, first: u32, thread: u32) -> array<$A_FETCHED, $LEFT_FETCHES> {
    return array(
        #for f in LEFT_FETCHES
        fetch_a(origin_a(0u), row + (thread + $f * $THREADS) / ROUND_QUADS, min($STEPS * first + (thread + $f * $THREADS) % ROUND_QUADS * 4u, args.k - 4u)),
        #end
    );
}
#end

fn work(thread: Thread, lanes: Lanes) {
    let row_blocks = (args.m + $ROWS - 1u) / $ROWS;
    var place = vec2(0u, thread.team);
    if row_blocks > 1u { place = vec2(thread.team % row_blocks, thread.team / row_blocks); }
    var corner = place * vec2($ROWS, RESULTS * args.turns);
    let lane = thread.index / 32u * 4u + thread.index % 4u;
    let own = thread.index / 4u % 8u;
    let cells = args.k / $STEPS;
    var right = fetch_right(corner.y + own, lane);
#if PROLOGUE
    prologue(thread.index, lanes.subgroup_size);
#else
    var left = fetch_left(corner.x, 0u, thread.index);
#end

    var turn = 0u;
    loop {
        // In the end a thread has one result.
        let result = vec2(thread.index / RESULTS, thread.index % RESULTS);
        let inside0 = result.x < $ROWS && all(corner + result < vec2(args.m, args.n));
        let i0 = select(0u, (corner.x + result.x) * args.n + corner.y + result.y, inside0);
$LOADS
        var sums = array<f32, 4 * $SUM_QUADS>();
        var first = 0u;
        loop {
            let fetched = right;
            #if PROLOGUE
            #else
            #for f in LEFT_FETCHES
            if thread.index + $f * $THREADS < $ROWS * ROUND_QUADS { staged[twisted(thread.index + $f * $THREADS)] = widen_$A(left[$f]); }
            #end
            #end
            let is_last = !$FETCHES_AHEAD || first + 32u * $CELLS >= cells;
            #if FETCHES_AHEAD
            if !is_last || turn + 1u < args.turns {
                let next = select(first + 32u * $CELLS, 0u, is_last);
                right = fetch_right(corner.y + own + select(0u, RESULTS, is_last), next + lane);
                #if PROLOGUE
                #else
                left = fetch_left(corner.x, next, thread.index);
                #end
            }
            #end
            workgroupBarrier();
            #for u in CELLS
            {
                let is_real = $WHOLE || first + lane + 32u * $u < cells;
                let cell = min(first + lane + 32u * $u, cells - 1u);
                #for c in COLS
                #if B_PACKED
                let cell$c = muted(fetched[$u * $COLS + $c], is_real);
                var part$c = 0.0;
                #else
                let cell$c = select($B_FETCHED(), fetched[$u * $COLS + $c], is_real);
                #end
                #end
                #for q in CELL_QUADS
                {
                    let k = $STEPS * cell + 4u * $q;
                    #for r in ROWS
                    #if PROLOGUE
                    let x$r = widen_$A(fetch4_$A(CELL_QUADS * cell + $q));
                    #else
                    let x$r = staged[twisted(CELL_QUADS * lane + $q) + ($r * ROUND_QUADS + 32u * CELL_QUADS * $u)];
                    #end
                    #end
                    #for c in COLS
                    #if SCALES_LAST
                    // With one row, 16 products share one multiplication by their scale.
                    let steps$c = steps_of(quad_of_b(cell$c, $q));
                    #for e in 4
                    part$c = fma(steps$c[$e], x0[$e], part$c);
                    #end
                    if $q % 4 == 3 {
                        sums[$c] = fma(part$c, scales_of(quad_of_b(cell$c, $q), k).x, sums[$c]);
                        part$c = 0.0;
                    }
                    #else
                    let weights$c = unchecked_b(quad_of_b(cell$c, $q), k);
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
            #if PROLOGUE
            #else
            workgroupBarrier();
            #end
            if is_last { break; }
            first += 32u * $CELLS;
        }

        #for s in SUM_QUADS
        staged[(32u * $s + lane) * 8u + own] = vec4(sums[4 * $s], sums[4 * $s + 1], sums[4 * $s + 2], sums[4 * $s + 3]);
        #end
        workgroupBarrier();
        var product0 = 0.0;
        if result.x < $ROWS {
            let sum = thread.index / 8u;
            var totals = vec4f();
            #loop l in 8
            totals += vec4(
                #for e in 4
                staged[(sum / 4u * 32u + 4u * $l + $e) * 8u + thread.index % 8u][sum % 4u],
                #end
            );
            #end
            product0 = (totals.x + totals.y) + (totals.z + totals.w);
        }
$PROGRAM
        turn++;
        if !$FETCHES_AHEAD || turn >= args.turns { break; }
        corner.y += RESULTS;
        workgroupBarrier();
    }
}
