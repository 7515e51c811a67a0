//! Random programs on images, with and without gradients, under random limits.

use torch::prelude::*;
use torch::{Error, GridPadding};

use super::{needed, noise};
use crate::fixtures::values;
use crate::support::{Rng, alone, assert_close};

/// What a program needs while it is recorded: its shape comes from `rng`, and its weights are made once.
struct Drawing<'a> {
    rng: Rng,
    weights: &'a mut Vec<Param>,
    next: usize,
}

impl Drawing<'_> {
    fn weight(&mut self, shape: &[usize]) -> Param {
        if self.next == self.weights.len() {
            let fan: usize = shape[1..].iter().product();
            self.weights
                .push(Param::new(noise(self.next as u64, shape) * (2.0 / fan as f64).sqrt()));
        }
        self.next += 1;
        self.weights[self.next - 1].clone()
    }

    /// One layer. It keeps a multiple of four channels, and sides from 6 to 80.
    fn layer<'s>(&mut self, x: Temp<'s>, earlier: &[Temp<'s>]) -> Temp<'s> {
        let [images, channels, height, width] = x.shape()[..] else { unreachable!() };
        let (can_shrink, can_grow) = (height.min(width) >= 14, height.max(width) <= 40);
        let [a, b, c] = [3, 2, 2].map(|most| self.rng.below(most));
        let padded = [Temp::pad_reflect, Temp::pad_replicate, Temp::pad_circular][a];
        let alike = earlier
            .iter()
            .rev()
            .skip(1)
            .find(|it| it.shape()[2..] == x.shape()[2..])
            .copied()
            .unwrap_or(x);
        match self.rng.below(22) {
            0..=3 => {
                let (stride, groups) = (1 + b * usize::from(can_shrink), [1, 1, 2][a]);
                let options = Conv::default()
                    .stride(stride)
                    .dilation(1 + c)
                    .padding(a * (1 + c))
                    .groups(groups);
                x.conv2d(self.weight(&[8, channels / groups, 1 + 2 * a, 1 + 2 * a]), options).tanh()
            }
            4 => padded(x, &[1, 1, 1 + b, 1 - b])
                .conv2d(self.weight(&[4, channels, 3, 3]), Conv::default()),
            5 => x.pad(&[a, b, 3 * c, a], 0.5).sin(),
            6 => padded(x, &[0, 0, 1 + 2 * b, 2 + c]),
            7 if can_grow => {
                let options = Conv::default().stride(2).padding(a.min(1));
                x.conv_transpose2d(self.weight(&[channels, 4, 2 + a, 2 + a]), options)
            }
            8 if can_shrink => x.max_pool2d(Window::new(2 + b).stride(2).padding(b * c)),
            9 => x.avg_pool2d(Window::new(3).stride(1).padding(1)),
            10 if can_grow => {
                let grown = x.upsample_nearest2d([2 * height, 2 * width]);
                grown.conv2d(self.weight(&[4, channels, 3, 3]), Conv::default().padding(1))
            }
            11 if can_grow => x.upsample_bilinear2d([height + 7 * a + 1, 2 * width], b == 0),
            12 if channels <= 16 => torch::cat(&[x, alike], 1),
            13 if can_grow => torch::cat(&[x, x.flip(2).cos()], 2 + b),
            14 if can_grow && channels.is_multiple_of(16) => x.pixel_shuffle(2),
            15 if can_shrink && channels <= 8 && (height | width).is_multiple_of(2) => {
                x.pixel_unshuffle(2)
            }
            16 => x.group_norm(
                channels / [1, 2, 4][a],
                self.weight(&[channels]),
                self.weight(&[channels]),
                1e-3,
            ),
            17 => x - x.mean_dim([0, 1, 2][a], true) * x.max_dim(2 + b, true).sigmoid(),
            18 => {
                x.permute([0, 2, 3, 1])
                    .linear(self.weight(&[16, channels]))
                    .softmax(3)
                    .permute([0, 3, 1, 2])
                    * 8.0
            }
            19 => x * (x.rand_like() + 0.5) + alike.narrow(1, 0, 1),
            20 => {
                let grid = x.narrow(1, 0, 2).permute([0, 2, 3, 1]).sin();
                alike
                    .detach()
                    .grid_sample(grid.detach(), GridPadding::Border, false)
                    .narrow(1, 0, 1)
                    + x
            }
            21 if channels <= 8 => {
                let rows = x.permute([0, 3, 2, 1]).reshape([images, width, height, channels]);
                let options = if b == 0 { Attention::causal() } else { Attention::default() };
                let options = if b == 0 && height % 2 == 0 { options.window(5) } else { options };
                rows.scaled_dot_product_attention(rows.cos(), rows, options).permute([0, 3, 2, 1])
            }
            _ => (x.cumsum(1) * 0.5).tanh(),
        }
    }
}

