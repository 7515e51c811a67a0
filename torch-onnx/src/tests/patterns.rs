//! Spelt-out functions reach the library's own, and give what their steps give.

use torch::Tensor;

use super::*;

fn constants() -> Vec<proto::Tensor> {
    let numbers = [
        ("zero", 0.0),
        ("half", 0.5),
        ("one", 1.0),
        ("two", 2.0),
        ("three", 3.0),
        ("eps", 1e-5),
        ("hidden", f32::MIN),
        ("never", f32::NEG_INFINITY),
        ("pi", std::f32::consts::PI),
    ];
    let others = [("root2", std::f32::consts::SQRT_2), ("cubic", 0.044715), ("gain", 0.797_884_6)];
    let shapes = [ints("split", &[4], &[1, 2, 8, 8]), ints("joined", &[3], &[2, 8, 8])];
    numbers
        .into_iter()
        .chain(others)
        .map(|(name, number)| floats(name, &[], [number]))
        .chain(shapes)
        .collect()
}

fn steps(text: &str) -> Vec<Node> {
    let step = |text: &str| match node(text) {
        mean if mean.op_type == "ReduceMean" => mean.ints("axes", &[-1]),
        turn if turn.op_type == "Transpose" => turn.ints("perm", &[0, 2, 1]),
        other => other,
    };
    text.split(';').map(step).collect()
}

/// The library's ops that compute `y` from `x`, `k` and `v`, and `y` itself.
fn run(text: &str, outputs: &str) -> (Vec<&'static str>, Tensor) {
    let model = load(graph(&format!("x k v -> y {outputs}"), steps(text), constants()));
    let inputs = [("x", 1), ("k", 2), ("v", 3)].map(|(name, seed)| (name, noisy(seed, &[2, 8, 8])));
    let (outputs, profile) = torch::profiler::profile(|| model.run(inputs).unwrap());
    (profile.kernels.iter().flat_map(|kernel| kernel.ops.clone()).collect(), outputs["y"].clone())
}

#[test]
fn activations_and_norms() {
    alone(|| {
        let x = noisy(1, &[2, 8, 8]);
        let ones = torch::ones([8]);
        let root = "m = ReduceMean s; e = Add m eps; r = Sqrt e";
        for (op, text, expected) in [
            ("silu", "s = Sigmoid x; y = Mul x s".to_owned(), x.silu()),
            ("gelu", "a = Div x root2; b = Erf a; c = Add b one; d = Mul x c; y = Mul d half".to_owned(), x.gelu()),
            ("gelu", "h = Mul half x; a = Div x root2; b = Erf a; c = Add one b; y = Mul h c".to_owned(), x.gelu()),
            (
                "gelu_tanh",
                "h = Mul x half; p = Pow x three; c = Mul p cubic; s = Add x c; g = Mul s gain; t = Tanh g; u = Add t one; y = Mul h u".to_owned(),
                x.gelu_tanh(),
            ),
            ("layer_norm", format!("a = ReduceMean x; d = Sub x a; s = Pow d two; {root}; y = Div d r"), x.layer_norm(&ones, 0, 1e-5)),
            ("rms_norm", format!("s = Pow x two; {root}; i = Reciprocal r; y = Mul x i"), x.rms_norm(&ones, 1e-5)),
        ] {
            let (ops, y) = run(&text, "");
            assert_eq!(ops, [op], "{text}");
            assert_near(&y, &expected.to_vec(), 1e-6);
        }
        let (ops, _) =
            run("a = Div x two; b = Erf a; c = Add b one; d = Mul x c; y = Mul d half", "");
        assert!(!ops.contains(&"gelu"));
    });
}

#[test]
fn the_angle_of_the_origin_is_zero() {
    alone(|| {
        let model = load(graph("x k -> y", steps("s = Div k x; y = Atan s"), []));
        let [x, k] = [[0.0f32, 0.0, 2.0], [0.0, 1.0, -2.0]].map(|it| torch::tensor(&it, [3]));
        let quarter = std::f64::consts::FRAC_PI_4;
        assert_near(
            &model.run([("x", x), ("k", k)]).unwrap()[0],
            &[0.0, 2.0 * quarter, -quarter],
            1e-6,
        );
    });
}

