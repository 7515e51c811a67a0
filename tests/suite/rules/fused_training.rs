//! `fused_training`.

use std::time::Duration;

use torch::prelude::*;
use torch::{DeviceOptions, FastPath};

use super::{Trial, noise};
use crate::fixtures::values;
use crate::support::{Rng, assert_close};

/// Not a whole number of tiles.
const ROWS: usize = 4101;

fn trial() -> Trial {
    Trial::of("fused_training", DeviceOptions::default())
}

/// The rule keeps its long kernel from FXC.
fn fuses(trial: &Trial) -> bool {
    trial.devices[0].fast_paths().contains(&FastPath::UnrolledLoops)
}

/// A weight and a bias for each layer.
struct Net(Vec<[Param; 2]>);

impl Net {
    fn new(widths: &[usize], data: &mut Rng) -> Self {
        let layer = |it: &[usize]| {
            [&[it[1], it[0]][..], &[it[1]]]
                .map(|shape| Param::new(noise(data, shape, DType::F32) * 0.5))
        };
        Self(widths.windows(2).map(layer).collect())
    }

    fn forward<'s>(&self, x: Temp<'s>, activation: impl Fn(Temp<'s>) -> Temp<'s>) -> Temp<'s> {
        self.0.iter().enumerate().fold(x, |x, (at, [weight, bias])| {
            if at == 0 { x } else { activation(x) }.linear(weight) + bias
        })
    }

    fn gradients(&self) -> impl Iterator<Item = Tensor> {
        self.0.iter().flatten().filter_map(Param::grad)
    }
}

fn activation(x: Temp, kind: u64, slope: f64) -> Temp {
    match kind % 6 {
        0 => x.relu(),
        1 => x.silu(),
        2 => x.leaky_relu(slope),
        3 => (x * slope).sin(),
        4 => x + x.tanh(),
        _ => x.gelu(),
    }
}

/// The loss and every gradient of one step.
fn step(widths: &[usize], rows: usize, kind: u64, data: &mut Rng) -> Vec<Tensor> {
    let (net, slope) = (Net::new(widths, data), data.unit());
    let x = Param::new(noise(data, &[rows, widths[0] + 1], DType::F32));
    // The last row weighs so much that it would show if it were counted twice, or not at all.
    let target = noise(data, &[widths[widths.len() - 1], rows], DType::F32)
        + torch::arange(rows).eq(rows - 1) * 50.0;
    let loss = scope!(<target> {
        let y = net.forward(lift!(x).narrow(1, 1, widths[0]), |x| activation(x, kind, slope));
        let loss = y.mse_loss(target.t(), Reduction::Mean);
        loss.backward();
        escape!(loss.detach())
    });
    net.gradients().chain([loss, x.grad().unwrap()]).collect()
}

#[test]
fn a_step_is_the_same_with_any_widths_and_activation() {
    let trial = trial();
    for seed in 0..5 {
        let program = |rng: &mut Rng, data: &mut Rng| {
            let mut widths: Vec<_> = (0..3 + rng.below(2)).map(|_| 1 + rng.below(18)).collect();
            if seed % 4 == 0 {
                widths[1 + seed as usize / 4] = 1;
            }
            step(&widths, ROWS, seed, data)
        };
        assert_eq!(trial.compare(seed, 1e-4, program), fuses(&trial), "seed {seed}");
    }
}

#[test]
fn every_variant_gives_the_same_over_several_rounds() {
    let [with, without] = trial().devices;
    // A workgroup of the first variant takes two tiles.
    let run =
        || step(&[3, 20, 2], 17_001, 1, &mut Rng::new(0)).iter().map(values).collect::<Vec<_>>();
    let expected = without.with(run);
    let check = || run().iter().zip(&expected).for_each(|(a, b)| assert_close("", a, b, 1e-4));
    with.with(check);
    if !with.is_software() {
        with.tune(check).unwrap();
    }
}

#[test]
fn layers_of_64_store_no_activation_and_give_the_same_bits_each_time() {
    let trial = Trial::of("fused_training", DeviceOptions::default().portable(false));
    let program = |_: &mut Rng, data: &mut Rng| step(&[32, 64, 64, 3], ROWS, 0, data);
    assert_eq!(trial.compare(0, 1e-4, program), fuses(&trial));
    trial.devices[0].with(|| {
        let run = || program(&mut Rng::new(0), &mut Rng::new(0));
        let plan = torch::dry_run(run).describe();
        assert_eq!(!plan.contains(&format!("[{}]", 64 * ROWS)), fuses(&trial), "{plan}");
        let [first, second] = [run(), run()].map(|all| all.iter().map(values).collect::<Vec<_>>());
        assert_eq!(first, second);
    });
}

