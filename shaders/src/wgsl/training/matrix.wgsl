// The part of `mlp/weights.wgsl` that copies one weight or vector into scratch, with zeros up to whole quads.
    if own >= $START && own < $END {
        let place = vec2((own - $START) / $QUADS, (own - $START) % $QUADS * 4u);
        var values = vec4f();
        #for e in 4
        if place.x < $HEIGHT && place.y + $e < $WIDTH {
            let at = place.x * $WIDTH + place.y + $e;
            values[$e] = load_$BINDING($ADDRESS);
        }
        #end
        store4_$SCRATCH(4u * own, values);
    }
