//! The option `fit`, and `recompute`.

mod random;

use std::time::Duration;

use torch::prelude::*;
use torch::{Device, DeviceOptions, Error};

use crate::fixtures::values;
use crate::support::{Rng, alone, assert_close, assert_says, counted, open};

fn noise(seed: u64, shape: &[usize]) -> Tensor {
    let mut rng = Rng::new(seed);
    torch::tensor(&Vec::from_iter((0..shape.iter().product()).map(|_| rng.unit() as f32)), shape)
}

/// The arena of some work's largest run, and its results.
fn needed<R>(work: impl FnOnce() -> R) -> u64 {
    let plan = torch::dry_run(work).describe();
    let runs =
        plan.lines().filter_map(|line| line.split_once("an arena of ")).map(|(_, sizes)| sizes);
    let total = |sizes: &str| sizes.split(' ').filter_map(|word| word.parse::<u64>().ok()).sum();
    runs.map(total).max().unwrap()
}

fn convolutions(sizes: &[usize]) -> Vec<nn::Conv2d> {
    torch::manual_seed(1);
    sizes
        .windows(2)
        .map(|it| nn::Conv2d::new(it[0], it[1], [3, 3], Conv::default().padding(1)))
        .collect()
}

fn through<'s>(net: &[nn::Conv2d], x: Temp<'s>) -> Temp<'s> {
    net.iter().fold(x, |x, layer| layer.forward(x).relu())
}

#[track_caller]
fn assert_same(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    let [actual, expected] = [actual, expected].map(|it| values(&it.to_dtype(DType::F32)));
    assert_close("with fit", &actual, &expected, tolerance);
}

const LIMIT: u64 = 160 << 10;

#[scoped(fit = LIMIT)]
fn filtered(net: &[nn::Conv2d], image: &Tensor) -> Tensor {
    escape!(through(net, image))
}

#[test]
fn strips_share_their_kernels_and_the_arenas_say_what_was_done() {
    alone(|| {
        let (net, image) = (convolutions(&[3, 16, 16, 1]), noise(0, &[1, 3, 128, 64]));
        let expected = scope!(<image> { escape!(through(&net, image)) });
        let cold = counted(|| assert_same(&filtered(&net, &image), &expected, 1e-5));
        assert!(cold.dispatches >= 24 && cold.pipelines_compiled <= 12, "{cold:?}");
        let warm = counted(|| drop(filtered(&net, &image)));
        assert_eq!((warm.pipelines_compiled, warm.layouts_built), (0, 0));

        let arenas = torch::arenas();
        let arena = arenas.iter().find(|it| it.fit.is_some()).unwrap();
        let fit = arena.fit.as_ref().unwrap();
        assert!(fit.whole_bytes > Some(6 * LIMIT) && fit.added_dispatches >= 21, "{fit:?}");
        assert!(
            (0.01..0.6).contains(&fit.added_work) && arena.slots.iter().any(|it| it.strips >= 8),
            "{arena}"
        );
        assert_says(&arena.to_string(), &["strips"]);
    });
}

#[test]
fn it_works_in_an_encoder_a_job_a_capture_and_a_dry_run() {
    alone(|| {
        let (net, image) = (convolutions(&[3, 16, 16, 1]), noise(0, &[1, 3, 128, 64]));
        let (expected, device) =
            (scope!(<image> { escape!(through(&net, image)) }), Device::current().unwrap());
        assert!(needed(|| filtered(&net, &image)) <= LIMIT);

        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        let recorded = device.record(&mut encoder, || filtered(&net, &image));
        device.wgpu_queue().submit([encoder.finish()]);
        assert_same(&recorded, &expected, 1e-5);

        let mut job = torch::job(|| filtered(&net, &image)).unwrap();
        let finished = std::iter::repeat_with(|| job.advance(Duration::from_millis(1)).unwrap())
            .flatten()
            .next();
        assert_same(&finished.unwrap(), &expected, 1e-5);

        let mut capture =
            torch::capture(&[("image", &image.zeros_like())], |it| [filtered(&net, &it[0])])
                .unwrap();
        assert_same(&capture.replay(&[&image]).unwrap()[0], &expected, 1e-5);
        assert!(needed(|| capture.replay(&[&image]).map(|_| ()).unwrap()) <= LIMIT);
    });
}

