// A 3×3 convolution by Winograd's F(2×2, 3×3). Each 4×4 pixels are transformed into 16 terms. A term is multiplied by its own
// transformed weight and summed over the inputs, and the 16 sums are transformed into 2×2 results.
//
// A *spot* is four such tiles side by side, so a quad holds one term of a spot. A workgroup takes eight spots and a block of
// outputs, and stages four inputs at a time. Each term has 4 × LANES threads, and each of those sums two spots for QUADS quads
// of outputs.

$BOUNDS
$IMAGES
const BLOCK_QUADS = ${LANES}u * $QUADS;
// Neighbouring terms keep their weights in different banks.
const SWIZZLE = select(0u, 4u, BLOCK_QUADS % 8u == 0u);

// For each input and term, the spots, and from 512 on the weights. At the end, the sums of some outputs take their place.
var<workgroup> staged: array<vec4f, 512u + 64u * BLOCK_QUADS>;

// Each gives the quotient and the remainder.
fn by_blocks(x: u32) -> vec2u { return $BY_BLOCKS; }
fn by_columns(x: u32) -> vec2u { return $BY_COLUMNS; }
fn by_rows(x: u32) -> vec2u { return $BY_ROWS; }

// Two rows of ten pixels, as they are loaded. Each has four quads, and runs from the first quad's last pixel to the last
// quad's first.
#if IN_QUADS
alias Fetched = array<$FETCHED, 8>;
#else
alias Fetched = array<vec4f, 8>;
#end

// A position in the padding has wrapped around to a large number, and loads a real pixel.
#each IMAGE in BINDINGS
fn fetch_pixels_$INDEX(image: u32, input: u32, rows: vec2u, left: u32) -> Fetched {
    let strides = strides_$INDEX();
    let growth = growth_$INDEX();
    let origin = origin_$INDEX() + image * strides.x + (input - start_$INDEX().x) * strides.y;
    let starts = (vec2(within(rows.x, args.height), within(rows.y, args.height)) >> growth.xx) * strides.z;
    #for x in 10
    let col$x = within(left + $x, args.width) >> growth.y;
    #end
    #for y in 2
    #if IN_QUADS
    let start$y = origin / 4u + starts[$y] / 4u;
    #else
    #for x in 10
    let pixel${y}_$x = load_$IMAGE(origin + starts[$y] + col$x * strides.w);
    #end
    #end
    #end
    return Fetched(
        #for y in 2
        #if IN_QUADS
        fetch4_$IMAGE(start$y + col0 / 4u),
        fetch4_$IMAGE(start$y + col1 / 4u),
        fetch4_$IMAGE(start$y + col5 / 4u),
        fetch4_$IMAGE(start$y + col9 / 4u),
        #else
        vec4(pixel${y}_0),
        vec4(pixel${y}_1, pixel${y}_2, pixel${y}_3, pixel${y}_4),
        vec4(pixel${y}_5, pixel${y}_6, pixel${y}_7, pixel${y}_8),
        vec4(pixel${y}_9),
        #end
        #end
    );
}
#end

fn fetch(image: u32, wanted: u32, rows: vec2u, left: u32) -> Fetched {
    let input = min(wanted, args.inputs - 1u);
    #for p in LAST_PART
    if input < end_$p().x { return fetch_pixels_$p(image, input, rows, left); }
    #end
    return fetch_pixels_$LAST_PART(image, input, rows, left);
}

struct Line { first: f32, low: vec4f, high: vec4f, last: f32 }

