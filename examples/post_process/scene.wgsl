// A ring of balls that turns over a chequered floor. The instance's number is the frame's.

struct Pixel {
    @builtin(position) position: vec4f,
    @location(0) clip: vec2f,
    @location(1) time: f32,
}

@vertex
fn cover(@builtin(vertex_index) corner: u32, @builtin(instance_index) frame: u32) -> Pixel {
    let clip = vec2f(vec2(corner & 1u, corner >> 1u)) * 4.0 - 1.0;
    return Pixel(vec4(clip, 0.0, 1.0), clip, f32(frame) / 60.0);
}

@fragment
fn trace(pixel: Pixel) -> @location(0) vec4f {
    let aspect = abs(dpdy(pixel.clip.y) / dpdx(pixel.clip.x));
    let eye = vec3(0.0, 2.2, -6.0);
    let ray = normalize(vec3(pixel.clip.x * aspect, pixel.clip.y - 0.45, 1.8));
    var color = mix(vec3(0.8, 0.85, 0.9), vec3(0.3, 0.5, 0.9), saturate(3.0 * ray.y));
    var nearest = 1e6;
    if ray.y < 0.0 {
        nearest = -eye.y / ray.y;
        let tile = vec2i(floor((eye + ray * nearest).xz * 0.7));
        let ground = select(vec3(0.75, 0.7, 0.6), vec3(0.3, 0.4, 0.3), ((tile.x ^ tile.y) & 1) == 0);
        color = mix(color, ground, exp(-0.004 * nearest * nearest));
    }
    for (var ball = 0.0; ball < 6.0; ball += 1.0) {
        let angle = 0.5 * pixel.time + 1.0472 * ball;
        let centre = vec3(2.2 * cos(angle), 0.8 + 0.6 * abs(sin(2.0 * pixel.time + ball)), 2.2 * sin(angle));
        let along = dot(centre - eye, ray);
        let miss = distance(eye + ray * along, centre);
        let hit = along - sqrt(max(0.64 - miss * miss, 0.0));
        if miss < 0.8 && hit < nearest {
            nearest = hit;
            let light = saturate(dot(normalize(eye + ray * hit - centre), vec3(-0.5, 0.7, -0.5)));
            color = (0.2 + 0.8 * light) * (0.5 + 0.45 * cos(1.0472 * ball + vec3(0.0, 2.1, 4.2)));
        }
    }
    return vec4(color, 1.0);
}
