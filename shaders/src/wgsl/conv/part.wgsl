// Addresses a part of a convolution's images. The part's growth is how often its height and its width are doubled.
fn origin_$PART() -> u32 { return args.a$OFFSET; }
fn strides_$PART() -> vec4u { return vec4($STRIDES); }
fn growth_$PART() -> vec2u { return vec2u($GROWTH); }
fn pixel_of_$PART(at: u32) -> f32 { return load_$IMAGE(at); }
