//! Halves never turn a model that works into noise.

use torch::Tensor;

use super::*;

/// Checks the first output under `half` against `F32`, to a part in 200 of its largest element. It gives the
/// number of dispatches that each takes.
#[track_caller]
fn assert_works_in_halves(graph: Graph, x: &Tensor) -> [u64; 2] {
    let file = file(graph);
    let models =
        [false, true].map(|half| load_with(&Options::default().half(half), &file).unwrap());
    let [plain, halves] = models.each_ref().map(|model| model.run([("x", x)]).unwrap()[0].clone());
    let largest = plain.abs().max().item::<f64>();
    assert!(largest.is_normal());
    assert_near(&halves, &plain.to_vec(), largest / 200.0);
    models.map(|model| dispatches(|| model.run([("x", x)])))
}

fn scaled(name: &str, dims: &[i64], seed: u32, scale: f32) -> proto::Tensor {
    floats(name, dims, noise(seed).map(|it| it * scale))
}

#[test]
fn steps_between_products_keep_their_range() {
    alone(|| {
        for text in [
            "s = Mul x x; m = ReduceSum s; r = Sqrt m; y = Div x r",
            "a = Div x k; e = Exp a; y = Log e",
        ] {
            assert_works_in_halves(
                graph("x -> y", nodes(text), [floats("k", &[], [20.0])]),
                &(noisy(1, &[4, 8]) * 900),
            );
        }
    });
}

#[test]
fn products_that_would_overflow_are_scaled_or_made_in_f32() {
    alone(|| {
        let layers = "a = MatMul h w; r = Relu a; y = MatMul r u";
        for (first, input, weight) in [
            ("h = Neg x", 1e6, 1.0),
            ("h = Neg x", 1e-7, 1.0),
            ("h = Neg x", 1.0, 1e6),
            ("h = Neg x", 1.0, 1e-7),
            ("h = Tanh x", 9.0, 100.0),
            ("h = Tanh x", 9.0, 9000.0),
        ] {
            let weights = [scaled("w", &[64, 128], 1, weight), scaled("u", &[128, 64], 2, 1.0)];
            assert_works_in_halves(
                graph("x -> y", nodes(&format!("{first}; {layers}")), weights),
                &(noisy(3, &[4, 64]) * input),
            );
        }
    });
}

#[test]
fn products_after_a_norm_need_no_guard() {
    alone(|| {
        let text = "n = LayerNormalization x gain; a = MatMul n w; r = Relu a; b = MatMul r u; y = Add x b";
        let weights = [
            scaled("gain", &[64], 3, 2.0),
            scaled("w", &[64, 128], 1, 0.2),
            scaled("u", &[128, 64], 2, 0.2),
        ];
        let [plain, halves] = assert_works_in_halves(
            graph("x -> y", nodes(text), weights),
            &(noisy(4, &[32, 64]) * 1e5),
        );
        assert_eq!(halves, plain);
    });
}

#[test]
fn integer_sums_are_scaled_before_they_become_halves() {
    alone(|| {
        let mut all = nodes(
            "q s z = DynamicQuantizeLinear x; p = MatMulInteger q w z; both = Mul s k; y = Mul f both",
        );
        all.push(node("f = Cast p").int("to", 1));
        assert_works_in_halves(
            graph("x -> y", all, [bytes("w", &[16, 4]), floats("k", &[], [1e-7])]),
            &(noisy(1, &[2, 16]) + 2),
        );
    });
}

#[test]
fn a_files_own_halves_are_rounded_at_its_casts_and_not_at_each_step() {
    alone(|| {
        let mut all = nodes("s = Mul h h; y = Sqrt s");
        all.push(node("h = Cast x").int("to", 10));
        let y = &load(graph("x -> y", all, []))
            .run([("x", torch::tensor(&[-3000.9f32, 2.0], [2]))])
            .unwrap()[0];
        assert_eq!((y.dtype(), y.to_vec::<f32>()), (torch::DType::F16, vec![3000.0, 2.0]));
    });
}