/// The results of the program `seed` within a limit, and the gradients of its weights if it `learns`.
fn run(
    seed: u64,
    learns: bool,
    weights: &mut Vec<Param>,
    limit: u64,
) -> torch::Result<Vec<Tensor>> {
    let mut drawing = Drawing { rng: Rng::new(seed), weights, next: 0 };
    let [images, height, width, layers] = [3, 16, 12, 5].map(|most| drawing.rng.below(most));
    let x = noise(seed, &[1 + images, 4, 24 + height, 12 + width]);
    torch::manual_seed(seed);
    drawing.weights.iter().for_each(|it| it.set_grad(None));
    let mut results = try_scope!(fit = limit, <x> {
        let mut all = vec![x];
        for _ in 0..3 + layers {
            all.push(drawing.layer(all[all.len() - 1], &all));
        }
        let last = all[all.len() - 1];
        if learns {
            (last * &drawing.weight(&[1])).square().mean().backward();
        }
        vec![escape!(last.detach().mean_dim(1, false)), escape!(all[2].detach().sum_dim(2, false).max())]
    })?;
    results.extend(drawing.weights.iter().filter_map(Param::grad));
    Ok(results)
}

fn programs_keep_their_values_within_any_limit_that_they_take(
    seeds: std::ops::Range<u64>,
    learns: bool,
) {
    let (mut cut, mut tried) = (0, 0);
    for seed in seeds {
        alone(|| {
            let mut weights = Vec::new();
            let expected = run(seed, learns, &mut weights, u64::MAX).unwrap();
            let whole = needed(|| run(seed, learns, &mut weights, u64::MAX));
            let limit = whole * (15 + Rng::new(seed).below(70) as u64) / 100;
            let limit = match torch::dry_run(|| run(seed, learns, &mut weights, limit)).split().0 {
                Err(Error::DoesNotFit { least, allowed, .. })
                    if allowed == limit && least > limit =>
                {
                    least
                }
                outcome => outcome.map(|_| limit).unwrap(),
            };
            assert!(
                needed(|| run(seed, learns, &mut weights, limit).unwrap()) <= limit,
                "seed {seed}"
            );
            let actual = run(seed, learns, &mut weights, limit).unwrap();
            assert_eq!(actual.len(), expected.len());
            for (actual, expected) in actual.iter().zip(&expected) {
                assert_close(&format!("seed {seed}"), &values(actual), &values(expected), 2e-4);
            }
            (cut, tried) = (cut + u32::from(4 * limit <= 3 * whole), tried + 1);
        });
    }
    assert!(2 * cut > tried, "only {cut} of {tried} programs became much smaller");
}

#[test]
fn forwards() {
    programs_keep_their_values_within_any_limit_that_they_take(0..cases(20), false);
}

#[test]
fn with_gradients() {
    programs_keep_their_values_within_any_limit_that_they_take(1000..1000 + cases(8), true);
}

fn cases(usually: u64) -> u64 {
    std::env::var("PROPTEST_CASES").map_or(usually, |it| it.parse().unwrap())
}
