// The part of `work.wgsl` that stores a quad of a result.
#if IN_QUADS
    if is_inside.x { store4_$BINDING((first + row) * $WIDTH + 4u * quad, $VALUE); }
#else
    #for e in 4
    if is_inside[$e] { store_$BINDING((first + row) * $WIDTH + 4u * quad + $e, $VALUE[$e]); }
    #end
#end
