//! A capture's replays do what calls of its function would.

use std::time::Duration;

use torch::prelude::*;
use torch::profiler::profile;
use torch::{Capture, Device, Error};

use crate::support::{alone, assert_says, counted};

fn bits(tensor: &Tensor) -> Vec<u32> {
    tensor.to_vec::<f32>().into_iter().map(f32::to_bits).collect()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: torch::Result<T>, parts: &[&str]) {
    match outcome {
        Err(error @ Error::Capture { .. }) => assert_says(&error.to_string(), parts),
        other => panic!("expected `Error::Capture`, not {other:?}"),
    }
}

struct Trainer {
    layers: [nn::Linear; 2],
    adam: optim::Adam,
    clears_first: bool,
}

impl Trainer {
    fn new(clears_first: bool) -> Self {
        torch::manual_seed(5);
        let layers = [nn::Linear::new(6, 20), nn::Linear::new(20, 3)];
        Self { adam: optim::Adam::new(&layers, 0.01), layers, clears_first }
    }

    #[scoped]
    fn step(&mut self, x: &Tensor, y: &Tensor) -> Tensor {
        if self.clears_first {
            self.adam.zero_grad();
        }
        let hidden = self.layers[0].forward(x).relu().dropout(0.25, true);
        let loss = (self.layers[1].forward(hidden) - y + torch::randn([3]) * 0.1).square().mean();
        loss.backward();
        optim::clip_grad_norm(&self.layers, 1.0);
        self.adam.step();
        if !self.clears_first {
            self.adam.zero_grad();
        }
        escape!(loss)
    }

    fn capture(&mut self) -> Capture {
        let [x, y] = batch(0);
        torch::capture(&[("x", &x), ("y", &y)], |inputs| [self.step(&inputs[0], &inputs[1])])
            .unwrap()
    }

    fn state(&self) -> (Vec<Vec<u32>>, u64) {
        let params = [self.layers.parameters(), self.adam.parameters()].concat();
        let tensors = params.iter().flat_map(|it| [Some(it.tensor()), it.grad()]).flatten();
        (tensors.map(|it| bits(&it)).collect(), torch::get_rng_state())
    }
}

fn batch(step: usize) -> [Tensor; 2] {
    [6, 3].map(|cols| {
        let values: Vec<_> = (0..24 * cols).map(|at| ((at * (step + 3)) as f32).sin()).collect();
        Tensor::from_slice(&values, [24, cols])
    })
}

fn finish<R>(mut job: torch::Job<R>) -> R {
    std::iter::repeat_with(|| job.advance(Duration::ZERO).unwrap()).flatten().next().unwrap()
}

#[test]
fn a_training_step_has_the_same_bits_on_the_queue_in_an_encoder_and_as_a_job() {
    type Route = fn(&mut dyn FnMut() -> Tensor) -> Tensor;
    let routes: [Route; 3] = [
        |replay| replay(),
        |replay| {
            let device = Device::current().unwrap();
            let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
            let loss = device.record(&mut encoder, replay);
            device.wgpu_queue().submit([encoder.finish()]);
            loss
        },
        |replay| finish(torch::job(replay).unwrap()),
    ];
    alone(|| {
        for clears_first in [false, true] {
            let mut plain = Trainer::new(clears_first);
            let losses: Vec<_> =
                (0..6).map(batch).map(|[x, y]| bits(&plain.step(&x, &y))).collect();
            let expected = plain.state();
            for route in routes {
                let mut trainer = Trainer::new(clears_first);
                let before = trainer.state();
                let mut step = trainer.capture();
                assert_eq!(trainer.state(), before);
                // Two at a time, so that one follows another that has not reached the queue.
                for pair in 0..3 {
                    let mut once = |[x, y]: [Tensor; 2]| step.replay(&[&x, &y]).unwrap()[0].clone();
                    let both = route(&mut || {
                        torch::stack(&[0, 1].map(|at| once(batch(2 * pair + at))), 0)
                    });
                    assert_eq!(bits(&both), losses[2 * pair..][..2].concat());
                }
                assert_eq!(trainer.state(), expected);
            }
        }
    });
}

#[test]
fn a_warm_replay_makes_no_buffer_and_plans_nothing() {
    alone(|| {
        let ([x, y], mut step) = (batch(1), Trainer::new(true).capture());
        let mut replay = || _ = step.replay(&[&x, &y]).unwrap();
        assert_eq!(counted(&mut replay).pipelines_compiled, 0);
        replay();
        let before = torch::memory_stats();
        let work = counted(|| (0..20).for_each(|_| replay()));
        let after = torch::memory_stats();
        assert_eq!((work.submits, work.plans_built, work.layouts_built), (20, 0, 0));
        assert_eq!(
            (after.device_allocs, after.active_bytes),
            (before.device_allocs, before.active_bytes)
        );
    });
}

