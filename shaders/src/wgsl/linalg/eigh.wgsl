// The eigenvectors and eigenvalues of a symmetric matrix, by Jacobi's rotations. Only the lower triangle is read.

#include linalg/jacobi

fn work(matrix: u32) {
    let scaled = load_scaled(matrix);
    let a = scaled.columns;
    var diagonal = vec3(a[0].x, a[1].y, a[2].z);
    // The elements between the axes 0 and 1, 1 and 2, and 2 and 0.
    var off = vec3(a[0].y, a[1].z, a[2].x);
    var vectors = identity();
    for (var sweep = 0u; sweep < MOST_SWEEPS + args.zero; sweep++) {
        var has_turned = false;
        for (var pair = 0u; pair < 3u + args.zero; pair++) {
            let t = tangent(diagonal.x, diagonal.y, off.x);
            has_turned = has_turned | (t != 0.0);
            vectors = turned(vectors, t);
            diagonal = vec3(diagonal.y + t * off.x, diagonal.z, diagonal.x - t * off.x);
            // The third axis's row is turned as any other row is.
            let third = turned(mat3x3f(vec3(off.z), vec3(off.y), vec3f()), t);
            off = vec3(third[0].x, third[2].x, 0.0);
        }
        if !has_turned { break; }
    }

    let order = rising(diagonal);
    let values = (diagonal * order) * scaled.unit;
    let sorted = vectors * order;
    var results: array<f32, ${COLS*COLS+COLS}>;
    #for col in COLS
    results[${COLS*COLS+col}] = values[$col];
    #for row in COLS
    results[${row*COLS+col}] = sorted[$col][$row];
    #end
    #end
    for (var at = 0u; at < side() * (side() + 1u); at++) { give(matrix, at, results[at], scaled.has_failed); }
}
