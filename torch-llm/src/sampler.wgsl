// Draws a token for each seat in two dispatches. `score` applies the mask, the biases and the penalty, and finds the
// peak of each chunk of tokens. `draw` finds the likeliest tokens, reading only the chunks whose peaks are high enough.
// Up to CANDIDATES are sorted. For more, it searches for the lowest key that can be drawn. Each has four bindings.
// A loop that wgpu bounds is never unrolled, so the long ones here take several elements a round.

// One seat's row, as `Step::words` writes it.
struct Step {
    token: i32,
    position: i32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    penalty: f32,
    window: u32,
    chance: f32,
    adapter: i32,
    // What may be drawn where no case fits: ALL, or ONLY with a token, or the slot of a mask.
    allowed: u32,
    case_count: u32,
    bias_count: u32,
    cases: array<Case, CASES>,
    biases: array<Bias, BIASES>,
}

// What may be drawn after a token, and a hash of the two before it. A hash of -1 stands for any.
struct Case {
    before: i32,
    last: i32,
    allowed: u32,
}

struct Bias {
    token: u32,
    amount: f32,
}

struct Sizes {
    vocabulary: u32,
    context: u32,
    // Those of a seat, which fill whole spans.
    chunks: u32,
    first_peak: u32,
    first_mask: u32,
}

const CASES = 64u;
const BIASES = 64u;
const MASKS = 16u;
const ALL = 0xffffffffu;
const ONLY = 0x80000000u;
const CANDIDATES = 64u;
// Those of `draw`, which has room for as many entries. FXC takes seconds to clear workgroup memory for more.
const THREADS = 2u * CANDIDATES;
const CHUNK = 32u;
// The tokens that a workgroup scores, four to a thread.
const SPAN = 1024u;
const FOUR = vec4(0u, 1u, 2u, 3u);

@group(0) @binding(0) var<uniform> sizes: Sizes;
// An input that is declared `read` would be copied first, where it shares a buffer with a result.
@group(0) @binding(1) var<storage, read_write> steps: array<Step>;

// Keys are in the order of their scores. 0 is that of a token which cannot be drawn.
const NOT_FINITE = 0xffffffffu;

fn key_of(score: f32) -> u32 {
    let bits = select(bitcast<u32>(score), 0u, bitcast<u32>(score) == 0x80000000u);
    return max(select(bits | 0x80000000u, ~bits, bits >= 0x80000000u), 1u);
}

fn score_of(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u));
}

@group(0) @binding(2) var<storage, read_write> logits: array<f32>;
// The tokens of every seat, and then from `first_mask` on their masks, which have a word for each chunk.
@group(0) @binding(3) var<storage, read_write> history: array<i32>;
// The keys of every seat, and then from `first_peak` on their peaks.
@group(0) @binding(4) var<storage, read_write> keys: array<vec4u>;

// For each chunk of a span: a bit for each token, and the highest key.
var<workgroup> penalised: array<atomic<u32>, SPAN / CHUNK>;
var<workgroup> highest: array<atomic<u32>, SPAN / CHUNK>;
// The case that fits, plus CASES, or twice that if it has a hash. 0 if none fits.
var<workgroup> fitting: atomic<u32>;

// A bit for each token of a chunk that may be drawn.
fn permitted(seat: u32, chunk: u32) -> u32 {
    let best = atomicLoad(&fitting);
    let allowed = select(steps[seat].cases[best % CASES].allowed, steps[seat].allowed, best == 0u);
    var bits = ALL;
    if allowed < ONLY {
        bits = u32(history[sizes.first_mask + (seat * MASKS + allowed) * sizes.chunks + chunk]);
    } else if allowed != ALL {
        bits = select(0u, 1u << (allowed % CHUNK), (allowed - ONLY) / CHUNK == chunk);
    }
    return bits;
}

