// Adds the outer products of two tiles' rows to a sum. A sum of one tile's columns has ones on the left.
        {
            #include training/block
            if slice < $SLICES {
                var row = slice;
                loop {
                    #for s in 4
                    #for i in TALL
                    #if HAS_LEFT
                    let left_${s}_$i = tiles[$LEFT + (row + $s * $SLICES) * $LEFT_PITCH + min(down + $i * $DOWN, ${LEFT_QUADS}u - 1u)];
                    #else
                    let left_${s}_$i = vec4(1.0f);
                    #end
                    #end
                    #for j in WIDE
                    let right_${s}_$j = tiles[$RIGHT + (row + $s * $SLICES) * $RIGHT_PITCH + min(across + $j * $ACROSS, ${RIGHT_QUADS}u - 1u)];
                    #for i in TALL
                    #for r in LANES
                    sum${SUM}_${i}_${j}_$r = fma(vec4(left_${s}_$i[$r]), right_${s}_$j, sum${SUM}_${i}_${j}_$r);
                    #end
                    #end
                    #end
                    #end
                    row += 4u * $SLICES;
                    if row >= $ROWS + args.zero { break; }
                }
            }
        }
