// What all forms of attention share: their operands, and the score of one query and key.

#import infinity

// The quads in a head.
const QUADS = ${QUADS}u;
// A running maximum starts here, not at minus infinity, so that a hidden key's weight is always 0.
const LOWEST = -0x1.fffffep127f;

// Where one head's queries, keys, values and mask start.
fn origins(head: u32) -> vec4u {
    return vec4u($QUERY_ORIGIN, $KEY_ORIGIN, $VALUE_ORIGIN, $MASK_ORIGIN);
}

// The head and the first query of a workgroup that takes `rows` queries. Under a causal mask the
// last queries take longest, so they start first.
fn own_block(workgroup: u32, rows: u32) -> vec2u {
    let blocks = (args.queries + rows - 1u) / rows;
    let turn = workgroup / args.batch;
    return vec2(workgroup % args.batch, select(blocks, blocks - 1u - turn, turn < blocks) * rows);
}

fn scale() -> f32 {
    return bitcast<f32>(args.a$SCALE);
}

// Past an edge, these loads repeat the last row.
fn unscaled_query_quad(origin: vec4u, query: u32, quad: u32) -> vec4f {
    return load4_$QUERY(origin.x + min(query, args.queries - 1u) * args.query_stride + 4u * quad);
}

fn query_quad(origin: vec4u, query: u32, quad: u32) -> vec4f {
    return unscaled_query_quad(origin, query, quad) * scale();
}

fn fetch_key(origin: vec4u, key: u32, quad: u32) -> $FETCHED_KEY {
    return fetch4_$KEY((origin.y + min(key, args.a$KEY_COUNT - 1u) * args.key_stride) / 4u + quad);
}

fn fetch_value(origin: vec4u, key: u32, quad: u32) -> $FETCHED_VALUE {
    return fetch4_$VALUE((origin.z + min(key, args.a$KEY_COUNT - 1u) * args.value_stride) / 4u + quad);
}

fn key_quad(origin: vec4u, key: u32, quad: u32) -> vec4f {
    return widen_$KEY(fetch_key(origin, key, quad));
}

fn value_quad(origin: vec4u, key: u32, quad: u32) -> vec4f {
    return widen_$VALUE(fetch_value(origin, key, quad));
}

// How many keys a query may see, before the mask.
fn horizon(query: u32) -> u32 {
    return min(args.a$KEY_COUNT, query + args.a$POSITION + 1u);
}

#if WINDOWED
// The first key in a query's sliding window.
fn window_start(query: u32) -> u32 {
    return max(query + args.a$POSITION + 1u, args.a$WINDOW) - args.a$WINDOW;
}

// The first query whose window has slid past a key.
fn window_passes(key: u32) -> u32 {
    return min(args.queries, max(key + args.a$WINDOW, args.a$POSITION) - args.a$POSITION);
}

#end
fn score(origin: vec4u, query: u32, key: u32, product: f32) -> f32 {
    var seen = key < horizon(query);
#if TESTS_WINDOW
    seen &= key >= window_start(query);
#end
    var masked = product;
#if MASKED
    let at = min(vec2(query, key), vec2(args.queries, args.a$KEY_COUNT) - 1u);
    let mask = load_$MASK(origin.w + at.x * args.mask_query_stride + at.y * args.mask_key_stride);
    #if BOOLEAN
    seen &= mask != 0u;
    #else
    masked += mask;
    #end
#end
    return select(-infinity(), masked, seen);
}

// The result is `[…, queries, heads, size]`. A sum of weights is at least 1, unless all are hidden.
fn put(head: u32, query: u32, quad: u32, mixed: vec4f, weight: f32) {
    let row = (head / args.heads * args.queries + query) * args.heads + head % args.heads;
    finish(4u * (row * QUADS + quad), mixed / select(weight, 1.0, weight < 0.5));
}
#if IN_PARTS

// Each part of a query's keys gives the quads of its result, and then one with its highest score and its
// sum of weights.
fn part_quad(row: u32, part: u32, quad: u32) -> u32 {
    return 4u * ((row * args.a$PARTS + part) * (QUADS + 1u) + quad);
}

fn part_count() -> u32 {
    return args.a$PARTS;
}

fn put_part(head: u32, query: u32, part: u32, quad: u32, mixed: vec4f, weight: f32) {
    store4_$SCRATCH(part_quad(head * args.queries + query, part, quad), mixed);
}

fn put_softmax(head: u32, query: u32, part: u32, highest: f32, weight: f32) {
    put_part(head, query, part, QUADS, vec4(highest, weight, 0.0, 0.0), weight);
}
#else

// The keys are one part, whose result is final.
fn part_count() -> u32 {
    return 1u;
}

fn put_part(head: u32, query: u32, part: u32, quad: u32, mixed: vec4f, weight: f32) {
    put(head, query, quad, mixed, weight);
}

fn put_softmax(head: u32, query: u32, part: u32, highest: f32, weight: f32) {}
#end

// The start and the end of a part of the first `count` keys. Parts are made of whole stages, and the last may be empty.
fn keys_of_part(part: u32, count: u32, stage: u32) -> vec2u {
    let share = ((count - 1u) / stage / part_count() + 1u) * stage;
    return vec2(part * share, select(count, min(count, (part + 1u) * share), $IN_PARTS));
}
#if WINDOWED

// The same for the keys in the windows of `rows` queries.
fn window_of_part(part: u32, first_query: u32, rows: u32, stage: u32) -> vec2u {
    let start = window_start(first_query);
    return start + keys_of_part(part, max(horizon(first_query + rows - 1u), start + 1u) - start, stage);
}
#end
