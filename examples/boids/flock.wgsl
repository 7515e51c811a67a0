// The kernels of the flock, which `flock.rs` runs between its tensor ops.

struct Boid { position: vec2f, velocity: vec2f }
struct World { side: i32, weights: vec3f }

@group(0) @binding(0) var<uniform> world: World;
@group(0) @binding(1) var<storage, read> boids: array<Boid>;

// The number of the cell at `corner`, which may lie one cell past the world's edge.
fn cell(corner: vec2i) -> i32 {
    let wrapped = (corner + world.side) % world.side;
    return wrapped.y * world.side + wrapped.x;
}

@group(0) @binding(2) var<storage, read_write> counts: array<atomic<i32>>;
// Each boid's cell, and its number within that.
@group(0) @binding(3) var<storage, read_write> places: array<vec2i>;

@compute @workgroup_size(64)
fn bin(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&boids) { return; }
    let home = cell(vec2i(boids[id.x].position));
    places[id.x] = vec2(home, atomicAdd(&counts[home], 1));
}

// The boids in the order of their cells, and where each cell's end.
@group(0) @binding(4) var<storage, read> sorted: array<Boid>;
@group(0) @binding(5) var<storage, read> ends: array<i32>;
@group(0) @binding(6) var<storage, read_write> forces: array<vec2f>;

@compute @workgroup_size(64)
fn steer(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&boids) { return; }
    let own = boids[id.x];
    let side = f32(world.side);
    var total = 0.0;
    var towards = vec2f();
    var along = vec2f();
    var away = vec2f();
    for (var near = 0; near < 9; near++) {
        let at = cell(vec2i(own.position) + vec2(near % 3, near / 3) - 1);
        for (var row = select(0, ends[max(at - 1, 0)], at > 0); row < ends[at]; row++) {
            let other = sorted[row];
            var offset = other.position - own.position;
            offset -= side * round(offset / side);
            // A neighbour fades out at the edge of sight. The boid itself adds only to the total.
            let weight = max(1.0 - dot(offset, offset), 0.0);
            total += weight;
            towards += weight * offset;
            along += weight * (other.velocity - own.velocity);
            away -= weight * offset / (dot(offset, offset) + 0.05);
        }
    }
    forces[id.x] = mat3x2(towards / total, along / total, away) * world.weights;
}
