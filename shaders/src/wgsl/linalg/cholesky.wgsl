// The Cholesky factor, a row at a time. Only the lower triangle is read.

#import div_f32 is_nan sqrt_f32
#include linalg/item

const N = ${COLS}u;

fn work(matrix: u32) {
    var factor = array<array<f32, N>, N>();
    var info = 0u;
    for (var row = 0u; row < side(); row++) {
        for (var col = 0u; col <= row; col++) {
            var rest = load_element(matrix, row, col);
            for (var k = 0u; k < col; k++) { rest -= factor[row][k] * factor[col][k]; }
            if col < row {
                factor[row][col] = div_f32(rest, factor[col][col]);
            } else {
                let fails = (rest <= 0.0) | is_nan(rest);
                info = select(info, row + 1u, (info == 0u) & fails);
                factor[row][col] = sqrt_f32(select(rest, 1.0, fails));
            }
        }
    }
    for (var row = 0u; row < side(); row++) {
        for (var col = 0u; col < side(); col++) { give(matrix, row * N + col, factor[row][col], info != 0u); }
    }
    report_info(matrix, info);
}
