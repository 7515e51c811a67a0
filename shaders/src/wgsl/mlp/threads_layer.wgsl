// The part of `threads.wgsl` that is repeated for each layer.
#import $ROUND
    {
        #for q in QUADS_EACH
        let quad$q = thread / 16u + 8u * $q;
        let own$q = min(quad$q, 4u * $BLOCKS_OUT - 1u);
        var sums$q = mat4x4f();
        #end
        workgroupBarrier();
        for (var k = 0u; k < $INPUTS + args.zero; k += 4u) {
            #for s in 4
            let rows$s = values[16u * (k + $s) + band];
            #for q in QUADS_EACH
            let weights_${q}_$s = load4_$SCRATCH(4u * ($START + (k + $s) * (4u * $BLOCKS_OUT) + own$q));
            #for e in 4
            sums$q[$e] = fma(rows$s, vec4(weights_${q}_$s[$e]), sums$q[$e]);
            #end
            #end
            #end
        }
    #if HIDDEN
        workgroupBarrier();
        #for q in QUADS_EACH
        var biases$q = load4_$SCRATCH(4u * ($BIAS_START + own$q));
        // This stays a loop, since FXC takes seconds over a copy of the activation for each sum.
        for (var col = 4u * quad$q; col < 4u * quad$q + 4u + args.zero; col++) {
            values[16u * col + band] = select(vec4f(), vec4(
                #for r in 4
                $ROUND(activation_$LAYER($ROUND($ROUND(sums$q[0][$r]) + biases$q.x), min(col, ${OUTPUTS}u - 1u))),
                #end
            ), col < $OUTPUTS);
            sums$q = mat4x4(sums$q[1], sums$q[2], sums$q[3], sums$q[0]);
            biases$q = biases$q.yzwx;
        }
        #end
    #else
        let rows = row + vec4(0u, 1u, 2u, 3u);
        #for q in QUADS_EACH
        #if WIDE
        let at$q = select(vec4(NOWHERE), rows * $OUTPUTS + 4u * quad$q, (rows < vec4(args.rows)) & vec4(4u * quad$q < $OUTPUTS));
        let results$q = transpose(sums$q);
        finish_all(array(at$q.x, at$q.y, at$q.z, at$q.w), array(results$q[0], results$q[1], results$q[2], results$q[3]));
        #else
        for (var col = 4u * quad$q; col < min(4u * quad$q + 4u, ${OUTPUTS}u); col++) {
            let at = select(vec4(NOWHERE), rows * $OUTPUTS + col, rows < vec4(args.rows));
            finish_all(array(at.x, at.y, at.z, at.w), array(sums$q[0].x, sums$q[0].y, sums$q[0].z, sums$q[0].w));
            sums$q = mat4x4(sums$q[1], sums$q[2], sums$q[3], sums$q[0]);
        }
        #end
        #end
    #end
    }
