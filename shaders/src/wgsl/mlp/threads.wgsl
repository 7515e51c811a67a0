// A chain of layers for 64 rows. Its values stay in workgroup memory, with a line of 16 quads for each
// column. A thread computes four rows of one or two quads of outputs.

var<workgroup> values: array<vec4f, 64 * 16>;

$INPUT_QUAD
$ACTIVATIONS
@compute @workgroup_size(128)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    let first = workgroup_index(id, groups) * 64u;
    if first >= args.rows { return; }
    let band = thread % 16u;
    let row = first + 4u * band;
    for (var col = thread / 16u * 4u; col < $INPUTS; col += 32u) {
        let block = transpose(mat4x4(input_quad(row, col), input_quad(row + 1u, col), input_quad(row + 2u, col), input_quad(row + 3u, col)));
        #for e in 4
        values[16u * (col + $e) + band] = block[$e];
        #end
    }
$LAYERS
}
