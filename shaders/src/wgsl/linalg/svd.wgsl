// The singular value decomposition of a matrix that is no wider than it is tall, by Hestenes's method: Jacobi's rotations turn
// its columns until they are orthogonal. Their lengths are then S and their directions U, and the rotations together are V.
// It never forms AᵀA, which would lose the small singular values.

#include linalg/jacobi

// The direction of `column`, or `otherwise` if it has next to no length.
fn direction(column: vec3f, least_square: f32, otherwise: vec3f) -> vec3f {
    let square = dot(column, column);
    return select(otherwise, column * inverseSqrt(max(square, least_square)), square > least_square);
}

// Orthonormal directions for orthogonal columns, the longest first. Those of no length get any that is left.
fn directions(columns: mat3x3f) -> mat3x3f {
    let first = direction(columns[0], 1e-30, vec3(1.0, 0.0, 0.0));
    // With two rows, this stays in their plane.
    let across = normalize(select(vec3(-first.y, first.x, 0.0), vec3(0.0, -first.z, first.y), abs(first.z) > abs(first.x)));
    // A column that is only rounding may point anywhere.
    let own = direction(columns[1], 1e-30, across);
    let second = direction(own - dot(own, first) * first, 0.25, across);
    let third = cross(first, second);
    return mat3x3f(first, second, select(third, -third, dot(third, columns[2]) < 0.0));
}

fn work(matrix: u32) {
    let scaled = load_scaled(matrix);
    var a = scaled.columns;
    var v = identity();
    for (var sweep = 0u; sweep < MOST_SWEEPS + args.zero; sweep++) {
        var has_turned = false;
        for (var pair = 0u; pair < 3u + args.zero; pair++) {
            let t = tangent(dot(a[0], a[0]), dot(a[1], a[1]), dot(a[0], a[1]));
            has_turned = has_turned | (t != 0.0);
            a = turned(a, t);
            v = turned(v, t);
        }
        if !has_turned { break; }
    }

    let lengths = vec3(length(a[0]), length(a[1]), length(a[2]));
    let order = rising(-lengths);
    let values = (lengths * order) * scaled.unit;
    let left = directions(a * order);
    let right = v * order;
    var results: array<f32, (${ROWS}u + 1u + ${COLS}u) * ${COLS}u>;
    #for col in COLS
    #for row in ROWS
    results[${row*COLS+col}] = left[$col][$row];
    #end
    results[${ROWS*COLS+col}] = values[$col];
    #for row in COLS
    results[${ROWS*COLS+COLS} + ${row*COLS+col}] = right[$col][$row];
    #end
    #end
    for (var at = 0u; at < (${ROWS}u + 1u + side()) * side(); at++) { give(matrix, at, results[at], scaled.has_failed); }
}
