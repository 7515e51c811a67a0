// Direct convolution, for few channels or large images. A thread computes CHANNELS outputs for ROWS
// rows of four pixels. Weights come from workgroup memory, and pixels through the cache.
// The channels come from PARTS images in turn, whose pixels may each stand for several.

$BOUNDS
$IMAGES
const TAPS = ${KERNEL_Y}u * $KERNEL_X;
const CHANNEL_QUADS = (${CHANNELS}u + 3u) / 4u;

// For each of CHUNK input channels and each tap, the weights of this workgroup's outputs.
var<workgroup> weights: array<vec4f, $CHUNK * TAPS * CHANNEL_QUADS>;

// Four results from `col` on, if that output channel and row exist.
fn finish_row(plane: u32, output: u32, row: u32, col: u32, sums: vec4f) {
#if INTERLEAVED
    let phases = ${STEPS_Y}u * $STEPS_X;
    let y = row * $STEPS_Y + output % phases / $STEPS_X - args.crop_y;
    if output >= args.outputs || y >= args.result_height { return; }
    let start = ((plane * args.outputs + output) / phases * args.result_height + y) * args.result_width;
    var rest = sums;
    for (var at = col; at < col + 4u; at++) {
        let x = at * $STEPS_X + output % $STEPS_X - args.crop_x;
        if x < args.result_width { finish(start + x, rest.x); }
        rest = rest.yzwx;
    }
#else
    if output < args.outputs && row < args.out_height {
        let line = (plane * args.outputs + output) * args.out_height + row;
        finish_quad(line * args.out_width, col, args.out_width, sums);
    }
#end
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    // Workgroups that read the same pixels are neighbours.
    let col_quads = (args.out_width + 3u) / 4u;
    let patches = col_quads * ((args.out_height + $ROWS - 1u) / $ROWS);
    let per_plane = (patches + $THREADS - 1u) / $THREADS;
    let blocks = (args.outputs + $CHANNELS - 1u) / $CHANNELS;
    let workgroup = workgroup_index(id, groups);
    let first_output = workgroup % blocks * $CHANNELS;
    let own = workgroup / blocks % per_plane * $THREADS + thread;
    let plane = workgroup / blocks / per_plane;
    let image = plane / args.groups;
    let group = plane % args.groups;
    if image >= args.images { return; }
    let row = own / col_quads * $ROWS;
    let col = own % col_quads * 4u;

    // A position in the padding wraps around to a large number. With zero padding, such a position loads a real pixel,
    // unused.
    #for y in WINDOW_Y
    let y$y = row * $STRIDE_Y + $y - args.padding_y;
    #end
    #for x in SPAN_X
    let x$x = col * $STRIDE_X + $x - args.padding_x;
    #end

    #for c in CHANNELS
    #for r in ROWS
    var sum_${c}_$r = vec4f();
    #end
    #end

    var origin = origin_0() + image * strides_0().x + group * args.inputs * strides_0().y;
    #if IN_PARTS
    var inputs = 0u;
    for (var first_input = 0u; first_input < args.inputs; first_input += inputs) {
        var end = 0u;
        var strides = vec3u();
        var growth = vec2u();
        #for p in PARTS
        if first_input == start_$p().x { origin = origin_$p() + image * strides_$p().x; }
        if first_input >= start_$p().x {
            end = end_$p().x;
            strides = strides_$p().yzw;
            growth = growth_$p();
        }
        #end
        inputs = min(${CHUNK}u, end - first_input);
    #else
    for (var first_input = 0u; first_input < args.inputs; first_input += $CHUNK) {
        let inputs = min(${CHUNK}u, args.inputs - first_input);
        let strides = strides_0().yzw;
        let growth = growth_0();
    #end
        #for x in SPAN_X
        let col_at$x = (within(x$x, args.width) >> growth.y) * strides.z;
        #end
        for (var at = thread; at < inputs * TAPS * CHANNEL_QUADS; at += $THREADS) {
            let tap = at / CHANNEL_QUADS % TAPS;
            let input = first_input + at / CHANNEL_QUADS / TAPS;
            let start = args.a$WEIGHT_OFFSET + input * args.weight_c
                + tap / $KERNEL_X * args.weight_y + tap % $KERNEL_X * args.weight_x;
            let outputs = first_output + at % CHANNEL_QUADS * 4u + vec4(0u, 1u, 2u, 3u);
            let places = start + (group * args.outputs + min(outputs, vec4(args.outputs - 1u))) * args.weight_n;
            weights[at] = vec4(
                #for e in 4
                load_$WEIGHT(places[$e]),
                #end
            );
        }
        workgroupBarrier();

        for (var input = 0u; input < inputs; input++) {
            // A thread holds its whole window of pixels, or else the pixels of one row of taps at a time.
            #if BY_ROWS
            for (var top = 0u; top < $KERNEL_Y + args.zero; top++) {
            #else
            {
                const top = 0u;
            #end
                #for y in WINDOW_Y
                let row_at$y = (within(y$y + top * $DILATION_Y, args.height) >> growth.x) * strides.y;
                let inside$y = y$y + top * $DILATION_Y < args.height;
                #end
                #if IN_PARTS
                #for y in WINDOW_Y
                #for x in SPAN_X
                var pixel_${y}_$x: f32;
                #end
                #end
                #for p in LAST_PART
                if first_input < end_$p().x {
                    #for y in WINDOW_Y
                    #for x in SPAN_X
                    pixel_${y}_$x = pixel_of_$p(origin + row_at$y + col_at$x);
                    #end
                    #end
                } else
                #end
                {
                #end
                    #for y in WINDOW_Y
                    #for x in SPAN_X
                    #if IN_PARTS
                    pixel_${y}_$x = pixel_of_$LAST_PART(origin + row_at$y + col_at$x);
                    #else
                    let pixel_${y}_$x = pixel_of_0(origin + row_at$y + col_at$x);
                    #end
                    #end
                    #end
                #if IN_PARTS
                }
                #end
                let window = array(
                    #for y in WINDOW_Y
                    array(
                        #for x in SPAN_X
                        #if HAS_ZEROS
                        select(0.0, pixel_${y}_$x, inside$y & (x$x < args.width)),
                        #else
                        pixel_${y}_$x,
                        #end
                        #end
                    ),
                    #end
                );
                #for y in TAPS_Y
                #for x in KERNEL_X
                {
                    let tap = array(
                        #for q in CHANNEL_QUADS
                        weights[(input * TAPS + (top + $y) * $KERNEL_X + $x) * CHANNEL_QUADS + $q],
                        #end
                    );
                    #for r in ROWS
                    let pixels$r = vec4(
                        #for p in 4
                        window[$r * $STRIDE_Y + $y * $DILATION_Y][$p * $STRIDE_X + $x * $DILATION_X],
                        #end
                    );
                    #for c in CHANNELS
                    sum_${c}_$r = fma(vec4(tap[$c / 4][$c % 4]), pixels$r, sum_${c}_$r);
                    #end
                    #end
                }
                #end
                #end
            }
            origin += strides.x;
        }
        workgroupBarrier();
    }

    // FXC takes seconds over a copy of the fused program for each sum.
    #if ROLLED
    var sums = array(
        #for c in CHANNELS
        #for r in ROWS
        sum_${c}_$r,
        #end
        #end
    );
    for (var at = 0u; at < ${CHANNELS}u * $ROWS + args.zero; at++) {
        finish_row(plane, first_output + at / $ROWS, row + at % $ROWS, col, sums[at]);
    }
    #else
    #for c in CHANNELS
    #for r in ROWS
    finish_row(plane, first_output + $c, row + $r, col, sum_${c}_$r);
    #end
    #end
    #end
}
