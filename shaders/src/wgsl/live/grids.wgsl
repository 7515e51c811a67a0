// Writes the grid of each launch that stops at a count of rows.

// The workgroups for `count` rows of `per_row` items, if each `per_band` items take `workgroups`, up to `most`. A large
// grid has rows of the length that `workgroup_index` expects.
fn grid(count: u32, per_row: u32, per_band: u32, workgroups: u32, most: u32) -> vec4u {
    let needed = min((count * per_row + per_band - 1u) / per_band * workgroups, most);
    return select(vec4(needed, 1u, 1u, 0u), vec4(32768u, (needed + 32767u) / 32768u, 1u, 0u), needed > 65535u);
}

@compute @workgroup_size(1)
fn main() {
    let count = min(load_$COUNT(args.rows - 1u), args.rows);
    #for n in LAUNCHES
    store4_$GRIDS(4u * (args.first + $n), grid(count, args.a${4*n+0}, args.a${4*n+1}, args.a${4*n+2}, args.a${4*n+3}));
    #end
}
