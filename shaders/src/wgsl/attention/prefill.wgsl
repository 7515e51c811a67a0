// Attention for many queries, with a running softmax (Dao et al., 2022), so that scores never leave the workgroup. A
// workgroup takes ROWS queries of one head through the keys, KEYS at a time. Each 16 threads share four queries, which
// are the lanes of their vectors.

const ROWS = 4u * $BANDS;
const KEYS = 16u * $KEYS_EACH;
// An odd pitch puts neighbouring rows in different banks.
const PITCH = QUADS | 1u;

var<workgroup> queries: array<vec4f, ROWS * PITCH>;
// Holds a round's keys, and then its values.
var<workgroup> staged: array<vec4f, KEYS * PITCH>;
var<workgroup> weights: array<vec4f, $BANDS * (KEYS + 1u)>;
var<workgroup> exchange: array<vec4f, $THREADS>;

fn stage(at: u32, quad: vec4f) {
    if at < KEYS * QUADS { staged[at / QUADS * PITCH + at % QUADS] = quad; }
}

// Staging has four loads in flight at once. The loop's bound is opaque, so that a compiler adds no more.
fn stage_keys(origin: vec4u, first_key: u32, thread: u32) {
    for (var first = thread; first < KEYS * QUADS + args.zero; first += 4u * $THREADS) {
        #for f in 4
        let at$f = first + $f * $THREADS;
        let quad$f = key_quad(origin, first_key + at$f / QUADS, at$f % QUADS);
        #end
        #for f in 4
        stage(at$f, quad$f);
        #end
    }
}

fn stage_values(origin: vec4u, first_key: u32, thread: u32) {
    for (var first = thread; first < KEYS * QUADS + args.zero; first += 4u * $THREADS) {
        #for f in 4
        let at$f = first + $f * $THREADS;
        let quad$f = value_quad(origin, first_key + at$f / QUADS, at$f % QUADS);
        #end
        #for f in 4
        stage(at$f, quad$f);
        #end
    }
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let block = own_block(workgroup_index(id, groups), ROWS);
    let head = block.x;
    let first_query = block.y;
    if first_query >= args.queries { return; }
    let origin = origins(head);
    let band = thread / 16u;
    let lane = thread % 16u;
    let query = first_query + 4u * band;

    #if AHEAD
    #for f in FETCHES
    let at$f = thread + $f * $THREADS;
    var next$f = key_quad(origin, ${FROM_WINDOW}at$f / QUADS, at$f % QUADS);
    #end
    #end
    for (var at = thread; at < ROWS * QUADS; at += $THREADS) {
        queries[at / QUADS * PITCH + at % QUADS] = query_quad(origin, first_query + at / QUADS, at % QUADS);
    }

    var highest = vec4(LOWEST);
    var total = vec4f();
    #for c in QUADS_EACH
    let quad$c = min(lane + 16u * $c, QUADS - 1u);
    #for r in 4
    var mixed_${c}_$r = vec4f();
    #end
    #end

    let end = horizon(first_query + ROWS - 1u);
    for (var first_key = $FIRST_KEY; first_key < end; first_key += KEYS) {
        #if AHEAD
        #for f in FETCHES
        stage(at$f, next$f);
        #end
        workgroupBarrier();
        #for f in FETCHES
        next$f = value_quad(origin, first_key + at$f / QUADS, at$f % QUADS);
        #end
        #else
        stage_keys(origin, first_key, thread);
        workgroupBarrier();
        #end

        #for j in KEYS_EACH
        var scores$j = vec4f();
        #end
        #loop quad in QUADS
            let four = transpose(mat4x4(
                #for r in 4
                queries[(4u * band + $r) * PITCH + $quad],
                #end
            ));
            #for j in KEYS_EACH
            let key$j = staged[(lane + 16u * $j) * PITCH + $quad];
            #for e in 4
            scores$j = fma(four[$e], vec4(key$j[$e]), scores$j);
            #end
            #end
        #end
        var raised = highest;
        #for j in KEYS_EACH
        scores$j = vec4(
            #for r in 4
            score(origin, query + $r, first_key + lane + 16u * $j, scores$j[$r]),
            #end
        );
        raised = max(raised, scores$j);
        #end
        exchange[thread] = raised;
        workgroupBarrier();

        #if AHEAD
        #for f in FETCHES
        stage(at$f, next$f);
        next$f = key_quad(origin, first_key + KEYS + at$f / QUADS, at$f % QUADS);
        #end
        #else
        stage_values(origin, first_key, thread);
        #end
        #for l in 16
        raised = max(raised, exchange[16u * band + $l]);
        #end
        let fade = exp(highest - raised);
        highest = raised;
        total *= fade;
        #for j in KEYS_EACH
        let weight$j = exp(scores$j - highest);
        total += weight$j;
        weights[band * (KEYS + 1u) + lane + 16u * $j] = weight$j;
        #end
        #for c in QUADS_EACH
        #for r in 4
        mixed_${c}_$r *= fade[$r];
        #end
        #end
        workgroupBarrier();

        for (var key = 0u; key < KEYS; key += 8u) {
            #loop u in 8
                let weight = weights[band * (KEYS + 1u) + key + $u];
                #for c in QUADS_EACH
                let value$c = staged[(key + $u) * PITCH + quad$c];
                #for r in 4
                mixed_${c}_$r = fma(vec4(weight[$r]), value$c, mixed_${c}_$r);
                #end
                #end
            #end
        }
        workgroupBarrier();
    }

    exchange[thread] = total;
    workgroupBarrier();
    total = vec4f();
    #for l in 16
    total += exchange[16u * band + $l];
    #end
    #for c in QUADS_EACH
    #for r in 4
    if query + $r < args.queries && lane + 16u * $c < QUADS {
        put(head, query + $r, quad$c, mixed_${c}_$r, total[$r]);
    }
    #end
    #end
}
