// Writes the grid of each launch that stops at a count of rows.

// The workgroups for `count` rows of `per_row` items, if each `per_band` items take `workgroups`, up to `most`. Past the
// least limit that a device has on one axis, the grid has several rows.
fn grid(count: u32, per_row: u32, per_band: u32, workgroups: u32, most: u32) -> vec4u {
    let needed = min((count * per_row + per_band - 1u) / per_band * workgroups, most);
    let lines = max((needed + 65534u) / 65535u, 1u);
    return vec4((needed + lines - 1u) / lines, lines, 1u, 0u);
}

@compute @workgroup_size(1)
fn main() {
    let count = min(load_$COUNT(args.rows - 1u), args.rows);
    #for n in LAUNCHES
    store4_$GRIDS(4u * (args.first + $n), grid(count, args.a${4*n+0}, args.a${4*n+1}, args.a${4*n+2}, args.a${4*n+3}));
    #end
}
