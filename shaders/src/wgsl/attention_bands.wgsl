// Joins the softmaxes of a workgroup's bands of LANES threads, in which a thread has one quad of a result.

const BANDS = ${THREADS}u / $LANES;

// Values times weights that are relative to the highest score, and the sum of those weights.
struct Mix {
    quad: vec4f,
    highest: f32,
    total: f32,
}

var<workgroup> band_quads: array<vec4f, $THREADS>;
var<workgroup> band_softmaxes: array<vec2f, BANDS>;

// Every thread must call it. The first QUADS get the result.
fn join_bands(own: Mix, thread: u32) -> Mix {
    band_quads[thread] = own.quad;
    if thread % $LANES == 0u { band_softmaxes[thread / $LANES] = vec2(own.highest, own.total); }
    workgroupBarrier();
    var joined = Mix(vec4f(), LOWEST, 0.0);
    if thread < QUADS {
        #for b in BANDS
        joined.highest = max(joined.highest, band_softmaxes[$b].x);
        #end
        #for b in BANDS
        let fade$b = exp(band_softmaxes[$b].x - joined.highest);
        joined.total += fade$b * band_softmaxes[$b].y;
        joined.quad += fade$b * band_quads[$b * $LANES + thread];
        #end
    }
    return joined;
}