@compute @workgroup_size(SPAN / 4u)
fn score(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let seat = group.y;
    let first = group.x * SPAN;
    let tokens = first + 4u * thread + FOUR;
    let at = seat * sizes.vocabulary + min(tokens, vec4(sizes.vocabulary - 1u));
    let scores = vec4(logits[at.x], logits[at.y], logits[at.z], logits[at.w]);
    let penalty = steps[seat].penalty;
    let known = u32(steps[seat].position + 1);
    for (var age = thread; age < min(steps[seat].window, known); age += SPAN / 4u) {
        let own = u32(history[seat * sizes.context + known - 1u - age]) - first;
        if own < SPAN { atomicOr(&penalised[own / CHUNK], 1u << (own % CHUNK)); }
    }
    if thread < steps[seat].case_count {
        let own = steps[seat].cases[thread];
        let last = seat * sizes.context + known - 1u;
        let hash = (u32(history[max(last, 2u) - 2u]) * 0x9e3779b1u + u32(history[max(last, 1u) - 1u])) & 0x7fffffffu;
        let has_both = known > 2u && own.before == i32(hash);
        if own.last == history[last] && (has_both || own.before < 0) {
            atomicMax(&fitting, select(CASES, 2u * CASES, has_both) + thread);
        }
    }
    var biased = scores;
    for (var entry = 0u; entry < steps[seat].bias_count; entry++) {
        let bias = steps[seat].biases[entry];
        biased += select(vec4f(), vec4(bias.amount), tokens == vec4(bias.token));
    }
    workgroupBarrier();

    let chunk = 4u * thread / CHUNK;
    let bits = vec4(1u) << (tokens % CHUNK);
    let is_penalised = (vec4(atomicLoad(&penalised[chunk])) & bits) != vec4u();
    let is_permitted = (vec4(permitted(seat, first / CHUNK + chunk)) & bits) != vec4u();
    let lowered = select(biased, select(biased * penalty, biased / penalty, biased > vec4f()), is_penalised);
    let all_keys = vec4(key_of(lowered.x), key_of(lowered.y), key_of(lowered.z), key_of(lowered.w));
    let usable = select(vec4u(), all_keys, is_permitted & (tokens < vec4(sizes.vocabulary)));
    // Every bit of the exponent is set. Metal's fast maths would delete a test that names an infinity's bits.
    let is_wild = (bitcast<vec4u>(scores) << vec4(1u)) >= vec4(0xff000000u);
    let own = select(usable, vec4(NOT_FINITE), is_wild);
    keys[(seat * sizes.chunks * CHUNK + first) / 4u + thread] = own;
    atomicMax(&highest[chunk], max(max(own.x, own.y), max(own.z, own.w)));
    workgroupBarrier();
    if thread < SPAN / CHUNK / 4u {
        let four = 4u * thread + FOUR;
        let peaks = vec4(atomicLoad(&highest[four.x]), atomicLoad(&highest[four.y]), atomicLoad(&highest[four.z]), atomicLoad(&highest[four.w]));
        keys[(sizes.first_peak + seat * sizes.chunks + first / CHUNK) / 4u + thread] = peaks;
    }
}

// The token that each seat drew last. The host reads a copy, which is followed by the candidates, or -1 for each that is lacking.
@group(0) @binding(5) var<storage, read_write> drawn: array<i32>;
@group(0) @binding(6) var<storage, read_write> copy: array<i32>;

// An entry is a key and a token. In the end the candidates are followed by the running sums of their weights.
var<workgroup> found: array<vec2u, THREADS>;
var<workgroup> finds: atomic<u32>;
var<workgroup> all_finds: u32;
var<workgroup> most_kept: u32;
var<workgroup> cuts_mass: bool;
var<workgroup> top_key: atomic<u32>;
var<workgroup> top_token: atomic<u32>;
var<workgroup> last_kept: atomic<u32>;
var<workgroup> passed: atomic<u32>;

