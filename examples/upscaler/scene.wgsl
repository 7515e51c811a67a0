// Balls on a chequered floor, traced for a camera that circles them. The instance's number is the frame's.

struct Pixel {
    @builtin(position) position: vec4f,
    @location(0) at: vec2f,
    @location(1) @interpolate(flat, either) frame: u32,
}

struct GBuffer {
    @location(0) color: vec4f,
    // The normal's x, where in its pixel the sample lies, and the normal's z.
    @location(1) normal: vec4f,
    // How far the point has come since the last frame, where the screen is 2 wide and 2 high.
    @location(2) motion: vec2f,
    // 1 where the colour changes by itself, so that history is of little use.
    @location(3) reactive: f32,
    @builtin(frag_depth) depth: f32,
}

const VIEW = vec2(0.8, 0.45);

@vertex
fn cover(@builtin(vertex_index) corner: u32, @builtin(instance_index) frame: u32) -> Pixel {
    let at = vec2f(vec2(corner & 1u, corner >> 1u)) * 4.0 - 1.0;
    return Pixel(vec4(at, 0.0, 1.0), vec2(at.x, -at.y), frame);
}

// Right, down, forwards, and where it is.
fn camera(frame: f32) -> mat4x3f {
    let angle = 0.004 * frame;
    let eye = vec3(6.0 * sin(angle), 2.0, 6.0 * cos(angle));
    let forwards = normalize(vec3(0.0, 0.6, 0.0) - eye);
    let right = normalize(cross(forwards, vec3(0.0, 1.0, 0.0)));
    return mat4x3(right, cross(forwards, right), forwards, eye);
}

@fragment
fn trace(pixel: Pixel) -> GBuffer {
    let frame = f32(pixel.frame);
    let jitter = fract(f32(pixel.frame % 16u) * vec2(0.7548777, 0.5698403)) - 0.5;
    let at = pixel.at + jitter * fwidth(pixel.at);
    let now = camera(frame);
    let ray = normalize(now * vec4(at * VIEW, 1.0, 0.0));

    var distance = 100.0;
    var normal = -ray;
    var color = vec3(0.3, 0.5, 0.9);
    var reactive = 0.0;
    if ray.y < -0.05 {
        distance = -now[3].y / ray.y;
        normal = vec3(0.0, 1.0, 0.0);
        let cell = floor((now[3] + distance * ray).xz);
        color = vec3(0.15 + 1.4 * fract(0.5 * (cell.x + cell.y)));
    }
    for (var ball = 0; ball < 3; ball++) {
        let centre = vec3(2.2 * f32(ball - 1), 0.9, 0.0) - now[3];
        let along = dot(centre, ray);
        let inside = 0.81 - dot(centre, centre) + along * along;
        if inside > 0.0 && along - sqrt(inside) < distance {
            distance = along - sqrt(inside);
            normal = normalize(distance * ray - centre);
            reactive = f32(ball == 1);
            color = vec3(0.9, 0.2 + 0.3 * f32(ball), 0.1 + reactive * (0.4 + 0.4 * sin(0.1 * frame)));
        }
    }

    let before = camera(frame - 1.0);
    let seen = (now[3] + distance * ray - before[3]) * before;
    let light = 0.3 + 0.7 * max(dot(normal, vec3(0.48, 0.8, 0.36)), 0.0);
    return GBuffer(vec4(color * light, 1.0), vec4(0.5 * normal.x + 0.5, jitter + 0.5, 0.5 * normal.z + 0.5), at - seen.xy / seen.z / VIEW, reactive, 1.0 / distance);
}
