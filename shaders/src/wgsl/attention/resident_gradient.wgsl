// The gradients of attention on matrix units, with the results of `gradient.wgsl`. A subgroup keeps its
// own 16 rows and their gradients in fragments, and goes through the others 32 at a time. The queries' kernel
// does that twice, first only for each one's highest score and sum of weights.

#include fragments/entry
#include fragments/factors halves others0 others1
#include fragments/sums sums
#import subgroup_barrier

// The length of a staged row, in quads. Its padding keeps the rows in different banks.
const PITCH = QUADS + 2u;

// The staged rows of each side, which are not the workgroup's own.
var<workgroup> others0: array<$HALVES, $PER_QUAD * 32 * PITCH>;
var<workgroup> others1: array<$HALVES, $PER_QUAD * 32 * PITCH>;
var<workgroup> query_statistics: array<f32, 32 * 4>;
// For each subgroup, 16 rows of 32 on their way out of fragments, and into them.
var<workgroup> sums: array<$FLOATS, $PER_QUAD * $BANDS * 16 * 9>;
var<workgroup> halves: array<$HALVES, $PER_QUAD * $BANDS * 16 * 10>;

fn statistic(head: u32, query: u32, at: u32) -> f32 {
    return load_$STATISTICS($STATISTICS_ORIGIN + min(query, args.queries - 1u) * args.a$STATISTICS_STRIDE + at);
}

// Side 0 makes scores, and side 1 their slopes.
fn quad_of(head: u32, origin: vec4u, of_keys: bool, side: u32, row: u32, quad: u32) -> vec4h {
    if of_keys {
        if side == 0u { return vec4h(key_quad(origin, row, quad)); }
        return vec4h(value_quad(origin, row, quad));
    }
    if side == 0u { return vec4h(unscaled_query_quad(origin, row, quad)); }
    return vec4h(load4_$GRADIENT($GRADIENT_ORIGIN + min(row, args.queries - 1u) * args.a$GRADIENT_STRIDE + 4u * quad));
}