// Relative to the likeliest token's.
fn weight_of(candidate: u32, temperature: f32) -> f32 {
    return exp((score_of(found[candidate].x) - score_of(found[0].x)) / temperature);
}

fn sum_to(candidate: u32) -> f32 {
    return bitcast<f32>(found[CANDIDATES + candidate].x);
}

fn precedes(a: vec2u, b: vec2u) -> bool {
    return (a.x > b.x) | ((a.x == b.x) & (a.y < b.y));
}

fn ahead_of(own: vec2u, first: u32, count: u32) -> vec4u {
    let ahead = vec4(precedes(found[first], own), precedes(found[first + 1u], own), precedes(found[first + 2u], own), precedes(found[first + 3u], own));
    return vec4u(ahead & (first + FOUR < vec4(count)));
}

// Puts `count` entries in order, each by counting those before it.
fn rank(count: u32, thread: u32) {
    let own = found[thread];
    var ahead = vec4u();
    for (var other = 0u; other < count && thread < count; other += 8u) {
        ahead += ahead_of(own, other, count) + ahead_of(own, other + 4u, count);
    }
    workgroupBarrier();
    if thread < count { found[dot(ahead, vec4(1u))] = own; }
    workgroupBarrier();
}

fn peak_at(at: u32) -> u32 {
    return keys[at / 4u][at % 4u];
}

// A thread's chunks are THREADS apart, since likely tokens often have neighbouring numbers. This is four of their peaks.
fn own_peaks(seat: u32, chunk: u32) -> vec4u {
    let chunks = chunk + THREADS * FOUR;
    let at = sizes.first_peak + seat * sizes.chunks + min(chunks, vec4(sizes.chunks - 1u));
    return select(vec4u(), vec4(peak_at(at.x), peak_at(at.y), peak_at(at.z), peak_at(at.w)), chunks < vec4(sizes.chunks));
}

fn sixteen_peaks(seat: u32, chunk: u32) -> array<vec4u, 4> {
    let firsts = chunk + 4u * THREADS * FOUR;
    return array(own_peaks(seat, firsts.x), own_peaks(seat, firsts.y), own_peaks(seat, firsts.z), own_peaks(seat, firsts.w));
}

fn sixteen_keys(quad: u32) -> array<vec4u, 4> {
    return array(keys[quad], keys[quad + 1u], keys[quad + 2u], keys[quad + 3u]);
}

// A bit for each key that is at least `least`.
fn reaching(own: array<vec4u, 4>, least: u32) -> u32 {
    let bar = vec4(max(least, 1u));
    let bits = vec4u(own[0] >= bar) + 16u * vec4u(own[1] >= bar) + 256u * vec4u(own[2] >= bar) + 4096u * vec4u(own[3] >= bar);
    return dot(bits, vec4(1u) << FOUR);
}

fn tokens_reaching(seat: u32, chunk: u32, least: u32) -> u32 {
    let start = (seat * sizes.chunks + chunk) * (CHUNK / 4u);
    return reaching(sixteen_keys(start), least) | (reaching(sixteen_keys(start + 4u), least) << 16u);
}

// Adds the tokens of a chunk that `bar` does not precede to those found. They are counted even when there is no room.
fn search(seat: u32, chunk: u32, bar: vec2u) {
    let start = (seat * sizes.chunks + chunk) * (CHUNK / 4u);
    for (var high = tokens_reaching(seat, chunk, bar.x); high != 0u; high &= high - 1u) {
        let at = firstTrailingBit(high);
        let entry = vec2(keys[start + at / 4u][at % 4u], chunk * CHUNK + at);
        if precedes(bar, entry) { continue; }
        let place = atomicAdd(&finds, 1u);
        if place < THREADS { found[place] = entry; }
    }
}

fn give(seat: u32, is_idle: bool, token: u32) {
    let is_finite = atomicLoad(&top_key) != NOT_FINITE;
    copy[seat * (1u + CANDIDATES)] = select(-1, i32(token), is_finite);
    if !is_idle { drawn[seat] = select(0, i32(token), is_finite); }
}

