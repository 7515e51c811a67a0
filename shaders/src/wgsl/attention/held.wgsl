// Attention for many queries, each of which stays in registers with its result. SHARERS neighbouring threads share
// EACH queries, and have every SHARERS-th quad of them. Only keys and values are staged, and a band of 32 threads reads
// the same ones, so this takes little workgroup memory. Each band has SLICES such sets of threads, which share out the
// keys and join their results at the end.

// Weights are relative to an earlier highest score until a new one is this far above it.
const HEADROOM = 8.0;
const BAND_QUERIES = 32u / $SHARERS * $EACH;
const SLICE_THREADS = ${THREADS}u / $SLICES;
// The keys of a round, of which a slice has KEY_QUADS quads.
const KEYS = 4u * $KEY_QUADS * $SLICES;

var<workgroup> keys: array<vec4f, KEYS * QUADS>;
var<workgroup> values: array<vec4f, KEYS * QUADS>;
var<workgroup> exchange: array<vec4f, $THREADS * $EACH * $KEY_QUADS>;

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let block = own_block(workgroup_index(id, groups) / part_count(), BAND_QUERIES * $BANDS);
    let head = block.x;
    if block.y >= args.queries { return; }
    let origin = origins(head);
    let slice = thread / SLICE_THREADS;
    let side = thread % $SHARERS;
    let query = block.y + thread % SLICE_THREADS / $SHARERS * $EACH;
    let own_key = 4u * $KEY_QUADS * slice;
    let start = own_key * QUADS + side;

    let part = workgroup_index(id, groups) % part_count();
    #if WINDOWED
    let own_keys = window_of_part(part, block.y, BAND_QUERIES * $BANDS, KEYS);
    #else
    let own_keys = keys_of_part(part, horizon(block.y + BAND_QUERIES * $BANDS - 1u), KEYS);
    #end
    var first_key = own_keys.x;
    #for f in FETCHES
    let at$f = (thread + $f * $THREADS) % (KEYS * QUADS);
    keys[at$f] = key_quad(origin, first_key + at$f / QUADS, at$f % QUADS);
    #end
    #for r in EACH
    var highest$r = LOWEST;
    var total$r = 0.0;
    #for q in SHARE_QUADS
    let query_${r}_$q = query_quad(origin, query + $r, side + $q * $SHARERS);
    var mix_${SHARE_QUADS*r+q} = vec4f();
    #end
    #end

    loop {
        #for f in FETCHES
        let value$f = fetch_value(origin, first_key + at$f / QUADS, at$f % QUADS);
        let key$f = fetch_key(origin, first_key + KEYS + at$f / QUADS, at$f % QUADS);
        #end
        workgroupBarrier();

        #for j in KEY_QUADS
        {
            #for r in EACH
            var products$r = vec4f();
            #end
            #for q in SHARE_QUADS
            {
                let four = transpose(mat4x4(
                    #for k in 4
                    keys[start + (4u * $j + $k) * QUADS + $q * $SHARERS],
                    #end
                ));
                #for e in 4
                #for r in EACH
                products$r = fma(vec4(query_${r}_$q[$e]), four[$e], products$r);
                #end
                #end
            }
            #end
            #for r in EACH
            exchange[($j * $EACH + $r) * $THREADS + thread] = products$r;
            #end
        }
        #end
        #for f in FETCHES
        values[at$f] = widen_$VALUE(value$f);
        #end
        workgroupBarrier();

        #for f in FETCHES
        keys[at$f] = widen_$KEY(key$f);
        #end
        #for r in EACH
        var raised$r = LOWEST;
        #for j in KEY_QUADS
        var scores_${r}_$j = vec4f();
        #for s in SHARERS
        scores_${r}_$j += exchange[($j * $EACH + $r) * $THREADS + thread - side + $s];
        #end
        #end
        #end
        #if WINDOWED
        if $MASKED || first_key + KEYS > horizon(block.y) || first_key < window_start(block.y + BAND_QUERIES * $BANDS - 1u) {
        #else
        if $MASKED || first_key + KEYS > horizon(block.y) {
        #end
            #for r in EACH
            #for j in KEY_QUADS
            scores_${r}_$j = vec4(
                #for e in 4
                score(origin, query + $r, first_key + own_key + 4u * $j + $e, scores_${r}_$j[$e]),
                #end
            );
            #end
            #end
        }
        var rises = false;
        #for r in EACH
        #for j in KEY_QUADS
        raised$r = max(max(raised$r, max(scores_${r}_$j.x, scores_${r}_$j.y)), max(scores_${r}_$j.z, scores_${r}_$j.w));
        #end
        rises |= raised$r > highest$r + HEADROOM;
        #end
        if rises {
            #for r in EACH
            let fade$r = exp(min(highest$r - raised$r, 0.0));
            highest$r = max(highest$r, raised$r);
            total$r *= fade$r;
            #for q in SHARE_QUADS
            mix_${SHARE_QUADS*r+q} *= fade$r;
            #end
            #end
        }
        #for j in KEY_QUADS
        {
            #for r in EACH
            let weights$r = exp(scores_${r}_$j - highest$r);
            total$r += dot(weights$r, vec4(1.0));
            #end
            #for k in 4
            #for q in SHARE_QUADS
            let value_${k}_$q = values[start + (4u * $j + $k) * QUADS + $q * $SHARERS];
            #for r in EACH
            mix_${SHARE_QUADS*r+q} = fma(vec4(weights$r[$k]), value_${k}_$q, mix_${SHARE_QUADS*r+q});
            #end
            #end
            #end
        }
        #end
        first_key += KEYS;
        if first_key >= own_keys.y { break; }
    }

    // Each slice learns what the others' sums are relative to, and brings its own to the highest.
    workgroupBarrier();
    #for r in EACH
    exchange[$r * $THREADS + thread] = vec4(highest$r, total$r, 0.0, 0.0);
    #end
    workgroupBarrier();
    #for r in EACH
    var top$r = LOWEST;
    #for s in SLICES
    let softmax_${r}_$s = exchange[$r * $THREADS + $s * SLICE_THREADS + thread % SLICE_THREADS].xy;
    top$r = max(top$r, softmax_${r}_$s.x);
    #end
    total$r = 0.0;
    #for s in SLICES
    total$r += exp(softmax_${r}_$s.x - top$r) * softmax_${r}_$s.y;
    #end
    let share$r = exp(highest$r - top$r);
    if query + $r < args.queries && slice + side == 0u { put_softmax(head, query + $r, part, top$r, total$r); }
    #end
    // The slices take turns to collect a quad of each query.
    var mixed: array<vec4f, $EACH>;
    var round = 0u;
    loop {
        #for s in SLICES
        workgroupBarrier();
        #for q in SHARE_QUADS
        if $q % $SLICES == $s && round == $q / $SLICES {
            #for r in EACH
            exchange[$r * $THREADS + thread] = share$r * mix_${SHARE_QUADS*r+q};
            #end
        }
        #end
        workgroupBarrier();
        if slice == $s {
            #for r in EACH
            mixed[$r] = vec4f();
            #for o in SLICES
            mixed[$r] += exchange[$r * $THREADS + $o * SLICE_THREADS + thread % SLICE_THREADS];
            #end
            #end
        }
        #end
        let quad = round * $SLICES + slice;
        #for r in EACH
        if query + $r < args.queries && quad < $SHARE_QUADS { put_part(head, query + $r, part, side + quad * $SHARERS, mixed[$r], total$r); }
        #end
        round++;
        if round * $SLICES >= $SHARE_QUADS + args.zero { break; }
    }
}
