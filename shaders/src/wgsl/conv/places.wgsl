// Where a convolution's results go. Each STEPS_Y * STEPS_X outputs of a transposed one are the phases of one channel.

fn channel_of(output: u32) -> u32 {
    return min(output, args.all_outputs - 1u) / (${STEPS_Y}u * $STEPS_X);
}

// The index of an output at an image, a row and a column, or NOWHERE if the result has no such element.
fn index_of(place: vec3u, output: u32) -> u32 {
    let steps = vec2u($STEPS_Y, $STEPS_X);
    let phases = steps.x * steps.y;
    let pixel = place.yz * steps + vec2(output % phases / steps.y, output % steps.y) - vec2(args.crop_y, args.crop_x);
    let exists = place.x < args.images && output < args.all_outputs && all(pixel < vec2(args.result_height, args.result_width));
#if CHANNELS_LAST
    return select(NOWHERE, ((place.x * args.result_height + pixel.x) * args.result_width + pixel.y) * args.all_outputs + output, exists);
#else
    let plane = place.x * (args.all_outputs / phases) + output / phases;
    return select(NOWHERE, (plane * args.result_height + pixel.x) * args.result_width + pixel.y, exists);
#end
}
