// The rows that a workgroup of attention's gradients owns, and the others that it goes through. It owns ROWS queries, or
// with OF_KEYS as many keys.

var<private> head: u32;
var<private> origin: vec4u;

// The head and the first row of a workgroup. Those with the most other rows under a causal mask start first.
fn own_rows(workgroup: u32) -> vec2u {
#if OF_KEYS
    return vec2(workgroup % args.batch, workgroup / args.batch * ROWS);
#else
    return own_block(workgroup, ROWS);
#end
}

fn row_count() -> u32 {
    return select(args.queries, args.a$KEY_COUNT, $OF_KEYS);
}

// The start and the end of the other rows that any of those from `first` on meets.
fn other_rows(first: u32) -> vec2u {
#if OF_KEYS
    // Under a causal mask, earlier queries see none of these keys.
    let start = first - min(first, args.a$POSITION);
    #if WINDOWED
    return vec2(start, window_passes(first + ROWS - 1u));
    #else
    return vec2(start, args.queries);
    #end
#else
    #if WINDOWED
    return vec2(window_start(first), horizon(first + ROWS - 1u));
    #else
    return vec2(0u, horizon(first + ROWS - 1u));
    #end
#end
}

fn gradient_quad(query: u32, quad: u32) -> vec4f {
    return load4_$GRADIENT($GRADIENT_ORIGIN + min(query, args.queries - 1u) * args.a$GRADIENT_STRIDE + 4u * quad);
}

fn statistic(query: u32, at: u32) -> f32 {
    return load_$STATISTICS($STATISTICS_ORIGIN + min(query, args.queries - 1u) * args.a$STATISTICS_STRIDE + at);
}

// Side 0 makes scores, and side 1 their slopes.
fn quad_of(of_keys: bool, side: u32, row: u32, quad: u32) -> vec4f {
    if of_keys {
        if side == 0u { return key_quad(origin, row, quad); }
        return value_quad(origin, row, quad);
    }
    if side == 0u { return query_quad(origin, row, quad); }
    return gradient_quad(row, quad);
}
