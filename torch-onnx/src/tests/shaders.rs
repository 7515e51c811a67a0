//! A model as a function for the user's own shader.

use torch::prelude::*;

use super::*;

fn function_of(model: &Model, x: &Tensor) -> torch::Result<torch::ShaderFn> {
    torch::shader_fn("policy", &[("x", x)], |x| [model.run([("x", x[0])]).unwrap()["y"]])
}

#[test]
fn a_shader_computes_each_row_of_a_model() {
    let text = "product = MatMul x w; sum = Add product b; hidden = Relu sum; y = Softmax hidden";
    let weights = [floats("w", &[128, 64], noise(1)), floats("b", &[64], noise(2))];
    let (model, x) = (load(graph("x -> y", nodes(text), weights)), noisy(3, &[3, 128]));
    let shader = function_of(&model, &x).unwrap();
    let source = shader.wgsl(0, 0)
        + "@group(0) @binding(1) var<storage> x: array<array<f32, 128>>;
        @group(0) @binding(2) var<storage, read_write> y: array<array<f32, 64>>;
        @compute @workgroup_size(1)
        fn main(@builtin(global_invocation_id) id: vec3u) { y[id.x] = policy(x[id.x]); }";
    let kernel = torch::Kernel::new("policy", &source).unwrap();
    let [y] = scope!(<x> {
        let call = kernel.on(x.scope()).input("policy_weights", shader.weights());
        escape!(call.input("x", x).output("y", [3, 64]).run([3]))
    });
    let softmax = |row: &[f64]| -> Vec<_> {
        row.iter().map(|it| it.exp() / row.iter().map(|it| it.exp()).sum::<f64>()).collect()
    };
    let expected: Vec<_> = layer_of(&x.to_vec()).chunks(64).flat_map(softmax).collect();
    assert_near(&y, &expected, 1e-5);
}

#[test]
fn a_node_that_mixes_rows_is_named() {
    let across = Node { name: "across".into(), ..node("y = Softmax x").int("axis", 0) };
    let model = load(graph("x -> y", [across], []));
    let message = function_of(&model, &noisy(1, &[3, 3])).unwrap_err().to_string();
    assert!(message.contains("across") && message.contains("mixes rows"), "{message}");
}