#[test]
fn a_loss_that_mixes_columns_keeps_a_fused_forward_pass() {
    let trial = trial();
    let program = |_: &mut Rng, data: &mut Rng| {
        let (net, x) = (Net::new(&[8, 16, 12, 5], data), noise(data, &[ROWS, 8], DType::F32));
        let labels: Vec<_> = (0..ROWS).map(|_| data.below(5) as i32).collect();
        let labels = torch::tensor(&labels, [ROWS]);
        let logits = scope!(<x> {
            let logits = net.forward(x, Temp::tanh);
            logits.cross_entropy(&labels, Reduction::Mean).backward();
            escape!(logits.detach())
        });
        net.gradients().chain([logits]).collect()
    };
    assert_eq!(trial.compare(0, 1e-4, program), fuses(&trial));
    let run = || program(&mut Rng::new(0), &mut Rng::new(0));
    let plan = trial.devices[0].with(|| torch::dry_run(run).describe());
    assert_eq!(plan.contains("FusedMlp") && !plan.contains("Tanh"), fuses(&trial), "{plan}");
}

#[test]
fn two_steps_in_one_scope_see_each_other_and_their_predictions_can_escape() {
    let program = |_: &mut Rng, data: &mut Rng| {
        let (net, x) = (Net::new(&[4, 8, 6], data), noise(data, &[3, 1367, 4], DType::F32));
        let mut sgd = optim::Sgd::new(&net.0, 0.5);
        let predictions = scope!(<x> {
            escape!([0, 1].map(|_| {
                let y = net.forward(x * 2, Temp::tanh);
                (y - 1).square().mean().backward();
                sgd.step();
                sgd.zero_grad();
                y.detach()
            }))
        });
        net.0.iter().flatten().map(Param::tensor).chain(predictions).collect()
    };
    let trial = trial();
    assert_eq!(trial.compare(0, 1e-4, program), fuses(&trial));
}

#[test]
fn gradients_of_gradients_and_norms_between_layers_are_the_same() {
    let trial = trial();
    let eikonal = |_: &mut Rng, data: &mut Rng| {
        let (net, x) = (Net::new(&[3, 8, 1], data), noise(data, &[ROWS, 3], DType::F32));
        scope!(<x> {
            let x = x.with_grad();
            let [slope] = torch::autograd::grad(net.forward(x, Temp::tanh).sum(), [x]);
            (slope.square().sum_dim(1, false).sqrt() - 1).square().mean().backward();
        });
        net.gradients().collect()
    };
    assert_eq!(trial.compare(0, 1e-4, eikonal), fuses(&trial));
    // Each centring sums over rows or columns, and feeds that sum back.
    for axis in [0, 1] {
        trial.compare(axis as u64, 1e-4, |_, data| {
            let (net, x) = (Net::new(&[5, 8, 8, 2], data), noise(data, &[ROWS, 5], DType::F32));
            scope!(<x> {
                let y = net.forward(x, |x| (x.tanh() - x.mean_dim(axis, true)).sin());
                (y - 1).square().mean().backward();
            });
            net.gradients().collect()
        });
    }
}

#[test]
fn a_step_is_the_same_in_a_job_and_cut_to_fit() {
    let trial = trial();
    trial.devices[0].with(|| {
        let data = &mut Rng::new(0);
        let (net, x) = (Net::new(&[70, 8, 2], data), noise(data, &[4 * ROWS, 1], DType::F32));
        let gradients = |limit: u64| {
            net.0.iter().flatten().for_each(|it| it.set_grad(None));
            scope!(fit = limit, <x> {
                let features = (x * x.scope().arange(70)).sin();
                net.forward(features, Temp::tanh).square().mean().backward();
            });
            net.gradients().collect::<Vec<_>>()
        };
        let plans = [3 << 20, u64::MAX].map(|limit| torch::dry_run(|| gradients(limit)).describe());
        assert!(
            plans.iter().all(|plan| plan.contains("FusedTraining") == fuses(&trial)),
            "{plans:#?}"
        );
        let mut job = torch::job(|| gradients(u64::MAX)).unwrap();
        let mut slices = std::iter::repeat_with(|| job.advance(Duration::ZERO).unwrap());
        let in_a_job = slices.find_map(|results| results).unwrap();
        for ((a, b), whole) in in_a_job.iter().zip(gradients(3 << 20)).zip(gradients(u64::MAX)) {
            assert_eq!(values(a), values(&whole));
            assert_close("", &values(&b), &values(&whole), 1e-4);
        }
    });
}

/// Rows and columns past the edges are zeros, and an infinity times a zero is NaN.
#[test]
fn a_value_that_is_not_finite_spoils_only_what_depends_on_it() {
    let program = |_: &mut Rng, data: &mut Rng| {
        let (net, x) = (Net::new(&[3, 5], data), noise(data, &[ROWS, 3], DType::F32));
        let scales = torch::tensor(&[1.0, f32::INFINITY, 1.0, 1.0, 1.0], [5]);
        scope!(<x> { (net.forward(x.abs() + 1, |x| x).exp() * &scales).sum().backward() });
        net.gradients().collect()
    };
    let trial = trial();
    assert_eq!(trial.compare(0, 1e-4, program), fuses(&trial));
}
