// Convolution in threads. A workgroup stages CHUNK inputs of the pixels under its tile, with their weights, and meanwhile
// the next chunk is on its way into registers. A thread computes CHANNELS outputs for QUADS quads of positions.
//
// With several SLICES, as many sets of threads share out each chunk's inputs and add up at the end.

$IMAGES
#include conv/sites
#include conv/places

const TAPS = ${KERNEL_Y}u * $KERNEL_X;
const SLICE_THREADS = ${THREADS}u / $SLICES;
const OUTPUT_QUADS = ${CHANNEL_QUADS}u * $UNITS_M;
// An odd pitch puts the weights of neighbouring taps in different banks.
const WEIGHT_PITCH = OUTPUT_QUADS | 1u;

var<workgroup> pixels: array<f32, $CHUNK * SLOTS>;
var<workgroup> weights: array<vec4f, $WEIGHT_QUADS>;

fn by_blocks(x: u32) -> vec2u { return $BY_BLOCKS; }
fn by_groups(x: u32) -> vec2u { return $BY_GROUPS; }

// Where a site lies in its plane. Every fourth site is a neighbour, so that threads with a quad each meet different banks.
fn spot_of(site: u32) -> u32 {
    return site % 4u * (${SITES}u / 4u) + site / 4u;
}

// One of a chunk's quads of weights: its input, its tap, and which quad of the tile's outputs it is.
fn parts_of_weights(quad: u32) -> vec3u {
    return vec3(quad / TAPS % $CHUNK, quad % TAPS, quad / (TAPS * $CHUNK));
}