// What a draw among many tokens knows of its seat.
struct Among {
    seat: u32,
    thread: u32,
    // The highest key of this thread's chunks, and the highest score of all.
    peak: u32,
    top_score: f32,
    temperature: f32,
}

// The weights of four tokens, or with `counts` a 1 for each. A token whose key is under `bar`, or whose weight is under
// `least`, has 0.
fn weights_of(among: Among, own: vec4u, bar: u32, least: f32, counts: bool) -> vec4f {
    let reaches = own >= vec4(bar);
    let scores = select(vec4(among.top_score), vec4(score_of(own.x), score_of(own.y), score_of(own.z), score_of(own.w)), reaches);
    let weights = select(exp((scores - among.top_score) / among.temperature), vec4(1.0), counts);
    return select(vec4f(), weights, reaches & (weights >= vec4(least)));
}

// The sum of those over this thread's chunks. It also gives the token at which the sum passes `goal`, or else the last.
struct Walk {
    sum: f32,
    token: u32,
}

fn walk(among: Among, bar: u32, least: f32, counts: bool, goal: f32) -> Walk {
    var state = Walk(0.0, 0u);
    for (var chunk = among.thread; chunk < sizes.chunks && among.peak >= bar; chunk += THREADS) {
        let own = among.seat * sizes.chunks + chunk;
        if peak_at(sizes.first_peak + own) < bar { continue; }
        for (var quad = 0u; quad < CHUNK / 4u; quad++) {
            let weights = weights_of(among, keys[own * (CHUNK / 4u) + quad], bar, least, counts);
            let before = state.sum + vec4(0.0, weights.x, weights.x + weights.y, weights.x + weights.y + weights.z);
            let places = select(vec4u(), FOUR + 1u, (weights > vec4f()) & (before <= vec4(goal)));
            let last = max(max(places.x, places.y), max(places.z, places.w));
            if last != 0u { state.token = chunk * CHUNK + 4u * quad + last - 1u; }
            state.sum = before.w + weights.w;
        }
    }
    return state;
}

// The sum of every thread's number, and of those before this thread's.
fn sums_of(own: f32, thread: u32) -> vec2f {
    workgroupBarrier();
    found[thread].x = bitcast<u32>(own);
    workgroupBarrier();
    var all = vec4f();
    var before = vec4f();
    for (var other = 0u; other < THREADS; other += 4u) {
        let four = bitcast<vec4f>(vec4(found[other].x, found[other + 1u].x, found[other + 2u].x, found[other + 3u].x));
        all += four;
        before += select(vec4f(), four, (other + FOUR) < vec4(thread));
    }
    return vec2(dot(all, vec4(1.0)), dot(before, vec4(1.0)));
}

// The highest key from `lowest` up that leaves this number of tokens, or this weight, at it and above it.
fn bar_for(among: Among, lowest: u32, counts: bool, goal: f32) -> u32 {
    var bar = 0u;
    for (var bit = 0x80000000u; bit != 0u; bit >>= 1u) {
        let reached = sums_of(walk(among, max(bar | bit, lowest), 0.0, counts, 0.0).sum, among.thread).x;
        if reached >= goal && reached > 0.0 { bar |= bit; }
    }
    return max(bar, lowest);
}

