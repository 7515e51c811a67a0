// Statements of `cooperative.wgsl` that load each tap's fragments of a chunk's `weights`, if a subgroup has the registers.
    #if HOLDS_WEIGHTS
    #for y in TAPS_Y
    #for x in TAPS_X
    #for i in BLOCKS_M
    var held_${y}_${x}_$i = left_rows_page${WEIGHTS}_0(weights + $i * BLOCK_WEIGHTS + 64u * ${TAPS_X*y+x}, 4u);
    #end
    #end
    #end
    #end
