// What the kernels for small matrices share. Each thread works alone on one item, which is a matrix or one column of a result.

#import not_a_number

// The side of the matrix, as a loop's bound. Compilers unroll such loops, which keeps the matrix in registers. FXC would take
// seconds over that, and cannot unroll a loop whose bound it does not know.
fn side() -> u32 {
    #if ROLLED
    return ${COLS}u + args.zero;
    #else
    return ${COLS}u;
    #end
}

fn load_element(matrix: u32, row: u32, col: u32) -> f32 {
    let at = (matrix * ${ROWS}u + row) * ${COLS}u + col;
    return load_$MATRICES($MATRIX_ADDRESS);
}

// Stores one element of a matrix's result, which is NaN if the matrix has failed.
fn give(matrix: u32, at: u32, value: f32, has_failed: bool) {
    finish(matrix * args.width + at, select(value, not_a_number(), has_failed));
}

// `info` is LAPACK's: 0 for success, and otherwise the step that failed, counted from 1.
fn report_info(matrix: u32, info: u32) {
    #if GIVES_INFO
    finish((matrix + 1u) * args.width - 1u, f32(info));
    #end
    #if RAISES
    let reported = info;
    if info != 0u { $RAISE }
    #end
}

@compute @workgroup_size($TEAM)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let item = workgroup_index(id, groups) * ${TEAM}u + thread;
    if item < args.items { work(item); }
}