// One of the two rows, with its padding.
#for y in 2
fn line_$y(fetched: Fetched, input: u32, row: u32, left: u32) -> Line {
    #if IN_QUADS
    var line = Line(
        widen_$FIRST_IMAGE(fetched[4 * $y]).w,
        widen_$FIRST_IMAGE(fetched[4 * $y + 1]),
        widen_$FIRST_IMAGE(fetched[4 * $y + 2]),
        widen_$FIRST_IMAGE(fetched[4 * $y + 3]).x,
    );
    var is_doubled = false;
    #for p in PARTS
    is_doubled = select(is_doubled, growth_$p().y == 1u, input >= start_$p().x);
    #end
    line.low = select(line.low, line.low.xxyy, is_doubled);
    line.high = select(line.high, line.high.zzww, is_doubled);
    // These borders show a pixel that lies elsewhere in its quad.
    line.first = select(line.first, line.low[u32($REFLECTS)], ($REFLECTS || $REPLICATES) && left >= args.width);
    line.last = select(line.last, line.high[3u - u32($REFLECTS)], ($REFLECTS || $REPLICATES) && left + 9u >= args.width);
    let cols = array(vec4(left + 1u), vec4(left + 5u));
    #else
    let line = Line(fetched[4 * $y].w, fetched[4 * $y + 1], fetched[4 * $y + 2], fetched[4 * $y + 3].x);
    let cols = array(left + vec4u(1, 2, 3, 4), left + vec4u(5, 6, 7, 8));
    #end
    #if HAS_ZEROS
    let width = select(0u, args.width, row < args.height);
    return Line(
        select(0.0, line.first, left < width),
        select(vec4f(), line.low, cols[0] < vec4(width)),
        select(vec4f(), line.high, cols[1] < vec4(width)),
        select(0.0, line.last, left + 9u < width),
    );
    #else
    return line;
    #end
}
#end

// Four neighbouring results by the definition. The transforms subtract pixels, and so can turn an infinity into NaN.
#import is_finite
fn by_definition(place: vec3u, output: u32) -> vec4f {
    var sums = vec4f();
    #for p in PARTS
    for (var at = 9u * start_$p().x; at < 9u * end_$p().x; at++) {
        let tap = vec3(at / 9u, at / 3u % 3u, at % 3u);
        let row = place.y + tap.y - args.padding_y;
        let cols = place.z + tap.z - args.padding_x + vec4u(0, 1, 2, 3);
        let strides = strides_$p();
        let start = origin_$p() + dot(vec3(place.x, tap.x - start_$p().x, within(row, args.height) >> growth_$p().x), strides.xyz);
        let pixels = vec4(
            #for e in 4
            pixel_of_$p(start + (within(cols[$e], args.width) >> growth_$p().y) * strides.w),
            #end
        );
        let is_inside = vec4(!$HAS_ZEROS) | (vec4(row < args.height) & (cols < vec4(args.width)));
        let weight = args.a$WEIGHT_OFFSET + output * args.weight_n + dot(tap, vec3(args.weight_c, args.weight_y, args.weight_x));
        sums += load_$WEIGHT(weight) * select(vec4f(), pixels, is_inside);
    }
    #end
    return sums;
}

