// Joins the softmaxes of a workgroup's bands of LANES threads, in which a thread has one quad of GROUP results.

const BANDS = ${THREADS}u / $LANES;

// Values times weights that are relative to the highest score, and the sum of those weights.
struct Mix {
    quad: vec4f,
    highest: f32,
    total: f32,
}

var<workgroup> band_quads: array<vec4f, $GROUP * $THREADS>;
var<workgroup> band_softmaxes: array<vec2f, $GROUP * BANDS>;

// Every thread of the workgroup must call this. Each of the first GROUP bands gets one of the results.
fn join_bands(own: array<Mix, $GROUP>, thread: u32) -> Mix {
    #for g in GROUP
    band_quads[$g * $THREADS + thread] = own[$g].quad;
    if thread % $LANES == 0u { band_softmaxes[$g * BANDS + thread / $LANES] = vec2(own[$g].highest, own[$g].total); }
    #end
    workgroupBarrier();
    let which = thread / $LANES;
    var joined = Mix(vec4f(), LOWEST, 0.0);
    if which < $GROUP {
        #for b in BANDS
        joined.highest = max(joined.highest, band_softmaxes[which * BANDS + $b].x);
        #end
        for (var band = 0u; band < BANDS + args.zero; band += 4u) {
            #for b in 4
            let softmax$b = band_softmaxes[which * BANDS + band + $b];
            let fade$b = exp(softmax$b.x - joined.highest);
            joined.total += fade$b * softmax$b.y;
            joined.quad += fade$b * band_quads[which * $THREADS + (band + $b) * $LANES + thread % $LANES];
            #end
        }
    }
    return joined;
}
