// Moves a fragment of sums to or from the one of ARRAYS, which has quads of floats. The fragment's rows or columns lie `pitch` quads
// apart, from the quad `at` on.

#if EMULATED
fn load_rows_$ARRAYS(at: u32, pitch: u32) -> mat2x4f {
    let first = at + own_row() * pitch + own_quad();
    return mat2x4f($ARRAYS[first], $ARRAYS[first + 1u]);
}

fn store_rows_$ARRAYS(fragment: mat2x4f, at: u32, pitch: u32) {
    let first = at + own_row() * pitch + own_quad();
    $ARRAYS[first] = fragment[0];
    $ARRAYS[first + 1u] = fragment[1];
}

fn store_columns_$ARRAYS(fragment: mat2x4f, at: u32, pitch: u32) {
    store_rows_$ARRAYS(transposed(fragment), at, pitch);
}
#else
fn load_rows_$ARRAYS(at: u32, pitch: u32) -> coop_mat16x16<f32, C> {
    return coopLoadT<coop_mat16x16<f32, C>>(&$ARRAYS[at], pitch);
}

fn store_rows_$ARRAYS(fragment: coop_mat16x16<f32, C>, at: u32, pitch: u32) {
    coopStoreT(fragment, &$ARRAYS[at], pitch);
}

fn store_columns_$ARRAYS(fragment: coop_mat16x16<f32, C>, at: u32, pitch: u32) {
    coopStore(fragment, &$ARRAYS[at], pitch);
}
#end
