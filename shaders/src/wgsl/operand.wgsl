// One matrix of a product, read in blocks of 4 rows (or columns) by 4 steps of k.

fn origin_$SIDE(batch: u32) -> u32 {
    return $ORIGIN;
}

// A block as it lies in memory. Past an edge it repeats the last line: a branch here would make
// the thread wait for each load, and that halves a tiled product's speed.
fn fetch_$SIDE(origin: u32, first: u32, k: u32) -> mat4x4f {
    #for e in 4
    #if ALONG_K
    let line$e = origin + min(first + $e, $EXTENT - 1u) * args.${SIDE}_stride;
    #if QUADS
    let quad$e = load4_$B(line$e + min(k, args.k - 4u));
    #else
    let at$e = line$e + min(k + vec4(0u, 1u, 2u, 3u), vec4(args.k - 1u)) * args.${SIDE}_k_stride;
    #end
    #else
    let line$e = origin + min(k + $e, args.k - 1u) * args.${SIDE}_k_stride;
    #if QUADS
    let quad$e = load4_$B(line$e + min(first, $EXTENT - 4u));
    #else
    let at$e = line$e + min(first + vec4(0u, 1u, 2u, 3u), vec4($EXTENT - 1u)) * args.${SIDE}_stride;
    #end
    #end
    #if QUADS
    #else
    let quad$e = vec4(load_$B(at$e.x), load_$B(at$e.y), load_$B(at$e.z), load_$B(at$e.w));
    #end
    #end
    return mat4x4(quad0, quad1, quad2, quad3);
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
