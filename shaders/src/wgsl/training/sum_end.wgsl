// Adds up the slices of a sum, and stores it as this workgroup's part.
    {
        #include training/block
        #for i in TALL
        #for j in WIDE
        #for r in LANES
        {
            var total = sum${SUM}_${i}_${j}_$r;
            #if SLICED
            workgroupBarrier();
            tiles[own] = total;
            workgroupBarrier();
            for (var other = 1u; slice == 0u && other < $SLICES + args.zero; other++) { total += tiles[own + other * $BLOCKS]; }
            #end
            let place = vec2(down + $i * $DOWN, across + $j * $ACROSS);
            if slice == 0u && all(place < vec2u($LEFT_QUADS, $RIGHT_QUADS)) {
                store4_$SCRATCH(4u * ($START + part * $ALL_SUMS + (place.x * $LANES + $r) * $RIGHT_QUADS + place.y), total);
            }
        }
        #end
        #end
        #end
    }
