// Convolution of halves on matrix units. A workgroup stages the pixels under its tile, 16 channels at a
// time and with the channels last. Each tap is then a product of its weights with those same pixels, a few
// sites further on. Where phases are FOLDED, they count as channels.
//
// With several SLICES, as many sets of subgroups each stage and multiply a chunk of their own.

#include fragments/entry
#include fragments/factors page${WEIGHTS}_0 pixels
#include fragments/results
#include conv/sites
#include conv/places
#import is_nan

$BOUNDS
$IMAGES
const PHASES = ${PHASES_Y}u * $PHASES_X;
// A site has four quads, and two more that keep neighbours in different banks.
const SITE = 6u;
const TAPS = ${TAPS_Y}u * $TAPS_X;
// The quads of one chunk's weights for 16 outputs, and for the whole tile.
const BLOCK_WEIGHTS = 64u * TAPS;
const TILE_WEIGHTS = BLOCK_WEIGHTS * $UNITS_M * $BLOCKS_M;
const SLICE_THREADS = 32u * $UNITS;

var<workgroup> pixels: array<$HALVES, $PER_QUAD * $SLICES * SLOTS * SITE>;

fn by_output_tiles(x: u32) -> vec2u { return $BY_OUTPUT_TILES; }

// The distance in quads from a result's own site to the one that a tap reads.
fn distance_of_tap(row: u32, col: u32) -> u32 {
    return (plane_of(row, col) + row / $PLANES_Y * $SPACING_Y * $PITCH + col / $PLANES_X * $SPACING_X) * SITE;
}

#if HAS_GAPS
// The channel `lane` of a chunk at a pixel, as a tap sees it: 0 where the tap has no weight for it.
fn seen_by(tap: vec2u, chunk: u32, lane: u32, first_phase: vec3u) -> f16 {
    let phase = vec2(lane % PHASES / $PHASES_X, lane % $PHASES_X);
    let pixel = first_phase + vec3(0u, phase);
    if !is_inside(pixel) || any(tap * vec2u($PHASES_Y, $PHASES_X) + phase >= vec2u($WINDOW_Y, $WINDOW_X)) { return 0h; }
    #for p in PARTS
    let channel$p = (16u * (chunk - start_$p().y) + lane) / PHASES;
    if chunk >= start_$p().y && channel$p < end_$p().x - start_$p().x {
        return f16(worked(pixel_of_$p(origin_$p() + channel$p * strides_$p().y + distance_in_$p(pixel)), pixel.x, channel$p));
    }
    #end
    return 0h;
}
#end