#[test]
fn halves_sound_and_all_pairs_are_cut() {
    for options in [DeviceOptions::default(), DeviceOptions::default().portable(true)] {
        open(options).with(|| {
            let net = convolutions(&[8, 16, 16, 8]);
            net.half();
            let layers = [1, 3].map(|dilation| nn::Conv1d::new(16, 16, [5], Conv::default().dilation(dilation).padding(2 * dilation)));
            let image = noise(1, &[1, 8, 96, 64]).to_dtype(DType::F16);
            let (sound, points) = (noise(2, &[1, 16, 6000]), noise(3, &[500, 3]));
            let works: [(&dyn Fn() -> Tensor, f64); 3] = [
                (&|| scope!(<image> { escape!(through(&net, image).mean_dim(1, false)) }), 2e-3),
                (&|| scope!(<sound> { escape!(layers[1].forward(layers[0].forward(sound).tanh()).sum_dim(1, false)) }), 1e-5),
                (&|| scope!(<points> { escape!((points.unsqueeze(1) - points).square().sum_dim(2, false).topk(4, 1, false).0) }), 1e-6),
            ];
            for (work, tolerance) in works {
                let limit = needed(work) / 3;
                assert_same(&scope!(fit = limit, { work() }), &work(), tolerance);
            }
        });
    }
}

#[test]
fn too_small_a_limit_is_refused_with_the_least_and_what_stands_in_the_way() {
    alone(|| {
        let x = noise(0, &[1 << 16]);
        let sum =
            |limit: u64| try_scope!(fit = limit, <x> { escape!(x.cumsum(0).flip(0).exp().mean()) });
        torch::assert_no_leaks(|| {
            let error = sum(1000).unwrap_err();
            let Error::DoesNotFit { least, allowed: 1000, .. } = error else { panic!("{error}") };
            assert_says(&error.to_string(), &[&least.to_string(), "cumsum", "fit/mod.rs"]);
            assert!(least >= 4 << 16 && sum(least).is_ok() && sum(least - 1).is_err());
        });
        let refused = try_scope!(budget = 1000, <x> { escape!(x.exp()) });
        assert_says(&refused.unwrap_err().to_string(), &["over budget", "`fit = BYTES`"]);
    });
}

#[test]
fn work_past_the_devices_limits_is_cut_unasked() {
    let work = || {
        let (net, image) = (convolutions(&[3, 32, 32, 1]), noise(0, &[1, 3, 64, 64]));
        values(&scope!(<image> { escape!(through(&net, image)) }))
    };
    // A layer's result would take 16 bindings.
    let small = open(DeviceOptions::default().portable(true).binding_limit(32 << 10));
    assert_close("cut", &small.with(work), &alone(work), 1e-5);
}

#[test]
fn a_batch_norms_state_moves_once_and_a_fault_in_a_strip_is_raised() {
    alone(|| {
        let (net, images) = (convolutions(&[3, 16, 16, 1]), noise(0, &[2, 3, 64, 64]));
        let state = |limit: u64| {
            let norm = nn::BatchNorm::new(16);
            let y = scope!(fit = limit, <images> {
                escape!(torch::no_grad(|| through(&net[1..], norm.forward(net[0].forward(images)))))
            });
            [y, norm.running_mean.tensor(), norm.running_var.tensor()]
        };
        state(256 << 10).iter().zip(&state(u64::MAX)).for_each(|(a, b)| assert_same(a, b, 1e-5));

        let (table, mut rows) = (noise(1, &[10, 64]), vec![3; 4096]);
        rows[4000] = 10;
        let rows = torch::tensor(&rows, [4096]);
        let sums = scope!(fit = 128 << 10, <rows, table> { escape!(rows.embedding(table).cumsum(1).flip(1).sum_dim(1, false)) });
        assert!(matches!(sums.try_to_vec::<f32>(), Err(Error::Fault(_))));
    });
}

#[test]
fn a_marked_stretch_is_computed_again_with_the_same_random_numbers() {
    alone(|| {
        let (layer, x) = (nn::Linear::new(32, 32), noise(0, &[512, 32]));
        let gradient = |is_marked: bool| {
            torch::manual_seed(5);
            layer.weight.set_grad(None);
            scope!(<x> {
                let block = |x| (0..4).fold(x, |x: Temp, _| (layer.forward(x) * x.rand_like()).sin());
                let step = |x, _| if is_marked { torch::recompute(|| block(x)) } else { block(x) };
                (0..6).fold(x, step).square().sum().backward();
            });
            layer.weight.grad().unwrap()
        };
        assert_same(&gradient(true), &gradient(false), 1e-5);
        assert!(2 * needed(|| gradient(true)) < needed(|| gradient(false)));
        assert!(
            torch::dry_run(|| gradient(true)).arenas()[0].slots.iter().any(|it| it.is_recomputed)
        );
    });
}

#[test]
fn a_plan_grows_no_faster_than_its_network() {
    alone(|| {
        let image = noise(0, &[1, 8, 256, 32]);
        let steps = |layers: usize| {
            let net = convolutions(&vec![8; layers + 1]);
            let plan = torch::dry_run(
                || scope!(fit = 400 << 10, <image> { escape!(through(&net, image).mean()) }),
            )
            .describe();
            plan.lines().filter(|line| line.starts_with("step")).count()
        };
        assert!(steps(40) <= 30 * steps(4), "{} and {}", steps(4), steps(40));
    });
}
