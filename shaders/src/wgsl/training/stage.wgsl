// A stage of `main.wgsl`: a tile times a weight, if it has one, and then elementwise work. A thread has one quad of each
// of ROWS_EACH rows. Two neighbouring threads share their column, so each load serves both.
        {
            let unit = own % 2u + own / (2u * $QUADS) * 2u;
            let column = own / 2u % $QUADS;
            #for i in ROWS_EACH
            var product$i = vec4f();
            #end
        #if HAS_PRODUCT
            // Each round takes STEPS of the weights in hand, and fetches as many: in the last, those of the next product.
            let next = $NEXT_WEIGHT + own / 2u % $NEXT_QUADS;
            #each a in SPARE_STEPS
            #for s in 4
            weights_${a}_$s = fetch4_$SCRATCH(next + ${4*a+s} * $WEIGHT_PITCH);
            #end
            #end
            var left = $LEFT + min(unit, ${UNITS}u - 1u) * $LEFT_PITCH;
            var right = $WEIGHT + column;
            // A thread with no rows only fetches.
            let last = select(0u, left + $DEPTH, unit < $UNITS) + args.zero;
            loop {
                let is_last = left + $STEPS >= last;
                right = select(right + 4u * $STEPS * $WEIGHT_PITCH, next, is_last);
                #for a in STEPS
                #for i in ROWS_EACH
                let terms_${a}_$i = tiles[left + $a + $i * $UNITS * $LEFT_PITCH];
                #end
                #for s in 4
                #for i in ROWS_EACH
                product$i = fma(vec4(terms_${a}_$i[$s]), weights_${a}_$s, product$i);
                #end
                weights_${a}_$s = fetch4_$SCRATCH(right + ${4*a+s} * $WEIGHT_PITCH);
                #end
                #end
                left += $STEPS;
                if is_last { break; }
            }
        #end
        #if WRITES_TILES
            workgroupBarrier();
        #end
            if unit < $UNITS {
                #for i in ROWS_EACH
                work_$STAGE(first, unit + $i * $UNITS, column, product$i);
                #end
            }
        #if WRITES_TILES
            workgroupBarrier();
        #end
        }
