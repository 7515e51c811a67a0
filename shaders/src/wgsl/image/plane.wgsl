// Calls `compute` for each four neighbouring pixels of the result. A thread takes ROWS rows of them.

fn origin_of(plane: u32) -> u32 {
    return $ORIGIN;
}

// Loads four pixels of a row. A position outside the image gives a pixel of the last row or column.
fn pixels(origin: u32, row: u32, cols: vec4u) -> vec4<$T> {
    let at = origin + min(row, args.height - 1u) * args.row_stride + min(cols, vec4(args.width - 1u)) * args.col_stride;
    return vec4(load_$IMAGE(at.x), load_$IMAGE(at.y), load_$IMAGE(at.z), load_$IMAGE(at.w));
}

@compute @workgroup_size($THREADS)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let own = workgroup_index(id, groups) * $THREADS + thread;
    let quads = (args.to_width + 3u) / 4u;
    let line = own / quads;
    if line >= args.lines { return; }
    let col = own % quads * 4u;
    let bands = (args.to_height + $ROWS - 1u) / $ROWS;
    let plane = line / bands;
    let row = line % bands * $ROWS;
    #for r in ROWS
    let results$r = compute(plane, min(row + $r, args.to_height - 1u), col + vec4(0u, 1u, 2u, 3u));
    #end
    #for r in ROWS
    if row + $r < args.to_height { finish_quad((plane * args.to_height + row + $r) * args.to_width, col, args.to_width, results$r); }
    #end
}
