//! A captured step follows its learning rate, and names any other setting that has changed.

use torch::Capture;
use torch::prelude::*;

use crate::support::{alone, assert_says, assert_within};

fn captured(work: impl FnOnce()) -> Capture {
    let capture = torch::capture(&[], |_| {
        work();
        []
    });
    capture.unwrap()
}

/// Each weight has a gradient of 1.
fn step(weights: &[Param; 2], optimizer: &mut impl Optimizer) {
    scope!({
        (lift!(weights[0]) + &weights[1]).backward();
        optimizer.step();
        optimizer.zero_grad();
    });
}

fn ones() -> [Param; 2] {
    [(); 2].map(|()| Param::new(torch::scalar(1.0)))
}

#[test]
fn replays_follow_a_schedule() {
    /// With a constant gradient, a step of either optimiser is the rate.
    fn check<O: Optimizer>(make: impl Fn(&[Param; 2]) -> O, decay: f64) {
        let (weights, mut expected) = (ones(), [1.0; 2]);
        let mut optimizer = make(&weights);
        let mut capture = captured(|| step(&weights, &mut optimizer));
        for at in 0..4 {
            let lr = optim::LrSchedule::linear_lr(0.0, 1.0, 3).lr(0.25, at);
            optimizer.set_lr(lr);
            capture.replay(&[]).unwrap();
            for (weight, lr) in expected.iter_mut().zip([lr, 2.0 * lr]) {
                *weight = *weight * (1.0 - lr * decay) - lr;
            }
            assert_within(
                "weights",
                &weights.each_ref().map(|it| it.tensor().item()),
                &expected,
                1e-5,
            );
        }
    }
    alone(|| {
        let twice = optim::ParamGroup::default().lr_scale(2.0);
        check(|it| optim::Sgd::new(it, 1.0).param_group(|name| name == "1", twice), 0.0);
        check(|it| optim::Adam::adamw(it, 1.0).param_group(|name| name == "1", twice), 0.01);
    });
}

#[test]
fn a_replay_names_the_setting_that_has_changed() {
    fn check<O: Optimizer>(make: fn(&[Param; 2], f64) -> O, name: &str, change: fn(O) -> O) {
        let weights = ones();
        let mut optimizer = make(&weights, 1.0);
        let mut capture = captured(|| step(&weights, &mut optimizer));
        let _changed = change(optimizer);
        assert_says(&capture.replay(&[]).unwrap_err().to_string(), &[name, "has changed"]);
        assert_eq!(weights[0].tensor().item::<f32>(), 1.0);
    }
    alone(|| {
        check(optim::Sgd::new, "momentum", |it| it.momentum(0.9));
        check(optim::Sgd::new, "nesterov", |it| it.nesterov(true));
        check(optim::Sgd::new, "weight_decay", |it| it.weight_decay(0.1));
        check(optim::Sgd::new, "groups", |it| it.param_group(|_| true, Default::default()));
        check(optim::Adam::new, "betas", |it| it.betas(0.9, 0.5));
        check(optim::Adam::new, "eps", |it| it.eps(0.1));

        let mut scaler = optim::GradScaler::new();
        let mut capture = captured(|| scaler.update());
        let _changed = scaler.growth_interval(5);
        assert_says(&capture.replay(&[]).unwrap_err().to_string(), &["growth_interval"]);
    });
}

#[test]
fn a_replay_holds_only_in_the_mode_of_its_capture() {
    alone(|| {
        let (mut norm, x) = (nn::BatchNorm::new(1), torch::tensor(&[1.0f32, 3.0], [2, 1]));
        let mut capture = captured(|| drop(scope!(<x> { escape!(norm.forward(x).detach()) })));
        norm.clone().eval();
        capture.replay(&[]).unwrap();
        norm.eval();
        assert_says(&capture.replay(&[]).unwrap_err().to_string(), &["`eval()`", "has changed"]);
        norm.train();
        capture.replay(&[]).unwrap();
        assert_eq!(norm.num_batches_tracked.tensor().item::<i32>(), 2);
    });
}
