//! `pooled_layers`.

use torch::DeviceOptions;
use torch::prelude::*;

use super::{Trial, noise};
use crate::support::{Rng, alone, counted};

/// The gates of a squeeze-and-excite block, as `[images, outputs, 1, 1]`.
fn gates<'s>(x: Temp<'s>, [first, bias, second]: &[Tensor; 3], kind: u64, slope: f64) -> Temp<'s> {
    let bias = x.scope().lift(bias);
    if kind.is_multiple_of(2) {
        let layer = |x: Temp<'s>, weight| {
            x.conv2d(x.scope().lift(weight).unsqueeze(2).unsqueeze(3), Conv::default())
        };
        let hidden = layer(x.adaptive_avg_pool2d(1), first) + bias.reshape([-1, 1, 1]);
        return layer(hidden.silu(), second).sigmoid();
    }
    let hidden = (bias + x.flatten(2, 3).sum_dim(2, false).linear(first) * 0.1).leaky_relu(slope);
    (hidden.linear(second) * slope).hardsigmoid().unsqueeze(2).unsqueeze(3)
}

fn weights(data: &mut Rng, [channels, hidden]: [usize; 2], dtype: DType) -> [Tensor; 3] {
    [&[hidden, channels][..], &[hidden], &[channels, hidden]].map(|shape| noise(data, shape, dtype))
}

#[test]
fn a_squeeze_and_excite_block_in_any_spelling() {
    for seed in 0..12 {
        let trial = Trial::of("pooled_layers", DeviceOptions::default().portable(seed % 3 == 0));
        let (dtype, tolerance) = if seed < 8 { (DType::F32, 1e-5) } else { (DType::F16, 4e-3) };
        let program = |rng: &mut Rng, data: &mut Rng| {
            let sizes = [2 + rng.below(150), 2 + rng.below(if seed == 5 { 250 } else { 20 })];
            let side = [7, 2 + rng.below(9), 60][seed as usize % 3];
            let x = noise(data, &[1 + rng.below(3), sizes[0], side, side], dtype);
            let (weights, slope) = (weights(data, sizes, dtype), data.unit());
            vec![scope!(<x> {
                let x = if seed % 5 == 4 { x.flip(1).narrow(3, 1, side - 1) } else { x };
                let gates = gates(x, &weights, seed, slope);
                escape!(match seed % 4 {
                    0 => x * gates,
                    1 => (gates * x).relu() + 1,
                    2 => gates,
                    _ => x * gates + gates,
                })
            })]
        };
        assert!(trial.compare(seed, tolerance, program), "seed {seed}");
    }
}

#[test]
fn it_takes_two_dispatches() {
    alone(|| {
        let (x, weights) =
            (torch::randn([1, 96, 14, 14]), weights(&mut Rng::new(0), [96, 4], DType::F32));
        let block = || drop(scope!(<x> { escape!(x * gates(x, &weights, 0, 0.0)) }));
        assert_eq!(counted(block).dispatches, 2);
    });
}

#[test]
fn a_block_whose_gradient_is_taken_keeps_its_results() {
    let program = |_: &mut Rng, data: &mut Rng| {
        let weights = [[4, 8], [8, 4]].map(|it| Param::new(noise(data, &it, DType::F32)));
        let x = noise(data, &[2, 8, 25], DType::F32);
        scope!(<x> {
            let gates = x.mean_dim(2, false).linear(&weights[0]).relu().linear(&weights[1]).sigmoid();
            (x * gates.unsqueeze(2)).square().mean().backward();
        });
        weights.iter().map(|it| it.grad().unwrap()).collect()
    };
    assert!(!Trial::of("pooled_layers", DeviceOptions::default()).compare(0, 1e-6, program));
}
