// One matrix of a product, read in runs as it lies in memory: four or eight steps of k in one line
// (a row of the left matrix, or a column of the right), or as many lines at one step.

fn origin_$SIDE(batch: u32) -> u32 {
    return $ORIGIN;
}

// Past an edge, these repeat the last line or step. A branch there would make the thread wait
// for each load, and that halves a tiled product's speed.
fn line_$SIDE(wanted: u32) -> u32 {
    let line = min(wanted, $EXTENT - 1u);
    return $LINE;
}

fn within_$SIDE(k: u32) -> u32 {
#if WHOLE
    return k;
#else
    return min(k, args.k - 1u);
#end
}

fn step_$SIDE(wanted: u32) -> u32 {
    let k = within_$SIDE(wanted);
    return $STEP;
}

// Starts the loads of a run, and does nothing that would wait for them, not even a conversion.
// A last, partial run takes whatever follows it, which reaches no result.
fn fetch_$SIDE(origin: u32, line: u32, k: u32) -> $FETCHED {
#if IN_RUNS
    #if ALONG_K
    let run = (origin + line_$SIDE(line)) / $RUN + within_$SIDE(k) / $RUN;
    #else
    let run = (origin + step_$SIDE(k)) / $RUN + min(line, $EXTENT - 1u) / $RUN;
    #end
    #if PACKED
    return vec2(load_$B(run / (8u / $BITS)), bitcast<u32>(load_$SCALES(run / ($GROUP / 4u))));
    #else
    return ${FETCH}_$B(run);
    #end
#else
    return $FETCHED(vec4(
        #for e in 4
        #if ALONG_K
        load_$B(origin + line_$SIDE(line) + step_$SIDE(k + $e)),
        #else
        load_$B(origin + line_$SIDE(line + $e) + step_$SIDE(k)),
        #end
        #end
    ));
#end
}

// The values of a quad that was fetched at `k`.
fn unchecked_$SIDE(fetched: $QUAD, k: u32) -> vec4<$E> {
#if PACKED
    // A code under the exponent of 2²³ is a float, which is quicker than converting it.
    let codes = vec4(fetched.x >> (k * $BITS % 32u)) >> (vec4(0u, 1u, 2u, 3u) * $BITS);
    let whole = bitcast<vec4f>((codes & vec4((1u << $BITS) - 1u)) | vec4(0x4b000000u));
    return vec4<$E>((whole - f32(0x800000u + (1u << ($BITS - 1u)))) * bitcast<f32>(fetched.y));
#else
    #if IN_RUNS
    return vec4<$E>(widen_$B(fetched));
    #else
    return fetched;
    #end
#end
}

// The same, with zeros past the last step.
fn values_$SIDE(fetched: $QUAD, k: u32) -> vec4<$E> {
#if WHOLE
    return unchecked_$SIDE(fetched, k);
#else
    return select(vec4<$E>(), unchecked_$SIDE(fetched, k), k + vec4(0u, 1u, 2u, 3u) * $K_STRIDE < vec4(args.k));
#end
}