#[test]
fn clones_keep_their_values_and_writes_between_replays_are_seen() {
    alone(|| {
        let (total, gain) = (Param::buffer(torch::zeros([2])), Param::new(torch::ones([2])));
        let one = torch::ones([2]);
        let mut add = torch::capture(&[("a", &one), ("b", &one)], |inputs| {
            total.assign(&inputs[0] * gain.tensor() + &inputs[1] + total.tensor());
            [total.tensor() * &one]
        })
        .unwrap();
        // Both inputs and a constant are one tensor.
        let first = add.replay(&[&one, &one]).unwrap()[0].clone();
        let saved = total.tensor();
        gain.assign(10.0);
        assert_eq!(add.replay(&[&first, &saved]).unwrap()[0].to_vec::<f32>(), [24.0; 2]);
        assert_eq!([first, saved].map(|it| it.to_vec::<f32>()), [[2.0; 2]; 2]);
        total.assign_at(0, 1, 0.0);
        assert_eq!(add.replay(&[&one, &one]).unwrap()[0].to_vec::<f32>(), [35.0, 11.0]);
    });
}

#[test]
fn state_that_cannot_be_written_in_place_and_scopes_that_run_apart_advance_too() {
    alone(|| {
        let ring = Param::buffer(torch::arange(3.0));
        let mut turn = torch::capture(&[], |_| {
            let raised = try_scope!({ escape!(lift!(ring) + 10) }).unwrap();
            try_scope!(<raised> { ring.assign(lift!(ring).flip(0) + raised * 0.0 + 1) }).unwrap();
            [raised]
        })
        .unwrap();
        for round in 0..5u8 {
            let [low, middle, high] = [10.0, 11.0, 12.0].map(|it| it + f32::from(round));
            let expected = if round % 2 == 0 { [low, middle, high] } else { [high, middle, low] };
            assert_eq!(turn.replay(&[]).unwrap()[0].to_vec::<f32>(), expected);
        }
    });
}

#[test]
fn another_thread_never_sees_its_clone_of_a_parameter_change() {
    alone(|| {
        let count = Param::buffer(torch::zeros([1]));
        let mut step = torch::capture(&[], |_| (count.assign(count.tensor() + 1), None).1).unwrap();
        std::thread::scope(|threads| {
            let replays =
                threads.spawn(move || (0..300).for_each(|_| _ = step.replay(&[]).unwrap()));
            while !replays.is_finished() {
                let seen = count.tensor();
                assert_eq!(seen.item::<f32>(), seen.item::<f32>());
            }
        });
        assert_eq!(count.tensor().item::<f32>(), 300.0);
    });
}

#[test]
fn wrong_inputs_are_named_and_change_nothing() {
    alone(|| {
        let mut trainer = Trainer::new(false);
        let (mut step, before, [x, y]) = (trainer.capture(), trainer.state(), batch(0));
        assert_refused(step.replay(&[&x, &x]), &["\"y\" must be f32[24, 3], not f32[24, 6]"]);
        assert_refused(step.replay(&[&x.to_dtype(DType::F16), &y]), &["\"x\"", "not f16"]);
        assert_refused(step.replay(&[&x]), &["[\"x\", \"y\"]", "given 1"]);
        let [elsewhere, _] = alone(|| batch(0));
        assert_refused(step.replay(&[&elsewhere, &y]), &["\"x\" is on device"]);

        let weight = &trainer.layers.parameters()[2];
        weight.set_grad(Some(torch::ones(weight.shape())));
        assert_refused(step.replay(&[&x, &y]), &["had no gradient when it was captured"]);
        weight.set_grad(None);
        assert_eq!(trainer.state(), before);
        assert!(step.replay(&[&x, &y]).is_ok());
    });
}

#[test]
fn what_a_replay_could_not_repeat_is_refused() {
    alone(|| {
        let (x, mut outside, mut leaked) = (torch::ones([2]), torch::ones([2]), None);
        let mut inner = torch::capture(&[], |_| None).unwrap();
        torch::capture(&[("x", &x)], |inputs| {
            assert_refused(inputs[0].exp().try_to_vec::<f32>(), &["a read"]);
            assert_refused(x.try_to_vec::<f32>(), &["a read"]);
            assert_refused(x.export().map(drop), &["to or from the engine"]);
            assert_refused(torch::job(|| x.exp()), &["only scopes"]);
            assert_refused(torch::capture(&[], |_| None), &["inside another"]);
            assert_refused(inner.replay(&[]), &["inside another"]);
            leaked = Some(inputs[0].exp());
            None
        })
        .unwrap();
        assert_refused(try_scope!({ escape!(lift!(leaked.unwrap()) + 1) }), &["has no value"]);
        let written = torch::capture(&[], |_| (outside.assign(5.0), None).1);
        assert_refused(written, &["capture.rs", "Param::buffer"]);
        assert_eq!(outside.to_vec::<f32>(), [1.0; 2]);
    });
}

#[test]
fn a_replay_shows_in_profiles_and_budgets() {
    alone(|| {
        let x = torch::ones([64, 64]);
        let mut cube =
            torch::capture(&[("x", &x)], |it| [it[0].matmul(&it[0]).matmul(&it[0])]).unwrap();
        assert_eq!(cube.arena_bytes(), 4 * 64 * 64);
        let (_, profile) = profile(|| {
            profile_span!("cube");
            cube.replay(&[&x]).map(drop)
        });
        let kernels = profile.kernels.iter().map(|it| (&*it.name, it.span.is_some()));
        assert_eq!(kernels.collect::<Vec<_>>(), [("matmul", cfg!(feature = "profiler")); 2]);
        let outcome = scope!(budget = 1000, { cube.replay(&[&x]).map(drop) });
        assert!(matches!(outcome, Err(Error::OverBudget { needed: 32_768, .. })), "{outcome:?}");
    });
}

