// Attention for one query at a time, which is bound by the latency of reading its keys and values.
// A workgroup takes KEYS keys a round, with all their loads in flight at once unless it is LEAN. Four
// threads share each key's product; then each band of LANES threads mixes 16 values under a softmax of its own.

const BANDS = ${THREADS}u / $LANES;
const KEYS = 16u * BANDS;

// The four shares of each key's product.
var<workgroup> shares: array<f32, 4u * KEYS>;
var<workgroup> scores: array<f32, KEYS>;
var<workgroup> mixes: array<vec4f, $THREADS>;
// Each band's highest score, and its sum of weights.
var<workgroup> softmaxes: array<vec2f, BANDS>;
#if POSITIONED
var<workgroup> visible: u32;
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
    let row = workgroup % (args.batch * args.queries);
    let part = workgroup / (args.batch * args.queries);
    if part >= args.a$PARTS { return; }
    #else
    let row = workgroup;
    #end
    let head = row / args.queries;
    let query = row % args.queries;
    if head >= args.batch { return; }
    let origin = origins(head);
    let band = thread / $LANES;
    let lane = thread % $LANES;

    #for s in SHARE_QUADS
    let quad$s = min(thread % 4u + 4u * $s, QUADS - 1u);
    #end

    var highest = LOWEST;
    var total = 0.0;
    var mixed = vec4f();
    #if POSITIONED
    // A browser has to be able to prove that all threads go round the loop together.
    if thread == 0u { visible = u32(clamp(load_$MASK(origin.w), -1 - i32(query), i32(args.a$KEY_COUNT)) + i32(query) + 1); }
    let end = min(horizon(query), workgroupUniformLoad(&visible));
    #else
    let end = horizon(query);
    #end
    #if IN_PARTS
    for (var first_key = part * KEYS; first_key < end; first_key += args.a$PARTS * KEYS) {
    #else
    for (var first_key = 0u; first_key < end; first_key += KEYS) {
    #end
        #if LEAN
        for (var at = thread; at < 4u * KEYS + args.zero; at += $THREADS) {
            var share = 0.0;
            #for s in SHARE_QUADS
            let product$s = dot(unscaled_query_quad(origin, query, quad$s), key_quad(origin, first_key + at / 4u, quad$s));
            share += select(0.0, product$s, thread % 4u + 4u * $s < QUADS);
            #end
            shares[at] = share;
        }
        #else
        #for s in SHARE_QUADS
        let query$s = unscaled_query_quad(origin, query, quad$s);
        #for k in KEYS_EACH
        let key_${k}_$s = key_quad(origin, first_key + (thread + $k * $THREADS) / 4u, quad$s);
        #end
        #end
        #for v in 16
        let value$v = value_quad(origin, first_key + 16u * band + $v, min(lane, QUADS - 1u));
        #end
        #for k in KEYS_EACH
        var share$k = 0.0;
        #for s in SHARE_QUADS
        share$k += select(0.0, dot(query$s, key_${k}_$s), thread % 4u + 4u * $s < QUADS);
        #end
        shares[thread + $k * $THREADS] = share$k;
        #end
        #end
        workgroupBarrier();
        if thread < KEYS {
            let at = 4u * thread;
            let product = (shares[at] + shares[at + 1u]) + (shares[at + 2u] + shares[at + 3u]);
            scores[thread] = score(origin, query, first_key + thread, product * scale());
            #if POSITIONED
            if first_key + thread >= end { scores[thread] = -infinity(); }
            #end
        }
        workgroupBarrier();

        var raised = highest;
        #for v in 16
        let score$v = scores[16u * band + $v];
        raised = max(raised, score$v);
        #end
        let fade = exp(highest - raised);
        highest = raised;
        total *= fade;
        mixed *= fade;
        #for v in 16
        let weight$v = exp(score$v - highest);
        total += weight$v;
        #if LEAN
        let value$v = value_quad(origin, first_key + 16u * band + $v, min(lane, QUADS - 1u));
        #end
        mixed = fma(vec4(weight$v), value$v, mixed);
        #end
    }

    mixes[thread] = mixed;
    if lane == 0u { softmaxes[band] = vec2(highest, total); }
    workgroupBarrier();
    if thread >= QUADS { return; }
    #for b in BANDS
    highest = max(highest, softmaxes[$b].x);
    #end
    total = 0.0;
    mixed = vec4f();
    #for b in BANDS
    let fade$b = exp(softmaxes[$b].x - highest);
    total += fade$b * softmaxes[$b].y;
    mixed += fade$b * mixes[$b * $LANES + thread];
    #end
    #if IN_PARTS
    store4_$SCRATCH(part_quad(row, part, thread), mixed);
    if thread == 0u { store4_$SCRATCH(part_quad(row, part, QUADS), vec4(highest, total, 0.0, 0.0)); }
    #else
    put(head, query, thread, mixed, total);
    #end
}
