// The product of few rows and a large weight that lies along k, which is bound by reading the weight once.
// A thread loads it in cells of 16 bytes: CELLS of them from each of COLS columns in a round. Four neighbouring
// threads read neighbouring cells, and the eight teams of four in each 32 share their part of the left matrix.

const CELL_QUADS = ${STEPS}u / 4u;
const RESULTS = 8u * $COLS;
// For each result of two rows, the sums of its 32 lanes. One more keeps the results in different banks.
var<workgroup> partial_sums: array<f32, min($ROWS, 2) * RESULTS * 33>;

fn fetch_round(lines: array<vec2u, $COLS>, first: u32) -> array<$B_FETCHED, $CELLS * $COLS> {
    let last = args.k / $STEPS - 1u;
    return array(
        #for u in CELLS
        #for c in COLS
        #if B_PACKED
        fetch_packed_cell(lines[$c].x + min(first + 32u * $u, last), lines[$c].y),
        #else
        ${B_FETCH}_$B(lines[$c].x + min(first + 32u * $u, last)),
        #end
        #end
        #end
    );
}

fn work(thread: Thread, lanes: Lanes) {
    let row_blocks = (args.m + $ROWS - 1u) / $ROWS;
    var place = vec2(0u, thread.team);
    if row_blocks > 1u { place = vec2(thread.team % row_blocks, thread.team / row_blocks); }
    let corner = place * vec2($ROWS, RESULTS);
    let lane = thread.index / 32u * 4u + thread.index % 4u;
    let own = thread.index / 4u % 8u;
    // The first cell of each column, and its number.
    let lines = array(
        #for c in COLS
        vec2((origin_b(0u) + line_b(corner.y + own + 8u * $c)) / $STEPS, min(corner.y + own + 8u * $c, args.n - 1u)),
        #end
    );
    var next = fetch_round(lines, lane);

    // In the end a thread has one result.
    let result = vec2(thread.index / RESULTS, thread.index % RESULTS);
    let inside0 = result.x < $ROWS && all(corner + result < vec2(args.m, args.n));
    let i0 = select(0u, (corner.x + result.x) * args.n + corner.y + result.y, inside0);
$LOADS
#if PROLOGUE
    prologue(thread.index, lanes.subgroup_size);
#end
    #for r in ROWS
    let left$r = (origin_a(0u) + line_a(corner.x + $r)) / 4u;
    #for c in COLS
    var sum_${r}_$c = 0.0;
    #end
    #end
    let cells = args.k / $STEPS;
    var first = 0u;
    loop {
        let fetched = next;
        #if MANY_ROUNDS
        next = fetch_round(lines, first + lane + 32u * $CELLS);
        #end
        #for u in CELLS
        {
            let is_real = $WHOLE || first + lane + 32u * $u < cells;
            let cell = min(first + lane + 32u * $u, cells - 1u);
            #for c in COLS
            var cell$c = fetched[$u * $COLS + $c];
            #if B_PACKED
            cell$c = muted(cell$c, is_real);
            var part$c = 0.0;
            #else
            cell$c = select($B_FETCHED(), cell$c, is_real);
            #end
            #end
            #for q in CELL_QUADS
            {
                let k = $STEPS * cell + 4u * $q;
                #for r in ROWS
                let x$r = widen_$A(fetch4_$A(left$r + CELL_QUADS * cell + $q));
                #end
                #for c in COLS
                #if SCALES_LAST
                // With one row, 16 products share one multiplication by their scale.
                let steps$c = steps_of(quad_of_b(cell$c, $q));
                #for e in 4
                part$c = fma(steps$c[$e], x0[$e], part$c);
                #end
                if $q % 4 == 3 {
                    sum_0_$c = fma(part$c, scales_of(quad_of_b(cell$c, $q), k).x, sum_0_$c);
                    part$c = 0.0;
                }
                #else
                let weights$c = unchecked_b(quad_of_b(cell$c, $q), k);
                #for e in 4
                #for r in ROWS
                sum_${r}_$c = fma(weights$c[$e], x$r[$e], sum_${r}_$c);
                #end
                #end
                #end
                #end
            }
            #end
        }
        #end
        first += 32u * $CELLS;
        if !$MANY_ROUNDS || first >= cells { break; }
    }

    var product0 = 0.0;
    #for r in ROWS
    #for c in COLS
    partial_sums[($r % 2 * RESULTS + own + 8u * $c) * 33u + lane] = sum_${r}_$c;
    #end
    if $r % 2 == 1 || $r + 1 == $ROWS {
        workgroupBarrier();
        if result.x / 2u == $r / 2 && result.x < $ROWS {
            let start = (result.x % 2u * RESULTS + result.y) * 33u;
            var sums = vec4f();
            #loop l in 8
            let at = start + 4u * $l;
            sums += vec4(partial_sums[at], partial_sums[at + 1u], partial_sums[at + 2u], partial_sums[at + 3u]);
            #end
            product0 = (sums.x + sums.y) + (sums.z + sums.w);
        }
        if $r + 1 < $ROWS { workgroupBarrier(); }
    }
    #end
$PROGRAM
}
