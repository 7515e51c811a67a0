// Gaussian elimination with partial pivoting, for determinants, solutions, inverses and adjugates. A thread takes one column
// of the right side. The threads of a matrix each eliminate it again, which costs less than sharing it would.

#import div_f32 is_nonzero
#include linalg/item

const N = ${COLS}u;

fn work(item: u32) {
    let matrix = item / args.columns;
    let column = item % args.columns;

    // Each row ends with its element of the right side.
    var a: array<array<f32, N + 1u>, N>;
    for (var row = 0u; row < side(); row++) {
        for (var col = 0u; col < side(); col++) { a[row][col] = load_element(matrix, row, col); }
        #if HAS_RIGHT
        let at = (matrix * N + row) * args.columns + column;
        a[row][N] = load_$RIGHT($RIGHT_ADDRESS);
        #else
        a[row][N] = f32(row == column);
        #end
    }

    var parity = 1.0;
    var info = 0u;
    for (var k = 0u; k < side(); k++) {
        // Any larger pivot is swapped in as it is met. So no index depends on the data, which would take `a` out of registers.
        for (var row = k + 1u; row < side(); row++) {
            let swaps = abs(a[row][k]) > abs(a[k][k]);
            parity = select(parity, -parity, swaps);
            for (var col = k; col <= side(); col++) {
                let pair = vec2(a[k][col], a[row][col]);
                a[k][col] = select(pair.x, pair.y, swaps);
                a[row][col] = select(pair.y, pair.x, swaps);
            }
        }
        let has_pivot = is_nonzero(a[k][k]);
        info = select(info, k + 1u, (info == 0u) & !has_pivot);
        // With no pivot, the rest of the column is zero already.
        let pivot = select(1.0, a[k][k], has_pivot);
        for (var row = k + 1u; row < side(); row++) {
            let factor = div_f32(a[row][k], pivot);
            for (var col = k + 1u; col <= side(); col++) { a[row][col] -= factor * a[k][col]; }
        }
    }

    #if IS_DETERMINANT
    var product = parity;
    for (var k = 0u; k < side(); k++) { product *= a[k][k]; }
    finish(matrix, product);
    #else
    for (var done = 0u; done < side(); done++) {
        let k = N - 1u - done;
        #if IS_ADJUGATE
        // The other rows are multiplied by the pivot, where a solution divides this one. That gives the solution times the
        // determinant, even where the determinant is 0.
        for (var row = 0u; row < side(); row++) {
            if row != k { a[row][N] = a[row][N] * a[k][k] - select(0.0, a[row][k] * a[k][N], row < k); }
        }
        #else
        a[k][N] = div_f32(a[k][N], a[k][k]);
        for (var row = 0u; row < k; row++) { a[row][N] -= a[row][k] * a[k][N]; }
        #end
    }
    for (var row = 0u; row < side(); row++) {
        #if IS_ADJUGATE
        give(matrix, row * args.columns + column, parity * a[row][N], false);
        #else
        give(matrix, row * args.columns + column, a[row][N], info != 0u);
        #end
    }
    if column == 0u { report_info(matrix, info); }
    #end
}