@compute @workgroup_size(64 * $LANES)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    // Workgroups that read the same pixels are neighbours.
    let block = by_blocks(workgroup_index(id, groups));
    if 8u * block.x >= args.spots { return; }

    // Each of the first 128 threads stages one row of the terms of one spot and one input. That row mixes two rows of pixels.
    let is_staging = $LANES == 2 || thread < 128u;
    let spot = thread % 8u;
    let term_row = thread / 8u % 4u;
    let layer = thread / 32u;
    let column = by_columns(8u * block.x + spot);
    let plane = by_rows(column.x);
    let image = min(plane.x, args.images - 1u);
    let rows = 2u * plane.y - args.padding_y + vec2(vec4u(0, 1, 2, 1)[term_row], vec4u(2, 2, 1, 3)[term_row]);
    let left = 8u * column.y - args.padding_x;
    let sign = select(-1.0, 1.0, term_row == 1u);

    // Neighbouring terms start at different spots, which are in different banks.
    let term = thread / (4u * $LANES);
    let own_spot = thread / 2u % 4u + term % 2u * 4u;
    let lane = (thread % 2u + thread / 8u * 2u) % $LANES;
    #for n in OUTPUTS_EACH
    var sum_${n}_0 = vec4f();
    var sum_${n}_1 = vec4f();
    #end

    var weights = 16u * BLOCK_QUADS * block.y * args.weight_rows + thread;
    var fetched: Fetched;
    #if AHEAD
    if is_staging { fetched = fetch(image, layer, rows, left); }
    #for q in QUADS
    var next$q = fetch4_$WEIGHTS(weights + 64u * $LANES * $q);
    #end
    #end
    var first_input = 0u;
    loop {
        let input = first_input + layer;
        #if AHEAD
        #else
        #for q in QUADS
        let next$q = fetch4_$WEIGHTS(weights + 64u * $LANES * $q);
        #end
        if is_staging { fetched = fetch(image, input, rows, left); }
        #end
        if is_staging {
            let a = line_0(fetched, input, rows.x, left);
            let b = line_1(fetched, input, rows.y, left);
            let low = fma(vec4(sign), b.low, a.low);
            let high = fma(vec4(sign), b.high, a.high);
            // The four columns of each tile.
            let col0 = vec4(fma(sign, b.first, a.first), low.yw, high.y);
            let col1 = vec4(low.xz, high.xz);
            let col2 = vec4(low.yw, high.yw);
            let col3 = vec4(low.z, high.xz, fma(sign, b.last, a.last));
            let terms = array(col0 - col2, col1 + col2, col2 - col1, col1 - col3);
            #for x in 4
            staged[128u * layer + 32u * term_row + 8u * $x + spot] = select(terms[$x], vec4f(), $HAS_SPARE_INPUTS && input >= args.inputs);
            #end
            #if AHEAD
            fetched = fetch(image, input + 4u, rows, left);
            #end
        }
        first_input += 4u;
        weights += select(0u, 64u * BLOCK_QUADS, first_input < args.inputs);
        #for q in QUADS
        staged[512u + 64u * $LANES * $q + (thread ^ (thread / BLOCK_QUADS % 2u * SWIZZLE))] = next$q;
        #if AHEAD
        next$q = fetch4_$WEIGHTS(weights + 64u * $LANES * $q);
        #end
        #end
        // This barrier keeps the loads above it.
        workgroupBarrier();

        #loop d in 4
            let pixels0 = staged[128u * $d + 8u * term + own_spot];
            let pixels1 = staged[128u * $d + 8u * term + (own_spot ^ 4u)];
            #for q in QUADS
            let weight$q = staged[512u + (16u * $d + term) * BLOCK_QUADS + lane + ((${LANES}u * $q) ^ (term % 2u * SWIZZLE))];
            #for e in 4
            #for s in 2 turning e
            sum_${4*q+e}_$s = fma(vec4(weight$q[$e]), pixels$s, sum_${4*q+e}_$s);
            #end
            #end
            #end
        #end
        workgroupBarrier();
        if first_input >= args.inputs { break; }
    }

    // In each round, a thread passes on the sums of two outputs, and finishes four pixels of one.
    let down = term_row % 2u;
    let place = vec3(plane.x, 2u * plane.y + down, 8u * column.y + term_row / 2u * 4u);
    let turn = 1.0 - 2.0 * f32(down);
    var round = 0u;
    loop {
        #for r in ROUNDS
        if round == $r {
            #for e in 2
            #for s in 2
            staged[128u * (2u * lane + $e) + 8u * term + (own_spot ^ (4u * $s))] = sum_${2*r+e}_$s;
            #end
            #end
        }
        #end
        workgroupBarrier();
        let start = 128u * layer + 32u * down + spot;
        #for x in 4
        let mixed$x = fma(vec4(turn), staged[start + 32u + 8u * $x] + staged[start + 64u + 8u * $x], staged[start + 8u * $x]);
        #end
        workgroupBarrier();
        let even = mixed0 + mixed1 + mixed2;
        let odd = mixed1 - mixed2 - mixed3;
        var results = select(vec4(even.x, odd.x, even.y, odd.y), vec4(even.z, odd.z, even.w, odd.w), term_row >= 2u);
        let output = 4u * (block.y * BLOCK_QUADS + round / 2u * $LANES + layer / 2u) + round % 2u * 2u + layer % 2u;
        if !is_finite(results.x + results.y + results.z + results.w) {
            results = by_definition(vec3(image, place.yz), min(output, args.outputs - 1u));
        }
        let channel = channel_of(output);
        #if WIDE
        finish_in_channels(array(index_of(place, output)), array(channel), array(results));
        #else
        finish_in_channels(array(
            #for e in 4
            index_of(place + vec3u(0, 0, $e), output),
            #end
        ), array(channel, channel, channel, channel), array(results.x, results.y, results.z, results.w));
        #end
        round++;
        if round >= $ROUNDS + args.zero { break; }
    }
}

#include conv/places