#[test]
fn the_angle_of_the_negative_axis_is_pi() {
    alone(|| {
        let text = "s = Div k x; a = Atan s; above = Greater k zero; more = Add a pi; less = Sub a pi; \
                    turned = Where above more less; left = Less x zero; y = Where left turned a";
        let model = load(graph("x k -> y", steps(text), constants()));
        let [x, k] = [[-1.0, -1.0, -1.0, 2.0], [0.0, 1.0, -1.0, 0.0_f64]];
        let inputs = [("x", x), ("k", k)].map(|(name, it)| (name, torch::tensor(&it, [4])));
        assert_near(
            &model.run(inputs).unwrap()[0],
            &[0, 1, 2, 3].map(|at| k[at].atan2(x[at])),
            1e-6,
        );
    });
}

#[test]
fn a_key_that_where_hides_has_no_effect() {
    alone(|| {
        // The first query sees the first key alone, and the second sees none.
        let [keys, values] =
            [[1.0, f32::NAN], [2.0, 6.0]].map(|it| torch::tensor(&it, [1, 2, 1]).expand([1, 2, 4]));
        let mask = torch::tensor(&[1.0f32, 0.0, 0.0, 0.0], [2, 2]);
        for (hide, expected) in [
            ("m = Greater w half; s = Where m a hidden", &[2.0, 4.0][..]),
            ("m = Less w half; s = Where m never a", &[2.0]),
        ] {
            let text =
                format!("t = Transpose k; a = MatMul x t; {hide}; p = Softmax s; y = MatMul p v");
            let model = load(graph("x k v w -> y", steps(&text), constants()));
            let y = model
                .run([("x", &torch::ones([1, 2, 4])), ("k", &keys), ("v", &values), ("w", &mask)])
                .unwrap();
            assert_near(&y[0].select(2, 0).narrow(1, 0, expected.len()), expected, 1e-6);
        }
    });
}

#[test]
fn attention_is_fused_unless_its_weights_are_wanted() {
    alone(|| {
        for middle in [
            "a = MatMul x t; s = Div a two; p = Softmax s",
            "q = Mul x half; u = Mul three t; a = MatMul q u; s = Add v a; p = Softmax s",
            "a = MatMul x t; m = Less v half; s = Where m a hidden; w = Softmax s; n = IsNaN w; p = Where n zero w",
            // As Whisper, BART and Swin are exported: the batch is split for a mask, or for nothing.
            "s = MatMul x t; w = Softmax s; u = Reshape w split; p = Reshape u joined",
            "a = MatMul x t; b = Reshape a split; c = Add b k; s = Reshape c joined; p = Softmax s",
            "a = MatMul x t; d = Add a v; b = Reshape d split; c = Add k b; s = Reshape c joined; p = Softmax s",
        ] {
            let text = format!("t = Transpose k; {middle}; y = MatMul p v");
            let [(fused, y), (apart, expected)] = ["", "p"].map(|wanted| run(&text, wanted));
            assert!(
                fused.contains(&"scaled_dot_product_attention") && !fused.contains(&"softmax"),
                "{text}: {fused:?}"
            );
            assert!(!apart.contains(&"scaled_dot_product_attention"), "{text}: {apart:?}");
            assert_near(&y, &expected.to_vec(), 1e-5);
        }
    });
}

#[test]
fn a_batch_norm_folds_into_its_convolution() {
    alone(|| {
        let vectors = [("b", 1), ("scale", 2), ("shift", 3), ("mean", 4)]
            .map(|(name, seed)| floats(name, &[4], noise(seed)));
        let weights =
            [floats("w", &[4, 2, 3, 3], noise(5)), floats("var", &[4], noise(6).map(f32::abs))];
        let nodes = ["c = Conv x w b", "y = BatchNormalization c scale shift mean var"].map(node);
        let [(folded, y), (apart, expected)] = ["x -> y", "x -> y c"].map(|ports| {
            let model = load(graph(ports, nodes.clone(), [&vectors[..], &weights].concat()));
            (
                model.0.graph.nodes.len(),
                model.run([("x", noisy(7, &[1, 2, 6, 6]))]).unwrap()["y"].clone(),
            )
        });
        assert_eq!((folded, apart), (1, 2));
        assert_near(&y, &expected.to_vec(), 1e-4);
    });
}