fn work(subgroup: u32, lane: u32, workgroup: u32) {
    #if OF_KEYS
    let block = vec2(workgroup % args.batch, workgroup / args.batch * (16u * $BANDS));
    let count = args.a$KEY_COUNT;
    // Under a causal mask, earlier queries see none of this workgroup's keys.
    let start = block.y - min(block.y, args.a$POSITION);
    #if WINDOWED
    let end = window_passes(block.y + 16u * $BANDS - 1u);
    #else
    let end = args.queries;
    #end
    #else
    let block = own_block(workgroup, 16u * $BANDS);
    let count = args.queries;
    #if WINDOWED
    let start = window_start(block.y);
    #else
    let start = 0u;
    #end
    let end = horizon(block.y + 16u * $BANDS - 1u);
    #end
    if block.y >= count { return; }
    let head = block.x;
    let origin = origins(head);
    let thread = 32u * subgroup + lane;
    let row = block.y + 16u * subgroup + lane % 16u;
    let side = lane / 16u * 4u;
    let band_sums = subgroup * 16u * 9u;
    let band_halves = subgroup * 16u * 10u;
    let own_sums = band_sums + lane % 16u * 9u + side;
    let own_halves = band_halves + lane % 16u * 10u + side;

    #for s in 2
    #for f in FETCHES
    let at_${s}_$f = (thread + $f * $THREADS) % (32u * QUADS);
    var next_${s}_$f = quad_of(head, origin, !$OF_KEYS, $s, start + at_${s}_$f / QUADS, at_${s}_$f % QUADS);
    #end
    #for p in PAIRS
    #for c in 4
    let given_${s}_${p}_$c = quad_of(head, origin, $OF_KEYS, $s, row, 8u * $p + side + $c);
    #end
    #end
    #end
    #for s in 2
    #for p in PAIRS
    #for c in 4
    set_halves(own_halves + $c, given_${s}_${p}_$c);
    #end
    subgroup_barrier();
    #for h in 2
    let own_${s}_${p}_$h = left_rows_halves(band_halves + 4u * $h, 10u);
    var gradient_${s}_${p}_$h = no_sums();
    #end
    subgroup_barrier();
    #end
    #end
    #if OF_KEYS
    var next_statistic = statistic(head, start + thread / 4u % 32u, thread % 4u);
    #else
    let mean = statistic(head, row, 0u);
    var highest = LOWEST;
    var total = 0.0;
    #end

    var is_counting = !$OF_KEYS;
    var first = start;
    loop {
        let is_last = first + 32u >= end;
        let following = select(first + 32u, start, is_last);
        #for s in 2
        #for f in FETCHES
        set_others$s(at_${s}_$f / QUADS * PITCH + at_${s}_$f % QUADS, next_${s}_$f);
        next_${s}_$f = quad_of(head, origin, !$OF_KEYS, $s, following + at_${s}_$f / QUADS, at_${s}_$f % QUADS);
        #end
        #end
        #if OF_KEYS
        // Queries past the last get no weight.
        if thread < 128u { query_statistics[thread] = select(0.0, next_statistic, thread % 4u != 1u || first + thread / 4u < end); }
        next_statistic = statistic(head, following + thread / 4u % 32u, thread % 4u);
        #end
        workgroupBarrier();

        #for s in 2
        #for c in 4
        var products_${s}_$c: vec4f;
        #end
        if $s == 0 || !is_counting {
            #for j in 2
            var sum$j = no_sums();
            #for p in PAIRS
            #for h in 2
            let other_${j}_${p}_$h = right_columns_others$s(16u * $j * PITCH + 8u * $p + 4u * $h, PITCH);
            sum$j = multiply_add(own_${s}_${p}_$h, other_${j}_${p}_$h, sum$j);
            #end
            #end
            #end
            #for j in 2
            store_rows_sums(sum$j, band_sums + 4u * $j, 9u);
            #end
            subgroup_barrier();
            #for c in 4
            products_${s}_$c = quad_in_sums(own_sums + $c);
            #end
            subgroup_barrier();
        }
        #end
        #for c in 4
        let other$c = first + 4u * (side + $c);
        let scores$c = vec4(
            #for e in 4
            score(origin, select(row, other$c + $e, $OF_KEYS), select(other$c + $e, row, $OF_KEYS), products_0_$c[$e] * scale()),
            #end
        );
        #end

        #if OF_KEYS
        #for c in 4
        #for n in 3
        let statistic_${c}_$n = vec4(
            #for e in 4
            query_statistics[4u * (4u * (side + $c) + $e) + $n],
            #end
        );
        #end
        let left_1_$c = exp(min(scores$c - statistic_${c}_0, vec4(1.0))) * statistic_${c}_1;
        let left_0_$c = left_1_$c * (products_1_$c - statistic_${c}_2);
        #end
        #else
        if is_counting {
            let highests = max(max(scores0, scores1), max(scores2, scores3));
            var raised = max(highest, max(max(highests.x, highests.y), max(highests.z, highests.w)));
            raised = max(raised, subgroupShuffleXor(raised, 16u));
            total *= exp(highest - raised);
            highest = raised;
        }
        #for c in 4
        let weights$c = exp(scores$c - highest);
        let left_0_$c = weights$c * (products_1_$c - mean);
        #end
        total += select(0.0, dot((weights0 + weights1) + (weights2 + weights3), vec4(1.0)), is_counting);
        #end
        if !is_counting {
            #for s in SIDES
            #for c in 4
            set_halves(own_halves + $c, vec4h(left_${s}_$c));
            #end
            subgroup_barrier();
            #for j in 2
            let weighted_${s}_$j = left_rows_halves(band_halves + 4u * $j, 10u);
            #for p in PAIRS
            #for h in 2
            let rows_${s}_${j}_${p}_$h = right_rows_others$s(16u * $j * PITCH + 8u * $p + 4u * $h, PITCH);
            gradient_${s}_${p}_$h = multiply_add(weighted_${s}_$j, rows_${s}_${j}_${p}_$h, gradient_${s}_${p}_$h);
            #end
            #end
            #end
            subgroup_barrier();
            #end
            if is_last { break; }
        }
        is_counting &= !is_last;
        first = following;
        workgroupBarrier();
    }

    #if OF_KEYS
    let factors = vec2(scale(), 1.0);
    let results = vec2(head, args.batch + head) * count + row;
    let places = 4u * results * QUADS;
    #else
    total += subgroupShuffleXor(total, 16u);
    // A sum of weights is at least 1, unless all are hidden.
    let inverse = 1.0 / select(total, 1.0, total < 0.5);
    let factors = vec2(scale() * inverse);
    let places = vec2(4u * (head * count + row) * (QUADS + 1u));
    if row < count && side == 0u { finish(places.x + 4u * QUADS, vec4(highest, inverse, mean, 0.0)); }
    #end
    #for s in SIDES
    #for p in PAIRS
    #for h in 2
    store_rows_sums(gradient_${s}_${p}_$h, band_sums + 4u * $h, 9u);
    #end
    subgroup_barrier();
    for (var quad = 0u; quad < select(0u, 4u + args.zero, row < count); quad++) {
        finish(places[$s] + 4u * (8u * $p + side + quad), quad_in_sums(own_sums + quad) * factors[$s]);
    }
    subgroup_barrier();
    #end
    #end
}
