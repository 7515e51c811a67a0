//! Whatever happens between a scaled backward pass and a step, each gradient is unscaled exactly once.

use std::time::Duration;

use torch::prelude::*;

use crate::support::{Rng, alone};

/// A weight that starts at 0, and whose loss has a gradient of 1.
struct Run {
    weight: Param,
    sgd: optim::Sgd,
    scaler: optim::GradScaler,
}

impl Run {
    fn new() -> Self {
        let weight = Param::new(torch::scalar(0.0));
        Self { sgd: optim::Sgd::new(&weight, 1.0), weight, scaler: optim::GradScaler::new() }
    }

    fn backward(&self) {
        scope!({ self.scaler.scale(lift!(self.weight)).backward() });
    }

    fn finish(&mut self) {
        self.scaler.step(&mut self.sgd);
        self.scaler.update();
        self.sgd.zero_grad();
    }

    fn weight(&self) -> f32 {
        self.weight.tensor().item()
    }
}

#[test]
fn a_batch_may_be_given_up_and_an_update_left_out() {
    let mut run = Run::new();
    run.backward();
    run.scaler.unscale(&run.sgd);
    run.sgd.zero_grad();
    for step in 1..=2 {
        run.backward();
        run.scaler.step(&mut run.sgd);
        run.sgd.zero_grad();
        assert_eq!(run.weight(), -step as f32);
    }
}

#[test]
fn an_overflow_is_remembered_when_clipping_has_hidden_it() {
    let mut run = Run::new();
    scope!({ run.scaler.scale(lift!(run.weight) * 1e38).backward() });
    run.scaler.unscale(&run.sgd);
    optim::clip_grad_value(&run.weight, 1.0);
    run.backward();
    run.finish();
    assert_eq!((run.weight(), run.scaler.get_scale().item::<f32>()), (0.0, 32768.0));
}

#[test]
fn optimisers_that_share_a_parameter_unscale_it_once() {
    let (mut run, other) = (Run::new(), Param::new(torch::scalar(0.0)));
    let mut both = optim::Sgd::new(&[run.weight.clone(), other.clone()], 1.0);
    scope!({ run.scaler.scale(lift!(run.weight) + &other).backward() });
    run.scaler.step(&mut run.sgd);
    run.scaler.step(&mut both);
    assert_eq!((run.weight(), other.tensor().item::<f32>()), (-2.0, -1.0));
}

#[test]
fn the_parts_of_a_step_can_be_captured_apart() {
    alone(|| {
        let mut run = Run::new();
        run.scaler = optim::GradScaler::new().growth_interval(1);
        let mut rest = torch::capture(&[], |_| {
            run.backward();
            run.scaler.step(&mut run.sgd);
            run.sgd.zero_grad();
            []
        });
        let mut update = torch::capture(&[], |_| {
            run.scaler.update();
            []
        });
        for _ in 0..3 {
            rest.as_mut().unwrap().replay(&[]).unwrap();
            update.as_mut().unwrap().replay(&[]).unwrap();
        }
        assert_eq!((run.weight(), run.scaler.get_scale().item::<f32>()), (-3.0, 8.0 * 65536.0));
    });
}

/// Calls in any order, some of them in work that never happens, against a count of whole gradients.
#[test]
fn work_that_never_happens_leaves_the_scaler_as_it_was() {
    alone(|| {
        let (mut run, mut rng) = (Run::new(), Rng::new(7));
        let (mut weight, mut gradient) = (0.0, 0.0);
        for round in 0..120 {
            let calls: Vec<_> = (0..1 + rng.below(3)).map(|_| rng.below(6)).collect();
            let mut work = || {
                for call in &calls {
                    match call {
                        0 | 1 => run.backward(),
                        2 => run.scaler.unscale(&run.sgd),
                        3 => run.scaler.step(&mut run.sgd),
                        4 => run.sgd.zero_grad(),
                        _ => run.finish(),
                    }
                }
            };
            let way = rng.below(7);
            match way {
                0 => drop(
                    try_scope!(budget = 0, {
                        work();
                        escape!(torch::ones([4]))
                    })
                    .unwrap_err(),
                ),
                1 => drop(torch::dry_run(|| scope!({ work() }))),
                2 => torch::job(work).unwrap().cancel(),
                3 => {
                    let mut job = torch::job(work).unwrap();
                    while job.advance(Duration::from_secs(1)).unwrap().is_none() {}
                }
                4 => scope!({ work() }),
                _ => work(),
            }
            for call in calls.iter().filter(|_| way >= 3) {
                match call {
                    0 | 1 => gradient += 1.0,
                    2 => {}
                    3 => weight -= gradient,
                    4 => gradient = 0.0,
                    _ => (weight, gradient) = (weight - gradient, 0.0),
                }
            }
            assert_eq!(run.weight(), weight, "round {round}: {calls:?} in way {way}");
        }
    });
}