@compute @workgroup_size(THREADS)
fn draw(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let seat = group.x;
    let top_k = steps[seat].top_k;
    let temperature = steps[seat].temperature;
    let top_p = steps[seat].top_p;
    let min_p = steps[seat].min_p;
    let chance = steps[seat].chance;
    let is_idle = steps[seat].position < 0;

    let listed = seat * (1u + CANDIDATES) + 1u + thread;
    if thread < CANDIDATES { copy[listed] = -1; }

    // Each thread's highest peak stands for one token, so at least `top_k` tokens reach the `top_k`th of those.
    var best = vec2(0u, thread);
    for (var chunk = thread; chunk < sizes.chunks; chunk += 16u * THREADS) {
        let own = sixteen_peaks(seat, chunk);
        let quad = max(max(own[0], own[1]), max(own[2], own[3]));
        let peak = max(max(quad.x, quad.y), max(quad.z, quad.w));
        if peak > best.x { best = vec2(peak, chunk + THREADS * firstTrailingBit(reaching(own, peak))); }
    }
    found[thread] = vec2(best.x, best.y * CHUNK + CHUNK - 1u);
    atomicMax(&top_key, best.x);
    if thread == 0u {
        most_kept = top_k;
        cuts_mass = top_p < 1.0;
    }
    let most = workgroupUniformLoad(&most_kept);
    if most == 1u {
        // The highest complement is that of the first token.
        if best.x == atomicLoad(&top_key) {
            atomicMax(&top_token, ~(best.y * CHUNK + firstTrailingBit(tokens_reaching(seat, best.y, best.x))));
        }
        workgroupBarrier();
        if thread == 0u { give(seat, is_idle, ~atomicLoad(&top_token)); }
        return;
    }

    if most > CANDIDATES {
        let among = Among(seat, thread, best.x, score_of(atomicLoad(&top_key)), temperature);
        var bar = 1u;
        if most < sizes.vocabulary { bar = bar_for(among, bar, true, f32(most)); }
        if workgroupUniformLoad(&cuts_mass) {
            let all = sums_of(walk(among, bar, 0.0, false, 0.0).sum, thread).x;
            bar = bar_for(among, bar, false, top_p * all);
        }
        // The tokens that are kept lie end to end, thread by thread. The last thread that starts before the mark has it.
        let own = walk(among, bar, min_p, false, 0.0).sum;
        let sums = sums_of(own, thread);
        let mark = chance * sums.x - sums.y;
        if own > 0.0 && mark >= 0.0 { atomicMax(&last_kept, thread); }
        workgroupBarrier();
        if thread == atomicLoad(&last_kept) { give(seat, is_idle, walk(among, bar, min_p, false, mark).token); }
        return;
    }

    // Where more reach that bar than there is room for, those that were found raise it.
    var count = THREADS + 1u;
    loop {
        rank(min(count, THREADS), thread);
        if count <= THREADS { break; }
        let bar = found[top_k - 1u];
        workgroupBarrier();
        for (var chunk = thread; chunk < sizes.chunks && best.x >= bar.x; chunk += 16u * THREADS) {
            for (var high = reaching(sixteen_peaks(seat, chunk), bar.x); high != 0u; high &= high - 1u) {
                search(seat, chunk + THREADS * firstTrailingBit(high), bar);
            }
        }
        workgroupBarrier();
        if thread == 0u { all_finds = atomicExchange(&finds, 0u); }
        count = workgroupUniformLoad(&all_finds);
    }

    // The steps are in transformers' order.
    let kept = min(top_k, count);
    let is_candidate = thread < kept;
    var before = 0.0;
    var weight = 0.0;
    if is_candidate {
        copy[listed] = i32(found[thread].y);
        for (var other = 0u; other <= thread; other++) {
            before += weight;
            weight = weight_of(other, temperature);
        }
        found[CANDIDATES + thread] = vec2(bitcast<u32>(before + weight));
    }
    workgroupBarrier();
    if is_candidate && before < top_p * sum_to(kept - 1u) && weight >= min_p && weight > 0.0 {
        atomicMax(&last_kept, thread);
    }
    workgroupBarrier();
    let last = atomicLoad(&last_kept);
    if thread < last && sum_to(thread) <= chance * sum_to(last) { atomicAdd(&passed, 1u); }
    workgroupBarrier();
    if thread == 0u { give(seat, is_idle, found[atomicLoad(&passed)].y); }
}