fn work(subgroup: u32, lane: u32, workgroup: u32) {
    let unit = select(subgroup, subgroup % $UNITS, $SLICED);
    let slice = select(0u, subgroup / $UNITS, $SLICED);
    let own_pixels = slice * (SLOTS * SITE);
    // Workgroups that read the same pixels are neighbours.
    let tile = by_output_tiles(workgroup);
    let block = (tile.y * $UNITS_M + unit / $UNITS_N) * $BLOCKS_M;
    let strip = by_strips(tile.x).y;
    let first = by_strips(tile.x).x * (16u * $UNITS_N * $BLOCKS_N);
    if first >= args.images * args.rows * $LINE { return; }
    let own = first + unit % $UNITS_N * (16u * $BLOCKS_N);
    let first_site = site_of(first);

    // A thread fetches 8 of the 16 channels, for some slots. Neighbouring threads fetch neighbours in memory.
    let octet = select(unit, lane, $IN_OCTETS) % 2u;
    #for f in FETCHES
    let slot$f = select(unit / 2u * 32u + lane, 16u * unit + lane / 2u, $IN_OCTETS) + $f * (16u * $UNITS);
    let in_stage$f = parts_of_slot(slot$f);
    let spot$f = own_pixels + (plane_of(in_stage$f.y, in_stage$f.z) + in_stage$f.x) * SITE + 2u * octet;
    let pixel$f = pixel_in(slot$f, first_site, strip);
    #for p in PHASES
    let pixel_${f}_$p = pixel$f + vec3u(0, $p / $PHASES_X, $p % $PHASES_X);
    var distance_${f}_$p = distance_in_0(pixel_${f}_$p);
    #end
    var fetched$f: array<f16, 8>;
    var packet$f = vec4u();
    #end
    var inside = 0u;
    #for f in FETCHES
    #for p in PHASES
    inside |= u32(is_inside(pixel_${f}_$p) && slot$f < SLOTS) << ($f * PHASES + $p);
    #end
    if slot$f < SLOTS {
        set_pixels(spot$f, vec4h());
        set_pixels(spot$f + 1u, vec4h());
    }
    #end

    #for j in BLOCKS_N
    let start$j = own_pixels + (site_of(own + 16u * $j) - first_site) * SITE;
    #for i in BLOCKS_M
    var sum_${BLOCKS_N*i+j} = no_sums();
    #end
    #end

    // Each round multiplies a chunk of channels, and meanwhile fetches the next. Single pixels take long code to fetch, so
    // their loop is SKEWED: it starts with a round that only fetches, and loads weights a round ahead.
    var done = select(0u, args.zero - $SLICES, $SKEWED);
    let thread = 32u * unit + lane;
    let tile_weights = tile.y * args.chunks * TILE_WEIGHTS;
    let own_weights = tile_weights + unit / $UNITS_N * $BLOCKS_M * BLOCK_WEIGHTS;
    var touched = 0h;
    // How many of the channels that this thread has fetched exist, counted from its first.
    var real = 0u;
    // Zero times each pixel, which is NaN unless all are finite.
    var probe = vec4h();
    #if SKEWED
    let weights = own_weights + slice * TILE_WEIGHTS;
    #include conv/cooperative_weights
    #else
    {
        let wanted = slice;
        #include conv/cooperative_fetch
    }
    #end
    loop {
        let chunk = done + slice;
        let wanted = chunk + $SLICES;
        let has_chunk = !$SKEWED || i32(done) >= 0;
        let is_last = !$MANY_ROUNDS || done + $SLICES >= args.chunks;
        #if SKEWED
        #else
        let weights = own_weights + min(chunk, args.chunks - 1u) * TILE_WEIGHTS;
        #include conv/cooperative_weights
        #end
        if has_chunk {
            #for f in FETCHES
            #if IN_OCTETS
            let low$f = vec4h(widen_$IMAGE(packet$f.xy));
            let high$f = vec4h(widen_$IMAGE(packet$f.zw));
            fetched$f = array(low$f.x, low$f.y, low$f.z, low$f.w, high$f.x, high$f.y, high$f.z, high$f.w);
            #end
            #if HAS_WORK
            #for e in 8
            fetched$f[$e] = f16(worked(f32(fetched$f[$e]), pixel$f.x, ((2u * chunk + octet) * 8u + $e) / PHASES));
            #end
            #end
            #if FOLDED
            if slot$f < SLOTS {
                #for q in 2
                let quad$q = vec4(
                    #for e in 4
                    select(0h, fetched$f[4 * $q + $e], ((inside >> ($f * PHASES + $e % PHASES)) & 1u) != 0u),
                    #end
                );
                set_pixels(spot$f + $q, quad$q);
                #if HAS_GAPS
                probe = fma(quad$q, vec4(f16(args.zero)), probe);
                #end
                #end
            }
            #else
            if ((inside >> $f) & 1u) != 0u {
                #for q in 2
                set_pixels(spot$f + $q, vec4(fetched$f[4 * $q], fetched$f[4 * $q + 1], fetched$f[4 * $q + 2], fetched$f[4 * $q + 3]));
                #end
            }
            #end
            #end
            #if HAS_SPARE_CHANNELS
            // Channels past the last have weights of 0, but may repeat an infinity. Clearing them in registers is slower.
            if real < $CHANNELS {
                #for f in FETCHES
                #for q in 2
                if slot$f < SLOTS {
                    let at = spot$f + $q;
                    set_pixels(at, select(vec4h(), quad_in_pixels(at), vec4(0u, 1u, 2u, 3u) + 4u * $q < vec4(real * PHASES)));
                }
                #end
                #end
            }
            #end
            #if HAS_GAPS
            // Each subgroup tells the others whether it met a pixel that is not finite, through the padding of a site.
            if is_last {
                let is_spoilt = subgroupAny(is_nan(f32((probe.x + probe.y) + (probe.z + probe.w))));
                if lane == 0u { set_pixels(subgroup * SITE + 4u, vec4(f16(is_spoilt))); }
            }
            #end
        }
        #if SKEWED
        if !is_last {
            #include conv/cooperative_fetch
        }
        done += $SLICES;
        if !has_chunk { continue; }
        workgroupBarrier();
        #else
        // The last round fetches in vain, since under a branch a compiler would wait for these few loads at once.
        workgroupBarrier();
        if $MANY_ROUNDS {
            #include conv/cooperative_fetch
        }
        done += $SLICES;
        #end
        let next_weights = min(wanted, args.chunks - 1u) * TILE_WEIGHTS;
        #if MANY_ROUNDS
        #if HOLDS_WEIGHTS
        #else
        // Fragments are loaded straight from storage, so this draws the next chunk's into the cache.
        #for f in WEIGHT_TOUCHES
        let touch$f = quad_in_page${WEIGHTS}_0(tile_weights + next_weights + 4u * min(thread + $f * SLICE_THREADS, TILE_WEIGHTS / 4u - 1u));
        #end
        #end
        #end
        if !$HAS_IDLE_SLICES || chunk < args.chunks {
            #loop y in TAPS_Y
            #for x in TAPS_X
            {
                #for i in BLOCKS_M
                #if HOLDS_WEIGHTS
                let a$i = held_${y}_${x}_$i;
                #else
                let a$i = left_rows_page${WEIGHTS}_0(own_weights + chunk * TILE_WEIGHTS + $i * BLOCK_WEIGHTS + 64u * ($y * $TAPS_X + $x), 4u);
                #end
                #end
                #for j in BLOCKS_N
                let b$j = right_columns_pixels(start$j + distance_of_tap($y, $x), SITE);
                #for i in BLOCKS_M
                sum_${BLOCKS_N*i+j} = multiply_add(a$i, b$j, sum_${BLOCKS_N*i+j});
                #end
                #end
                #if HOLDS_WEIGHTS
                #for i in BLOCKS_M
                if $SKEWED { held_${y}_${x}_$i = left_rows_page${WEIGHTS}_0(own_weights + next_weights + $i * BLOCK_WEIGHTS + 64u * ${TAPS_X*y+x}, 4u); }
                #end
                #end
            }
            #end
            #end
        }
        #if MANY_ROUNDS
        #if HOLDS_WEIGHTS
        #else
        #for f in WEIGHT_TOUCHES
        touched += touch$f.x;
        #end
        #end
        #end
        if is_last { break; }
        workgroupBarrier();
    }

    #if HAS_GAPS
    // The last taps of an odd window have weights of 0 for their second phase. A pixel there that is not finite has
    // then spoilt results whose window it is not in. Such a tile is summed again, with pixels staged for each tap.
    var spoilt = 0h;
    #for s in SUBGROUP_COUNT
    spoilt += quad_in_pixels($s * SITE + 4u).x;
    #end
    if spoilt != 0h {
        #for j in BLOCKS_N
        #for i in BLOCKS_M
        sum_${BLOCKS_N*i+j} = no_sums();
        #end
        #end
        for (var round = 0u; round < (args.chunks + $SLICES - 1u) / $SLICES * TAPS; round++) {
            let chunk = round / TAPS * $SLICES + slice;
            let tap = vec2(round % TAPS / $TAPS_X, round % $TAPS_X);
            workgroupBarrier();
            for (var at = thread; at < 4u * $SITES + args.zero; at += SLICE_THREADS) {
                let pixel = pixel_in(at / 4u, first_site, strip);
                set_pixels(own_pixels + at / 4u * SITE + at % 4u, vec4(
                    #for e in 4
                    seen_by(tap, chunk, at % 4u * 4u + $e, pixel),
                    #end
                ));
            }
            workgroupBarrier();
            if chunk >= args.chunks { continue; }
            let weights = own_weights + chunk * TILE_WEIGHTS + 64u * (round % TAPS);
            #for i in BLOCKS_M
            let a$i = left_rows_page${WEIGHTS}_0(weights + $i * BLOCK_WEIGHTS, 4u);
            #end
            #for j in BLOCKS_N
            let b$j = right_columns_pixels(start$j + distance_of_tap(tap.x, tap.y), SITE);
            #for i in BLOCKS_M
            sum_${BLOCKS_N*i+j} = multiply_add(a$i, b$j, sum_${BLOCKS_N*i+j});
            #end
            #end
        }
    }
    #end

    // This branch is never taken, but keeps a compiler from dropping the loads that warm the cache.
    if args.zero != 0u { set_results(0, vec4(f32(touched))); }

    // This stays a loop, since code that runs once is slow to fetch.
    var round = 0u;
    loop {
        #include fragments/round
        #for t in TOGETHER
        let fragment$t = finished_fragment(round, $t, slice);
        #for e in EACH
        let within_${t}_$e = select(place_in_fragment(lane, $e), place_in_fragment(lane, $e).yx, $CHANNELS_LAST);
        let place_${t}_$e = result_at(own + 16u * (fragment$t % $BLOCKS_N) + select(place_in_fragment(lane, 0u).y, within_${t}_$e.y, $CHANNELS_LAST), strip);
        let output_${t}_$e = 16u * (block + fragment$t / $BLOCKS_N) + within_${t}_$e.x;
        #end
        #end
        finish_in_channels(array(
            #for t in TOGETHER
            #for e in EACH
            index_of(place_${t}_$e, output_${t}_$e),
            #end
            #end
        ), array(
            #for t in TOGETHER
            #for e in EACH
            select(channel_of(output_${t}_$e), min(output_${t}_$e, args.all_outputs - 4u), $CHANNELS_LAST),
            #end
            #end
        ), products);
        round++;
        if $ROUNDS == 1 || round >= $ROUNDS + args.zero { break; }
    }
}
