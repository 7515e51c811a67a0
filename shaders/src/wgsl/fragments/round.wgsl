// Statements that give a thread its `products` for one `round` of `results.wgsl`, from the fragments `sum_0`, `sum_1` and so on.
        var products: array<$ITEM, $TOGETHER * $EACH>;
        #for p in PER_ROUND
        #for r in ROUNDS
        if $ROUNDS == 1 || round == $r { store_${RESULTS_BY}_results(sum_${PER_ROUND*r+p}, 64u * subgroup, 4u); }
        #end
        exchange_barrier();
        if slice == $p % $SLICES {
            #for e in EACH
            products[$p / $SLICES * $EACH + $e] = collected(unit, place_in_fragment(lane, $e));
            #end
        }
        exchange_barrier();
        #end
