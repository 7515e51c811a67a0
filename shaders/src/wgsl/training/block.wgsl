// A thread's part in a sum over rows: TALL by WIDE quads of the two tiles, in every SLICES-th row.
            let slice = own / $BLOCKS;
            let block = own % $BLOCKS;
            let down = block % $PAIR + block / ($PAIR * $ACROSS) * $PAIR;
            let across = block / $PAIR % $ACROSS;
