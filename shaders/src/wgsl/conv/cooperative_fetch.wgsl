// Statements of `cooperative.wgsl` that start a thread's loads of the chunk `wanted`. Channels past the last repeat the last.
        #for n in PARTS
        if $n + 1 == $PARTS || wanted < end_$n().y {
            if $n > 0 && wanted < start_$n().y + $SLICES {
                #for f in FETCHES
                let again$f = pixel_in(slot$f, first_site + args.zero, strip);
                #for p in PHASES
                distance_${f}_$p = distance_in_$n(again$f + vec3u(0, $p / $PHASES_X, $p % $PHASES_X));
                #end
                #end
            }
            let channel = (2u * (wanted - start_$n().y) + octet) * (8u / PHASES);
            let inputs = end_$n().x - start_$n().x;
            real = inputs - min(channel, inputs);
            #if IN_OCTETS
            #for f in FETCHES
            packet$f = raw_$IMAGE((origin_$n() + min(channel, inputs - 8u) + distance_${f}_0) / 8u);
            #end
            #else
            #for c in CHANNELS
            let plane$c = origin_$n() + min(channel + $c, inputs - 1u) * strides_$n().y;
            #for f in FETCHES
            #for p in PHASES
            fetched$f[$c * PHASES + $p] = f16(pixel_of_$n(plane$c + distance_${f}_$p));
            #end
            #end
            #end
            #end
        } else
        #end
        {}
