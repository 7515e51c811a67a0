// Copies one range to another of the same size. Unlike a copy command, it stays inside a pass.

@group(0) @binding(0) var<storage, read_write> original: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> copy: array<vec4u>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let at = id.y * groups.x * 256u + id.x;
    if at < arrayLength(&copy) { copy[at] = original[at]; }
}
