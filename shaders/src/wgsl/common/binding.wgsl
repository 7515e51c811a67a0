// The accessors of a bound tensor: `load`, `load4`, `store`, `store4`, `gather` and `scatter`, all addressed in
// elements. `load` is `fetch`, which waits for nothing, and then `pick`. Likewise `load4` is `fetch4`, which takes a quad's
// number, and then `widen`. `raw` and `set_raw` move one item of the array as it is declared. Only they know that a tensor
// past the binding limit is bound as several pages.

#import pack_halves pack_quad

#if TEXTURE
#include texture/load
#else
#for p in PAGES
@group(0) @binding($FIRST_PAGE + $p) var<storage, read_write> page${B}_$p: array<$STORED>;
#end
#if SHARED
// The array holds words, since int8 dot products replace these floats with integers.
var<workgroup> page${B}_0: array<vec4u, $SHARED_QUADS>;
#end

// Swizzles each eight quads of workgroup memory, so that threads which read eight apart meet different banks.
fn place_$B(index: u32) -> u32 {
#if SHARED
    return index ^ ((index >> 3u) & 7u);
#else
    return index;
#end
}

#if CHECKED
fn length_$B() -> u32 {
    #if SHARED
    return $SHARED_QUADS;
    #else
    return $LAST * $PAGE_LENGTH + arrayLength(&page${B}_$LAST);
    #end
}
#end

#if ATOMIC
fn raw_$B(at: u32) -> $WORD {
    #if CHECKED
    check_bounds(at, length_$B());
    #end
    #for p in LAST
    if at < ($p + 1u) * $PAGE_LENGTH { return atomicLoad(&page${B}_$p[at - $p * $PAGE_LENGTH]); }
    #end
    return atomicLoad(&page${B}_$LAST[at - $LAST * $PAGE_LENGTH]);
}

#if ADDS_AT_ONCE
fn scatter_add_$B(base: u32, index: u32, size: u32, stride: u32, value: $T) {
    if index >= size || bitcast<u32>(value) == 0u { return; }
    let at = base + index * stride;
    #if CHECKED
    check_bounds(at, length_$B());
    #end
    #for p in PAGES
    if at / $PAGE_LENGTH == $p { atomicAdd(&page${B}_$p[at % $PAGE_LENGTH], value); }
    #end
}
#else
// Changes only the bits in `mask`: the other half of the word is another thread's.
fn set_bits_$B(at: u32, mask: u32, bits: u32) {
    #if CHECKED
    check_bounds(at, length_$B());
    #end
    #for p in PAGES
    if at / $PAGE_LENGTH == $p {
        atomicAnd(&page${B}_$p[at % $PAGE_LENGTH], ~mask);
        atomicOr(&page${B}_$p[at % $PAGE_LENGTH], bits & mask);
    }
    #end
}

// Without float atomics, this retries until no other thread has written the word meanwhile.
fn scatter_add_$B(base: u32, index: u32, size: u32, stride: u32, value: $T) {
    if index >= size || bitcast<u32>(value) == 0u { return; }
    let at = base + index * stride;
    var old = raw_$B(at);
    #for p in PAGES
    while at / $PAGE_LENGTH == $p {
        let sum = bitcast<u32>(bitcast<$T>(old) + value);
        let outcome = atomicCompareExchangeWeak(&page${B}_$p[at % $PAGE_LENGTH], old, sum);
        if outcome.exchanged { return; }
        old = outcome.old_value;
    }
    #end
}
#end
#else
fn raw_$B(index: u32) -> $RAW {
    let at = place_$B(index);
    #if CHECKED
    check_bounds(at, length_$B());
    #end
    #for p in LAST
    if at < ($p + 1u) * $PAGE_LENGTH { return page${B}_$p[at - $p * $PAGE_LENGTH]; }
    #end
    #if SHARED
    return bitcast<$RAW>(page${B}_0[at]);
    #else
    return page${B}_$LAST[at - $LAST * $PAGE_LENGTH];
    #end
}