#[test]
fn a_result_that_was_read_last_time_is_read_in_the_replays_own_submit() {
    alone(|| {
        let x = torch::zeros([3]);
        let mut capture = torch::capture(&[("x", &x)], |it| [&it[0] + 1, &it[0] * 2]).unwrap();
        let inputs = [1.0, 2.0, 3.0, 4.0, 5.0].map(|it| torch::full([3], it));
        torch::synchronize();
        let submits =
            [(0, true), (1, true), (2, true), (3, false), (4, true)].map(|(at, reads)| {
                let work = counted(|| {
                    let results = capture.replay(&[&inputs[at]]).unwrap();
                    if reads {
                        assert_eq!(results[1].to_vec::<f32>(), [2.0 * (at + 1) as f32; 3]);
                    }
                });
                work.submits
            });
        assert_eq!(submits, [2, 1, 1, 1, 2]);
    });
}

#[test]
fn a_replay_follows_a_setting_bit_for_bit() {
    alone(|| {
        let (rate, x) = (torch::Setting::new("the rate", 1.0), torch::randn([5]));
        let call =
            |x: &Tensor| scope!(<x> { escape!(x * rate.lift(x.scope(), |it| 1.0 - it / 3.0)) });
        let mut capture = torch::capture(&[("x", &x)], |inputs| [call(&inputs[0])]).unwrap();
        for value in [0.25, -7.0, 1e-3] {
            rate.set(value);
            let expected = bits(&(&x * (1.0 - value / 3.0)));
            assert_eq!(bits(&capture.replay(&[&x]).unwrap()[0]), expected);
            assert_eq!(bits(&call(&x)), expected);
        }

        // A function that sets it first does so at each call.
        let mut own = torch::capture(&[("x", &x)], |inputs| {
            rate.set(6.0);
            [call(&inputs[0]) * rate.get()]
        })
        .unwrap();
        rate.set(0.0);
        assert_eq!(bits(&own.replay(&[&x]).unwrap()[0]), bits(&(&x * -6.0)));
    });
}

#[test]
fn a_replay_names_what_has_changed_on_the_host() {
    const SOURCE: &str = "@group(0) @binding(0) var<storage, read_write> x: array<f32>;
        @compute @workgroup_size(1) fn main() { x[0] += 1.0; }";
    alone(|| {
        let (switch, kernel) =
            (torch::Setting::new("the switch", 1.0), torch::Kernel::new("bump", SOURCE).unwrap());
        let (weight, mut plain) = (Param::new(torch::ones([2])), torch::ones([2]));
        let capture = |plain: &Tensor| {
            let step = |_: &[Tensor]| {
                let copy = plain.clone();
                [scope!(<copy> {
                    let [x] = kernel.on(copy.scope()).update("x", copy).run([1]);
                    let loss = (x * &weight * switch.get()).sum();
                    loss.backward();
                    weight.set_grad(None);
                    escape!(loss.detach())
                })]
            };
            let mut capture = torch::capture(&[], step).unwrap();
            capture.replay(&[]).unwrap();
            capture
        };

        let mut step = capture(&plain);
        switch.set(0.0);
        assert_refused(step.replay(&[]), &["the switch has changed"]);
        switch.set(1.0);
        weight.set_requires_grad(false);
        assert_refused(step.replay(&[]), &["requires_grad", "true"]);
        weight.set_requires_grad(true);
        assert_refused(torch::no_grad(|| step.replay(&[])), &["no_grad"]);
        assert_refused(torch::autocast(true, || step.replay(&[])), &["autocast"]);
        // Neither a clone nor a rehearsal changes the tensor that it uses.
        plain.clone().assign(5.0);
        drop(torch::dry_run(|| plain.assign(5.0)));
        assert_eq!(step.replay(&[]).unwrap()[0].item::<f32>(), 3.0);

        let _backup = plain.clone();
        plain.assign_at(0, 1, 2.0);
        assert_refused(step.replay(&[]), &["assigned", &format!("{}:{}", file!(), line!() - 1)]);

        let mut step = capture(&plain);
        kernel.reload(&SOURCE.replace("1.0", "2.0")).unwrap();
        assert_refused(step.replay(&[]), &["\"bump\" was reloaded"]);
        assert_eq!(capture(&plain).replay(&[]).unwrap()[0].item::<f32>(), 5.0);

        // Without gradients, it does not matter what learns.
        let mut infer = torch::capture(&[], |_| [scope!({ escape!(lift!(weight) * 2) })]).unwrap();
        weight.set_requires_grad(false);
        assert_eq!(infer.replay(&[]).unwrap()[0].to_vec::<f32>(), [2.0; 2]);
    });
}
