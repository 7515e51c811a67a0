// One matrix of a product, read in blocks of 4 rows (or columns) by 4 steps of k.

fn origin_$SIDE(batch: u32) -> u32 {
    return $ORIGIN;
}

// Past an edge, these two repeat the last line or step. A branch there would make the thread wait
// for each load, and that halves a tiled product's speed.
fn line_$SIDE(wanted: u32) -> u32 {
    let line = min(wanted, $EXTENT - 1u);
    return $LINE;
}

fn step_$SIDE(wanted: u32) -> u32 {
    let k = min(wanted, args.k - 1u);
    return $STEP;
}

// A block as it lies in memory.
fn fetch_$SIDE(origin: u32, first: u32, k: u32) -> mat4x4f {
    #for e in 4
    let line$e = origin + line_$SIDE(first + $e);
    let step$e = step_$SIDE(k + $e);
    #end
    return mat4x4(
        #for e in 4
        #if QUADS
        #if ALONG_K
        load4_$B(line$e + min(k, args.k - 4u)),
        #else
        load4_$B(origin + step$e + min(first, $EXTENT - 4u)),
        #end
        #else
        vec4(
            #for f in 4
            #if ALONG_K
            load_$B(line$e + step$f),
            #else
            load_$B(line$f + step$e),
            #end
            #end
        ),
        #end
        #end
    );
}

// A fetched block as one quad for each step from `k`, with zeros past the last step.
// This waits for the loads, so it is called as late as can be.
fn by_k_$SIDE(fetched: mat4x4f, k: u32) -> mat4x4f {
    #if ALONG_K
    let block = transpose(fetched);
    #else
    let block = fetched;
    #end
    return mat4x4(
        #for e in 4
        select(vec4f(), block[$e], k + $e < args.k),
        #end
    );
}