// The addresses of such a quad. `corner` is the tile's first output, and the chunk's first input.
fn weights_at(quad: u32, group: u32, corner: vec2u) -> vec4u {
    let own = parts_of_weights(quad);
    let outputs = group * args.outputs + min(corner.x + 4u * own.z + vec4(0u, 1u, 2u, 3u), vec4(args.outputs - 1u));
    let place = vec3(min(corner.y + own.x, args.inputs - 1u), own.y / $KERNEL_X, own.y % $KERNEL_X);
    return args.a$WEIGHT_OFFSET + outputs * args.weight_n + dot(place, vec3(args.weight_c, args.weight_y, args.weight_x));
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    // Workgroups that read the same pixels are neighbours.
    let block = by_blocks(workgroup_index(id, groups));
    let group = by_groups(block.x);
    let strip = by_strips(group.x).y;
    let first = by_strips(group.x).x * (128u * $QUADS * $UNITS_N);
    if first >= args.images * args.rows * $LINE { return; }
    let first_site = site_of(first);
    let first_output = block.y * (${CHANNELS}u * $UNITS_M);
    let slice = select(0u, thread / SLICE_THREADS, $SLICED);
    let unit = thread % SLICE_THREADS / 32u;
    let own = first + unit % $UNITS_N * (128u * $QUADS) + thread % 32u * 4u;
    let origin = origin_0() + group.y * args.inputs * strides_0().y;

    #for f in FETCHES
    let slot$f = min(thread + $f * $THREADS, SLOTS - 1u);
    let pixel$f = pixel_in(slot$f, first_site, strip);
    let distance$f = distance_in_0(pixel$f);
    let spot$f = plane_of(parts_of_slot(slot$f).y, parts_of_slot(slot$f).z) + spot_of(parts_of_slot(slot$f).x);
    #for c in CHUNK
    var pixel_${f}_$c = unfetched_$IMAGE();
    #end
    #end
    #for f in WEIGHT_FETCHES
    let quad$f = thread + $f * $THREADS;
    var at$f = vec4u();
    #for e in 4
    var weight_${f}_$e = unfetched_$WEIGHT();
    #end
    #end
    #for q in QUADS
    let start$q = (site_of(own + 128u * $q) - first_site) / 4u;
    #for c in CHANNELS
    var sum_${QUADS*c+q} = vec4f();
    #end
    #end

    // Each round stages the chunk that ends at `next`, fetches the one that starts there, and multiplies the first.
    var next = 0u;
    loop {
        if next > 0u {
            #for f in FETCHES
            if thread + $f * $THREADS < SLOTS {
                #for c in CHUNK
                let at$c = origin + min(next - $CHUNK + $c, args.inputs - 1u) * strides_0().y + distance$f;
                let value$c = worked(pick_$IMAGE(pixel_${f}_$c, at$c), pixel$f.x, group.y * args.inputs + next - $CHUNK + $c);
                pixels[$c * SLOTS + spot$f] = select(0.0, value$c, is_inside(pixel$f));
                #end
            }
            #end
            #for f in WEIGHT_FETCHES
            if quad$f < TAPS * $CHUNK * OUTPUT_QUADS {
                weights[quad$f % (TAPS * $CHUNK) * WEIGHT_PITCH + parts_of_weights(quad$f).z] = vec4(
                    #for e in 4
                    pick_$WEIGHT(weight_${f}_$e, at$f[$e]),
                    #end
                );
            }
            #end
        }
        if next < args.inputs {
            #for c in CHUNK
            let plane$c = origin + min(next + $c, args.inputs - 1u) * strides_0().y;
            #for f in FETCHES
            pixel_${f}_$c = fetch_$IMAGE(plane$c + distance$f);
            #end
            #end
            #for f in WEIGHT_FETCHES
            at$f = weights_at(quad$f, group.y, vec2(first_output, next));
            #for e in 4
            weight_${f}_$e = fetch_$WEIGHT(at$f[$e]);
            #end
            #end
        }
        if next > 0u {
            workgroupBarrier();
            // Adding a run-time 0 to the stride keeps a compiler from unrolling this loop.
            for (var input = slice; input < min(${CHUNK}u, args.inputs + $CHUNK - next); input += $SLICES + args.zero) {
                #loop y in KERNEL_Y
                    let row = input * SLOTS + $y / $PLANES_Y * $SPACING_Y * ($PITCH / 4u);
                    #for x in KERNEL_X
                    {
                        let tap = (input * TAPS + $y * $KERNEL_X + $x) * WEIGHT_PITCH + unit / $UNITS_N * $CHANNEL_QUADS;
                        let factors = array(
                            #for o in CHANNEL_QUADS
                            weights[tap + $o],
                            #end
                        );
                        #for q in QUADS
                        let seen$q = vec4(
                            #for e in 4
                            pixels[row + start$q + plane_of($y, $x) + spot_of($x / $PLANES_X * $SPACING_X + $e)],
                            #end
                        );
                        #for c in CHANNELS
                        sum_${QUADS*c+q} = fma(vec4(factors[$c / 4][$c % 4]), seen$q, sum_${QUADS*c+q});
                        #end
                        #end
                    }
                    #end
                #end
            }
            workgroupBarrier();
            if next >= args.inputs { break; }
        }
        next += $CHUNK;
    }

    // A thread finishes every SLICES-th of its sums, from the one with its slice's number on.
    #for o in OWNED
    var total$o = sum_$o;
    #end
    #if SLICED
    #for p in PAIRS
    weights[thread] = sum_${2*p+0};
    weights[$THREADS + thread] = sum_${2*p+1};
    workgroupBarrier();
    if slice / 2u == $p % ($SLICES / 2) {
        var total = vec4f();
        #for s in SLICES
        total += weights[slice % 2u * $THREADS + $s * SLICE_THREADS + thread % SLICE_THREADS];
        #end
        #for o in OWNED
        if $o == 2 * $p / $SLICES { total$o = total; }
        #end
    }
    workgroupBarrier();
    #end
    #end

    // This stays a loop, since code that runs once is slow to fetch.
    var round = 0u;
    loop {
        #for t in TOGETHER
        var product$t = total$t;
        #for r in ROUNDS
        if $r > 0 && round == $r { product$t = total${TOGETHER*r+t}; }
        #end
        let item$t = (round * $TOGETHER + $t) * $SLICES + slice;
        let output$t = first_output + unit / $UNITS_N * $CHANNELS + item$t / $QUADS;
        let place$t = result_at(own + item$t % $QUADS * 128u, strip);
        #end
        finish_in_channels(array(
            #for t in TOGETHER
            #for e in EACH
            select(NOWHERE, index_of(place$t + vec3u(0, 0, $e), group.y * args.outputs + output$t), output$t < args.outputs),
            #end
            #end
        ), array(
            #for t in TOGETHER
            #for e in EACH
            channel_of(group.y * args.outputs + output$t),
            #end
            #end
        ), array(
            #for t in TOGETHER
            #if WIDE
            product$t,
            #else
            product$t.x, product$t.y, product$t.z, product$t.w,
            #end
            #end
        ));
        round++;
        if $ROUNDS == 1 || round >= $ROUNDS + args.zero { break; }
    }
}
