// The part of `cooperative.wgsl` that is repeated for each layer.

#import subgroup_barrier

    #for n in BLOCKS_OUT
    #for b in BANDS
    var sum_${LAYER}_${b}_$n = no_sums();
    #end
    #for k in BLOCKS_IN
    let weights_${LAYER}_${n}_$k = right_columns_page${SCRATCH}_0($START + 64u * ($n * $BLOCKS_IN + $k), 4u);
    #for b in BANDS
    sum_${LAYER}_${b}_$n = multiply_add(x_${LAYER}_${b}_$k, weights_${LAYER}_${n}_$k, sum_${LAYER}_${b}_$n);
    #end
    #end
    #if HIDDEN
    // Sums are stored by columns, so that a thread needs one bias. Adding the bias also keeps the rounding from being
    // dropped.
    let bias_${LAYER}_$n = f16(load_$SCRATCH(4u * $BIAS_START + 16u * $n + line));
    #for p in PAIRS
    #for t in 2
    store_columns_sums(sum_${LAYER}_${2*p+t}_$n, sums$t, 5u);
    #end
    subgroup_barrier();
    {
        #for t in 2
        #for q in 2
        let x_${t}_$q = vec4f(vec4h(quad_in_sums(sums$t + 5u * line + 2u * side + $q)) + bias_${LAYER}_$n);
        #end
        #end
        #for t in 2
        #for q in 2
        let y_${t}_$q = vec4h(vec4(
            #for e in 4
            activation_$LAYER(x_${t}_$q[$e], min(16u * $n + line, ${OUTPUTS}u - 1u)),
            #end
        ));
        set_halves(halves$t + 6u * line + 2u * side + $q, select(vec4h(), y_${t}_$q, 16u * $n + 16u <= $OUTPUTS || 16u * $n + line < $OUTPUTS));
        #end
        #end
    }
    subgroup_barrier();
    #for t in 2
    let x_${NEXT}_${2*p+t}_$n = left_columns_halves(halves$t, 6u);
    #end
    #end
    #else
    #for b in BANDS
    {
        store_rows_sums(sum_${LAYER}_${b}_$n, sums$b, 5u);
        subgroup_barrier();
        let row = first + 16u * $b + line;
        #for i in ITEMS
        #if WIDE
        let col$i = 4u * (side + 2u * $i);
        let result$i = quad_in_sums(sums$b + 5u * line + col$i / 4u);
        #else
        let col$i = side + 2u * $i;
        let result$i = one_in_sums(sums$b + 5u * line + col$i / 4u, col$i % 4u);
        #end
        #end
        subgroup_barrier();
        finish_all(array(
            #for i in ITEMS
            select(NOWHERE, row * $OUTPUTS + 16u * $n + col$i, row < args.rows && 16u * $n + col$i < $OUTPUTS),
            #end
        ), array(
            #for i in ITEMS
            result$i,
            #end
        ));
    }
    #end
    #end
    #end
