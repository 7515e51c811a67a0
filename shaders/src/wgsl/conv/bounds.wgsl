// Where one part of a convolution's images starts and ends: in channels, and in chunks of those.
fn start_$PART() -> vec2u { return $START; }
fn end_$PART() -> vec2u { return $END; }
