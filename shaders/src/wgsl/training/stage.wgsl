// A stage of `main.wgsl`: a tile times a weight, if it has one, and then elementwise work. A thread has ROWS_EACH rows
// and QUADS_EACH quads of each. Two neighbouring threads share their columns, so each load serves both.
        {
            let unit = own % 2u + own / (2u * $COLUMNS) * 2u;
            let column = own / 2u % $COLUMNS;
            #for i in ROWS_EACH
            #for j in QUADS_EACH
            var product_${i}_$j = vec4f();
            #end
            #end
        #if HAS_PRODUCT
            if unit < $UNITS {
                var left = $LEFT + unit * $LEFT_PITCH;
                let last = left + $DEPTH + args.zero;
                #for j in QUADS_EACH
                var right$j = $WEIGHT + min(column + $j * $COLUMNS, ${QUADS}u - 1u);
                #end
                loop {
                    #for i in ROWS_EACH
                    let terms$i = tiles[left + $i * $UNITS * $LEFT_PITCH];
                    #end
                    #for j in QUADS_EACH
                    #for s in 4
                    let weights_${j}_$s = fetch4_$SCRATCH(right$j + $s * $QUADS);
                    #end
                    right$j += 4u * $QUADS;
                    #end
                    #for s in 4
                    #for i in ROWS_EACH
                    #for j in QUADS_EACH
                    product_${i}_$j = fma(vec4(terms$i[$s]), weights_${j}_$s, product_${i}_$j);
                    #end
                    #end
                    #end
                    left++;
                    if left >= last { break; }
                }
            }
        #end
        #if WRITES_TILES
            workgroupBarrier();
        #end
            #for j in QUADS_EACH
            if unit < $UNITS && column + $j * $COLUMNS < $QUADS {
                #for i in ROWS_EACH
                work_$STAGE(first, unit + $i * $UNITS, column + $j * $COLUMNS, product_${i}_$j);
                #end
            }
            #end
        #if WRITES_TILES
            workgroupBarrier();
        #end
        }
