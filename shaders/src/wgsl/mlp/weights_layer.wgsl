// The part of `weights.wgsl` that is repeated for each layer. The weight is in fragments of 16 outputs by 16 inputs, or
// else has a row for each input.
    if own >= $START && own < $END {
        let quad = own - $START;
        var values = vec4f();
        #for e in 4
        if own < $BIAS_START {
            #if IN_FRAGMENTS
            let place = vec2(quad / 64u % $BLOCKS_IN * 16u + quad % 4u * 4u + $e, quad / 64u / $BLOCKS_IN * 16u + quad % 64u / 4u);
            #else
            let place = vec2(quad / (4u * $BLOCKS_OUT), quad % (4u * $BLOCKS_OUT) * 4u + $e);
            #end
            let at = place.x * $OUTPUTS + place.y;
            if all(place < vec2u($INPUTS, $OUTPUTS)) { values[$e] = load_$WEIGHT($WEIGHT_ADDRESS); }
        }
        #if HAS_BIAS
        else {
            let at = 4u * (own - $BIAS_START) + $e;
            if at < $OUTPUTS { values[$e] = load_$BIAS($BIAS_ADDRESS); }
        }
        #end
        #end
        store4_$SCRATCH(4u * own, values);
    }
