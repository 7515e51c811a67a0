// Finds the pixels of a stage, and the results of a workgroup. `prims/conv/sites.rs` says what positions, sites, phases
// and planes are. A slot is a site in one plane. Neighbouring slots have neighbouring pixels.

const SLOTS = ${SITES}u * $PLANES_Y * $PLANES_X;

// Each gives the quotient and the remainder.
fn by_line(x: u32) -> vec2u { return $BY_LINE; }
fn by_pitch(x: u32) -> vec2u { return $BY_PITCH; }
fn by_rows(x: u32) -> vec2u { return $BY_ROWS; }
fn by_strips(x: u32) -> vec2u { return $BY_STRIPS; }

fn site_of(position: u32) -> u32 {
    return dot(by_line(position), vec2($PITCH, 1u));
}

// The image, row and column of the result at a position.
fn result_at(position: u32, strip: u32) -> vec3u {
    let line = by_line(position);
    return vec3(by_rows(line.x), strip * $LINE + line.y);
}

// A slot's site within the stage, and the row and column of its plane.
fn parts_of_slot(slot: u32) -> vec3u {
#if IN_PLANES
    return vec3(slot / $PLANES_X % $SITES, slot / $PLANES_X / $SITES, slot % $PLANES_X);
#else
    return vec3(slot, 0u, 0u);
#end
}

// How many sites come before the plane that a tap reads.
fn plane_of(row: u32, col: u32) -> u32 {
    return (row % $PLANES_Y * $PLANES_X + col % $PLANES_X) * $SITES;
}

// The image, row and column of a slot's pixel. In the padding, they wrap around to large numbers.
fn pixel_in(slot: u32, first_site: u32, strip: u32) -> vec3u {
    let own = parts_of_slot(slot);
    let line = by_pitch(first_site + own.x);
    let image = by_rows(line.x);
    let place = vec2(image.y, strip * $LINE + line.y) * vec2u($STRIDE_Y, $STRIDE_X) + own.yz;
    return vec3(image.x, place - vec2(args.padding_y, args.padding_x));
}

fn is_inside(pixel: vec3u) -> bool {
#if HAS_ZEROS
    return all(pixel < vec3(args.images, args.height, args.width));
#else
    return pixel.x < args.images;
#end
}

#for p in PARTS
// A pixel's distance from the start of a part of the images, or 0 if it is outside.
fn distance_in_$p(pixel: vec3u) -> u32 {
    #if HAS_ZEROS
    let shown = pixel;
    #else
    let shown = vec3(pixel.x, within(pixel.y, args.height), within(pixel.z, args.width));
    #end
    return select(0u, dot(shown >> vec3(0u, growth_$p()), strides_$p().xzw), is_inside(pixel));
}
#end
