// Moves a fragment of sums to or from the one of ARRAYS, which has FLOATS. The fragment's rows or columns lie `pitch` quads
// apart, from the quad `at` on. Threads reach the array through `quad_in`, `one_in` and `set`.

#if IN_SCALARS
fn quad_in_$ARRAYS(at: u32) -> vec4f {
    return vec4($ARRAYS[4u * at], $ARRAYS[4u * at + 1u], $ARRAYS[4u * at + 2u], $ARRAYS[4u * at + 3u]);
}

fn one_in_$ARRAYS(at: u32, element: u32) -> f32 { return $ARRAYS[4u * at + element]; }

fn set_$ARRAYS(at: u32, quad: vec4f) {
    #for e in 4
    $ARRAYS[4u * at + $e] = quad[$e];
    #end
}
#else
fn quad_in_$ARRAYS(at: u32) -> vec4f { return $ARRAYS[at]; }
fn one_in_$ARRAYS(at: u32, element: u32) -> f32 { return $ARRAYS[at][element]; }
fn set_$ARRAYS(at: u32, quad: vec4f) { $ARRAYS[at] = quad; }
#end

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
#if IN_TILES
fn load_rows_$ARRAYS(at: u32, pitch: u32) -> Tiles_sums {
    let starts = of_each_unit(at);
    var fragment: Tiles_sums;
    #for c in COPIES
    if $c == 0 || is_pair {
        #for i in GRID
        #for j in GRID
        fragment.tile_${c}_${GRID*i+j} = coopLoadT<Tile_sums>(&$ARRAYS[tile_start(starts[$c], pitch, $i, $j)], $PER_QUAD * pitch);
        #end
        #end
    }
    #end
    return fragment;
}

// A unit that gives the address NO_STORE stores nothing. naga fails on an argument of `coopStore` that has no name.
fn store_rows_$ARRAYS(fragment: Tiles_sums, at: u32, pitch: u32) {
    let starts = of_each_unit(at);
    let stride = $PER_QUAD * pitch;
    #for c in COPIES
    if ($c == 0 || is_pair) && starts[$c] != NO_STORE {
        #for i in GRID
        #for j in GRID
        let tile_${i}_$j = fragment.tile_${c}_${GRID*i+j};
        let start_${i}_$j = tile_start(starts[$c], pitch, $i, $j);
        coopStoreT(tile_${i}_$j, &$ARRAYS[start_${i}_$j], stride);
        #end
        #end
    }
    #end
}

fn store_columns_$ARRAYS(fragment: Tiles_sums, at: u32, pitch: u32) {
    let starts = of_each_unit(at);
    let stride = $PER_QUAD * pitch;
    #for c in COPIES
    if $c == 0 || is_pair {
        #for i in GRID
        #for j in GRID
        let tile_${i}_$j = fragment.tile_${c}_${GRID*i+j};
        let start_${i}_$j = tile_start(starts[$c], pitch, $j, $i);
        coopStore(tile_${i}_$j, &$ARRAYS[start_${i}_$j], stride);
        #end
        #end
    }
    #end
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
#end
