//! Chains of narrow layers in one kernel, and products of many tiny matrices.

use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_within, counted, on_both_paths, on_matrix_units};

/// Rows repeat after this many, so that the reference is quick.
const DISTINCT: usize = 37;

/// Gives what checks layers of these widths. Every other one has a bias, and they take turns with activations.
fn checker(widths: &[usize], dtype: DType) -> impl Fn() {
    let mut rng = Rng::new(8);
    let x = Dense::random(&[DISTINCT, widths[0]], &mut rng);
    let mut layer = |pair: &[usize]| {
        [
            Dense::random(&[pair[1], pair[0]], &mut rng).map(|it| it / 2.0),
            Dense::random(&[pair[1]], &mut rng),
        ]
    };
    let layers: Vec<_> = widths.windows(2).map(&mut layer).collect();
    let round =
        move |it: f64| if dtype == DType::F16 { torch::f16::from_f64(it).to_f64() } else { it };
    let expected = layers.iter().enumerate().fold(x.clone(), |x, (at, [weight, bias])| {
        let product = x.matmul(&weight.transpose(0, 1)).map(round);
        let sum = if at % 2 == 0 { product.zip(bias, |a, b| round(a + b)) } else { product };
        sum.map(|it| round([1.0 / (1.0 + (-it).exp()), it.max(0.0), it][at % 3]))
    });
    move || {
        let upload = |dense: &Dense| dense.upload().to_dtype(dtype);
        let (x, layers) =
            (upload(&x), layers.iter().map(|it| it.each_ref().map(upload)).collect::<Vec<_>>());
        let x = x.unsqueeze(0).expand([111, DISTINCT, x.size(1)]);
        let actual = scope!(<x> {
            escape!(layers.iter().enumerate().fold(x, |x, (at, [weight, bias])| {
                let sum = if at % 2 == 0 { x.linear(weight) + bias } else { x.linear(weight) };
                [sum.sigmoid(), sum.relu(), sum][at % 3]
            }))
        });
        let error = if dtype == DType::F16 { 8e-3 } else { 2e-5 };
        assert_within("a chain", &actual.to_vec(), &expected.data.repeat(111), error);
    }
}

#[test]
fn chains_of_any_width() {
    on_both_paths(checker(&[3, 64, 17, 40, 5], DType::F32));
    on_both_paths(checker(&[8, 12, 36], DType::F16));
    alone(checker(&[4; 10], DType::F32));
}

#[test]
fn chains_on_matrix_units() {
    on_matrix_units(checker(&[3, 20, 9, 5], DType::F16));
    on_matrix_units(checker(&[20, 16, 20], DType::F16));
}

#[test]
fn what_passes_between_narrow_layers_is_not_stored() {
    alone(|| {
        let layer = |inputs, outputs| nn::Linear::new(inputs, outputs);
        let model =
            nn::Sequential::new().then(layer(8, 64)).then_fn(|x| x.relu()).then(layer(64, 3));
        let arena = |rows: usize| {
            let x = torch::zeros([rows, 8]);
            torch::dry_run(|| torch::no_grad(|| scope!(<x> { escape!(model.forward(x)) })))
                .arena_bytes()
        };
        assert_eq!(arena(50_000), arena(5000));
        // A gradient needs them.
        let x = torch::ones([5000, 8]);
        scope!(<x> { model.forward(x).sum().backward() });
        assert!(model.parameters().iter().all(|it| it.grad().is_some()));
    });
}

#[test]
fn many_tiny_products_are_elementwise_work() {
    let mut rng = Rng::new(9);
    let [a, b] = [&[1100, 2, 3][..], &[1100, 4, 3]].map(|it| Dense::random(it, &mut rng));
    let (expected, slope) = (a.matmul(&b.transpose(1, 2)), b.sum(1).expand(&a.shape));
    alone(|| {
        let [a, b] = [&a, &b].map(Dense::upload);
        let sums = || scope!(<a, b> { escape!((a.matmul(b.transpose(1, 2)) + 1).sum()) });
        assert_eq!(counted(|| drop(sums())).dispatches, 1);
        let (product, [gradient]) = scope!(<a, b> {
            let a = a.with_grad();
            let product = a.matmul(b.transpose(1, 2));
            escape!((product.detach(), torch::autograd::grad(product.sum(), [a])))
        });
        expected.assert_matches("tiny products", &product, 1e-6);
        slope.assert_matches("their gradient", &gradient, 1e-6);
    });
}
