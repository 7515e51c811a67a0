// One matrix of a product, read in blocks of 4 rows (or columns) by 4 steps of k.
// Past the end of k a block is zero. Past the last row it repeats one, whose results go unused.

fn origin_$SIDE(batch: u32) -> u32 {
    return $ORIGIN;
}

// The block as it lies in memory. Turning it waits for the loads, so `by_k` is a step apart.
fn fetch_$SIDE(origin: u32, first: u32, k: u32) -> mat4x4f {
    var block = mat4x4f();
    #for e in 4
    {
    #if ALONG_K
        let line = origin + min(first + $e, $EXTENT - 1u) * args.${SIDE}_stride;
        #if QUADS
        if k < args.k { block[$e] = load4_$B(line + k); }
        #else
        #for f in 4
        if k + $f < args.k { block[$e][$f] = load_$B(line + (k + $f) * args.${SIDE}_k_stride); }
        #end
        #end
    #else
        let line = origin + (k + $e) * args.${SIDE}_k_stride;
        if k + $e < args.k {
            #if QUADS
            block[$e] = load4_$B(line + min(first, $EXTENT - 4u));
            #else
            #for f in 4
            block[$e][$f] = load_$B(line + min(first + $f, $EXTENT - 1u) * args.${SIDE}_stride);
            #end
            #end
        }
    #end
    }
    #end
    return block;
}

// A fetched block as one quad for each step of k.
fn by_k_$SIDE(block: mat4x4f) -> mat4x4f {
    #if ALONG_K
    return transpose(block);
    #else
    return block;
    #end
}
