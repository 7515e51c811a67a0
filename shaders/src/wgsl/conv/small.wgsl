// Convolution with little work for each result: depthwise, in groups, or with few channels. A thread computes CHANNELS
// outputs for PIXELS neighbouring pixels, and reads pixels and weights through the cache. With several SLICES, as many
// threads share out the inputs of those results.

$BOUNDS
$IMAGES
const PATCHES = ${THREADS}u / $SLICES;
#if SLICED
var<workgroup> shares: array<$ITEM, $CHANNELS * $THREADS>;
#end

// Each gives the quotient and the remainder.
fn by_columns(x: u32) -> vec2u { return $BY_COLUMNS; }
fn by_rows(x: u32) -> vec2u { return $BY_ROWS; }
fn by_blocks(x: u32) -> vec2u { return $BY_BLOCKS; }
fn by_groups(x: u32) -> vec2u { return $BY_GROUPS; }

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let slice = select(0u, thread / PATCHES, $SLICED);
    let wanted = workgroup_index(id, groups) * PATCHES + thread % PATCHES;
    #if GROUPS_FIRST
    let group = by_groups(min(wanted, args.patches - 1u));
    let line = by_columns(group.x);
    #else
    let line = by_columns(min(wanted, args.patches - 1u));
    #end
    let plane = by_rows(line.x);
    let block = by_blocks(plane.x);
    #if GROUPS_FIRST
    let place = vec3(block.x, plane.y, line.y * $PIXELS);
    #else
    let group = by_groups(block.x);
    let place = vec3(group.x, plane.y, line.y * $PIXELS);
    #end
    // A position in the padding wraps around to a large number. With zero padding, such a position loads a real pixel,
    // unused.
    let top = place.y * $STRIDE_Y - args.padding_y;
    let left = place.z * $STRIDE_X - args.padding_x;
    #for c in CHANNELS
    let output$c = group.y * args.outputs + min(block.y * $CHANNELS + $c, args.outputs - 1u);
    var sum$c = $ITEM();
    #end

    #for p in PARTS
    // An input belongs to the same slice whichever part holds it.
    var input$p = start_$p().x + (slice - start_$p().x) % $SLICES;
    while input$p < end_$p().x {
        let strides = strides_$p();
        let channel = group.y * args.inputs + input$p;
        let origin = origin_$p() + place.x * strides.x + (group.y * args.inputs + input$p - start_$p().x) * strides.y;
        #for c in CHANNELS
        let weights$c = args.a$WEIGHT_OFFSET + output$c * args.weight_n + input$p * args.weight_c;
        #end
        #loop y in KERNEL_Y
            let row = top + $y * ${DILATION_Y}u;
            let start = origin + (within(row, args.height) >> growth_$p().x) * strides.z;
            let is_inside = !$HAS_ZEROS || row < args.height;
            #if IN_QUADS
            // The row is made of aligned quads, and the window starts LEAD pixels into one.
            #for q in QUADS
            let col$q = left - $LEAD + 4u * $q;
            let loaded$q = load4_$IMAGE(start + min(col$q, args.width - 4u));
            let quad$q = select(vec4f(), vec4(
                #for e in 4
                worked(loaded$q[$e], place.x, channel),
                #end
            ), is_inside & (col$q < args.width));
            #end
            let quads = array(
                #for q in QUADS
                quad$q,
                #end
            );
            #end
            #for x in KERNEL_X
            {
                #for e in PIXELS
                const shift$e = ${STRIDE_X}u * $e + ${DILATION_X}u * $x;
                #if IN_QUADS
                let pixel$e = quads[($LEAD + shift$e) / 4u][($LEAD + shift$e) % 4u];
                #else
                let loaded$e = pixel_of_$p(start + (within(left + shift$e, args.width) >> growth_$p().y) * strides.w);
                let pixel$e = select(0.0, worked(loaded$e, place.x, channel), is_inside & (!$HAS_ZEROS || left + shift$e < args.width));
                #end
                #end
                let pixels = $ITEM(
                    #for e in PIXELS
                    pixel$e,
                    #end
                );
                #for c in CHANNELS
                sum$c = fma($ITEM(load_$WEIGHT(weights$c + $y * $WEIGHT_Y + $x * $WEIGHT_X)), pixels, sum$c);
                #end
            }
            #end
        #end
        #if ONE_INPUT
        break;
        #else
        input$p += $SLICES;
        #end
    }
    #end

    #if SLICED
    #for c in CHANNELS
    shares[$c * $THREADS + thread] = sum$c;
    #end
    workgroupBarrier();
    if slice > 0u { return; }
    #for c in CHANNELS
    #for s in OTHER_SLICES
    sum$c += shares[$c * $THREADS + ($s + 1u) * PATCHES + thread];
    #end
    #end
    #end
    if wanted >= args.patches { return; }
    finish_in_channels(array(
        #for c in CHANNELS
        select(NOWHERE, index_of(place, output$c), block.y * $CHANNELS + $c < args.outputs),
        #end
    ), array(
        #for c in CHANNELS
        channel_of(output$c),
        #end
    ), array(
        #for c in CHANNELS
        sum$c,
        #end
    ));
}

#include conv/places
