// Attention for one query at a time, or one of each of GROUP heads that share their keys. Decoding is bound by the
// latency of reading the keys and values. A workgroup takes KEYS keys a round, with all their loads in flight at once
// unless it is LEAN. SHARERS threads share each key's product; then each band of LANES threads mixes EACH values under
// a softmax of its own.

#import infinity

const KEYS = $EACH * BANDS;

// The shares of each key's product.
var<workgroup> shares: array<$PER_HEAD, $SHARERS * KEYS>;
var<workgroup> scores: array<$PER_HEAD, KEYS>;
#if POSITIONED
#if WINDOWED
var<workgroup> visible: vec2u;
#else
var<workgroup> visible: u32;
#end
#end

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let workgroup = workgroup_index(id, groups);
    #if IN_PARTS
    // Heads that share their keys read each part at about the same time, and so find it in the cache.
    let row = workgroup * $GROUP % (args.batch * args.queries);
    let part = workgroup * $GROUP / (args.batch * args.queries);
    if part >= args.a$PARTS { return; }
    let stride = args.a$PARTS * KEYS;
    #else
    let row = workgroup;
    let part = 0u;
    let stride = KEYS;
    #end
    let head = row / args.queries;
    let query = row % args.queries;
    if head >= args.batch { return; }
    let origin = origins(head);
    #if POSITIONED
    let position = load_$MASK(origin.w);
    #end
    let band = thread / $LANES;
    let lane = thread % $LANES;

    #for s in SHARE_QUADS
    let quad$s = min(thread % $SHARERS + $SHARERS * $s, QUADS - 1u);
    #for g in GROUP
    let query_${g}_$s = select(vec4f(), unscaled_query_quad(origins(head + $g), query, quad$s), thread % $SHARERS + $SHARERS * $s < QUADS);
    #end
    #end

    var highest = $PER_HEAD(LOWEST);
    var total = $PER_HEAD();
    #for g in GROUP
    var mixed$g = vec4f();
    #end
    var end = horizon(query);
    #if POSITIONED
    // A browser has to be able to prove that all threads go round the loop together.
    let own_end = min(end, u32(clamp(position, -1 - i32(query), i32(args.a$KEY_COUNT)) + i32(query) + 1));
    #end
    #if WINDOWED
    #if POSITIONED
    let own_start = max(position + i32(query) + 1, i32(args.a$WINDOW)) - i32(args.a$WINDOW);
    if thread == 0u { visible = vec2(u32(own_start), own_end); }
    let window = workgroupUniformLoad(&visible);
    let start = window.x + part * KEYS;
    end = window.y;
    #else
    let start = window_start(query) + part * KEYS;
    #end
    #end
    #if WAITS_FOR_POSITION
    if thread == 0u { visible = own_end; }
    end = workgroupUniformLoad(&visible);
    #end
    #if IN_PARTS
    #if WINDOWED
    if start >= end {
    #else
    if part * KEYS >= end {
    #end
        if thread <= QUADS {
            #for g in GROUP
            store4_$SCRATCH(part_quad(row + $g, part, thread), vec4(select(0.0, LOWEST, thread == QUADS), 0.0, 0.0, 0.0));
            #end
        }
        return;
    }
    #end
    #if WINDOWED
    for (var first_key = start; first_key < end; first_key += stride) {
    #else
    for (var first_key = part * KEYS; first_key < end; first_key += stride) {
    #end
        #if LEAN
        for (var at = thread; at < $SHARERS * KEYS + args.zero; at += $THREADS) {
            #for s in SHARE_QUADS
            let key$s = key_quad(origin, min(first_key + at / $SHARERS, end - 1u), quad$s);
            #end
            shares[at] = $PER_HEAD(
                #for g in GROUP
                #for s in SHARE_QUADS
                dot(query_${g}_$s, key$s) +
                #end
                0.0,
                #end
            );
        }
        #else
        #for k in KEYS_EACH
        #for s in SHARE_QUADS
        let key_${k}_$s = key_quad(origin, min(first_key + (thread + $k * $THREADS) / $SHARERS, end - 1u), quad$s);
        #end
        #end
        #for v in EACH
        let value$v = value_quad(origin, min(first_key + $EACH * band + $v, end - 1u), min(lane, QUADS - 1u));
        #end
        #for k in KEYS_EACH
        shares[thread + $k * $THREADS] = $PER_HEAD(
            #for g in GROUP
            #for s in SHARE_QUADS
            dot(query_${g}_$s, key_${k}_$s) +
            #end
            0.0,
            #end
        );
        #end
        #end
        #if LOADS_BLINDLY
        // The first round's loads have not waited for the position, so they may be of anything past it.
        if thread == 0u { visible = own_end; }
        end = workgroupUniformLoad(&visible);
        #else
        workgroupBarrier();
        #end
        if thread < KEYS {
            var products = $PER_HEAD();
            #for s in SHARERS
            // Each thread starts at another share, and so in another bank.
            products += shares[$SHARERS * thread + (thread + $s) % $SHARERS];
            #end
            let own = $PER_HEAD(
                #for g in GROUP
                score(origins(head + $g), query, first_key + thread, of_head(products, $g) * scale()),
                #end
            );
            scores[thread] = select($PER_HEAD(-infinity()), own, first_key + thread < end);
        }
        workgroupBarrier();

        var raised = highest;
        #for v in EACH
        let score$v = scores[$EACH * band + $v];
        raised = max(raised, score$v);
        #end
        let fade = exp(highest - raised);
        highest = raised;
        total *= fade;
        #for g in GROUP
        mixed$g *= of_head(fade, $g);
        #end
        #for v in EACH
        let weight$v = exp(score$v - highest);
        total += weight$v;
        #if LEAN
        let value$v = value_quad(origin, min(first_key + $EACH * band + $v, end - 1u), min(lane, QUADS - 1u));
        #end
        #for g in GROUP
        if !$LOADS_BLINDLY || first_key + $EACH * band + $v < end { mixed$g = fma(vec4(of_head(weight$v, $g)), value$v, mixed$g); }
        #end
        #end
    }

    let joined = join_bands(array(
        #for g in GROUP
        Mix(mixed$g, of_head(highest, $g), of_head(total, $g)),
        #end
    ), thread);
    if band >= $GROUP || lane >= QUADS { return; }
    #if IN_PARTS
    store4_$SCRATCH(part_quad(row + band, part, lane), joined.quad);
    if lane == 0u { store4_$SCRATCH(part_quad(row + band, part, QUADS), vec4(joined.highest, joined.total, 0.0, 0.0)); }
    #else
    put(head, query, lane, joined.quad, joined.total);
    #end
}

fn of_head(each: $PER_HEAD, head: u32) -> f32 {
#if GROUPED
    return each[head];
#else
    return each;
#end
}
