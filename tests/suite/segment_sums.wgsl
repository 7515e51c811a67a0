// Its loop has a barrier, and ends at a value from a read-only binding.
@group(0) @binding(0) var<storage, read> ends: array<u32>;
@group(0) @binding(1) var<storage> values: array<f32>;
@group(0) @binding(2) var<storage, read_write> sums: array<f32>;
var<workgroup> pair: array<f32, 2>;
@compute @workgroup_size(2)
fn main(@builtin(workgroup_id) segment: vec3u, @builtin(local_invocation_index) lane: u32) {
    var sum = 0.0;
    for (var at = ends[segment.x]; at < ends[segment.x + 1u]; at += 2u) {
        pair[lane] = values[at + lane];
        workgroupBarrier();
        sum += pair[0] + pair[1];
        workgroupBarrier();
    }
    sums[segment.x] = sum;
}