fn set_raw_$B(index: u32, value: $RAW) {
    let at = place_$B(index);
    #if CHECKED
    check_bounds(at, length_$B());
    #end
    #for p in LAST
    if at < ($p + 1u) * $PAGE_LENGTH { page${B}_$p[at - $p * $PAGE_LENGTH] = value; return; }
    #end
    #if SHARED
    page${B}_0[at] = bitcast<vec4u>(value);
    #else
    page${B}_$LAST[at - $LAST * $PAGE_LENGTH] = value;
    #end
}
#end
#end

fn widen_$B(quad: $QUAD) -> vec4<$T> {
    #if IN_WORDS
    return vec4(unpack2x16float(quad.x), unpack2x16float(quad.y));
    #else
    return vec4<$T>(quad);
    #end
}

#if QUADS
fn fetch4_$B(quad: u32) -> $QUAD {
    #if OCTETS
    let raw = raw_$B(quad / 2u);
    return select(raw.xy, raw.zw, (quad & 1u) != 0u);
    #else
    return raw_$B(quad);
    #end
}

fn load4_$B(at: u32) -> vec4<$T> {
    return widen_$B(fetch4_$B(at / 4u));
}

fn fetch_$B(at: u32) -> $FETCHED {
    return fetch4_$B(at / 4u);
}

fn pick_$B(fetched: $FETCHED, at: u32) -> $T {
    let quad = widen_$B(fetched);
    let pair = select(quad.xy, quad.zw, (at & 2u) != 0u);
    return select(pair.x, pair.y, (at & 1u) != 0u);
}

#if WRITABLE
fn store4_$B(at: u32, value: vec4<$T>) {
    #if HALF
    set_raw_$B(at / 4u, pack_quad(value));
    #else
    set_raw_$B(at / 4u, $RAW(value));
    #end
}
#end
#else
fn fetch_$B(at: u32) -> $FETCHED {
    return raw_$B(select(at, at / 2u, $HALF));
}

fn pick_$B(fetched: $FETCHED, at: u32) -> $T {
    #if HALF
    return unpack2x16float(fetched >> (16u * (at & 1u))).x;
    #else
    #if ATOMIC
    return bitcast<$T>(fetched);
    #else
    return $T(fetched);
    #end
    #end
}

fn load4_$B(at: u32) -> vec4<$T> {
    return vec4(load_$B(at), load_$B(at + 1u), load_$B(at + 2u), load_$B(at + 3u));
}

fn fetch4_$B(quad: u32) -> $QUAD {
    return load4_$B(4u * quad);
}

#if WRITABLE
fn store_$B(at: u32, value: $T) {
    // Wherever this is called, a tensor is atomic exactly when it holds halves in pairs.
    #if ATOMIC
    #if HALF
    set_bits_$B(at / 2u, 0xffffu << (16u * (at & 1u)), pack_halves(vec2(value)));
    #end
    #else
    set_raw_$B(at, $RAW(value));
    #end
}

fn scatter_$B(base: u32, index: u32, size: u32, stride: u32, value: $T) {
    #if ATOMIC_HALVES
    // Threads may write the same half, and two that changed its bits in two steps would mix them.
    if index >= size { return; }
    let at = base + index * stride;
    let mask = 0xffffu << (16u * (at & 1u));
    var old = raw_$B(at / 2u);
    #for p in PAGES
    while at / 2u / $PAGE_LENGTH == $p {
        let word = (old & ~mask) | (pack_halves(vec2(f32(value))) & mask);
        let outcome = atomicCompareExchangeWeak(&page${B}_$p[at / 2u % $PAGE_LENGTH], old, word);
        if outcome.exchanged { return; }
        old = outcome.old_value;
    }
    #end
    #else
    if index < size { store_$B(base + index * stride, value); }
    #end
}

fn store4_$B(at: u32, value: vec4<$T>) {
    #for e in 4
    store_$B(at + $e, value[$e]);
    #end
}
#end
#end

fn load_$B(at: u32) -> $T {
    return pick_$B(fetch_$B(at), at);
}

// What a variable for the result of `fetch` starts as.
fn unfetched_$B() -> $FETCHED {
    return $FETCHED();
}

// With no branch, a thread's gathers are all in flight at once.
fn gather_$B(base: u32, index: u32, size: u32, stride: u32) -> $T {
    return select($T(), load_$B(select(0u, base + index * stride, index < size)), index < size);
}
