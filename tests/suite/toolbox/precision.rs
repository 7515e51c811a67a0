//! Autocast, the loss scaler, and modules in halves.

use torch::prelude::*;

use super::fixture;
use crate::fixtures::{assert_matches, tensor, values};
use crate::support::{alone, assert_close, assert_says, counted, panic_of};

#[test]
fn the_scaler_skips_and_grows_as_pytorchs() {
    alone(|| {
        let (fixture, weight) =
            (fixture("scaler"), Param::new(torch::tensor(&[1.0f32, -2.0], [2])));
        let mut adam = optim::Adam::new(&weight, 0.1);
        let mut scaler = optim::GradScaler::new()
            .init_scale(1024.0)
            .growth_factor(4.0)
            .backoff_factor(0.25)
            .growth_interval(2);
        let step = |(at, factor): (usize, Tensor)| {
            let mut update = |scaler: &mut optim::GradScaler| {
                scaler.unscale(&adam);
                optim::clip_grad_norm(&weight, 1.0);
                scaler.step(&mut adam);
                scaler.update();
                adam.zero_grad();
            };
            // The update works both inside the scope of the backward pass and after it.
            scope!({
                scaler.scale((lift!(weight).square() * &factor).sum()).backward();
                (at < 4).then(|| update(&mut scaler));
            });
            (at >= 4).then(|| update(&mut scaler));
            torch::cat(&[weight.tensor(), scaler.get_scale().unsqueeze(0)], 0)
        };
        let after: Vec<_> =
            tensor(&fixture["factors"]).unbind(0).into_iter().enumerate().map(step).collect();
        assert_matches(
            "the weight and the scale",
            &torch::stack(&after, 0),
            &fixture["after"],
            1e-5,
        );
    });
}

#[test]
fn a_scaled_step_is_one_plan_that_writes_in_place_and_can_be_captured() {
    alone(|| {
        let (model, x) = (nn::Linear::new(64, 64), torch::randn([8, 64]));
        let (mut adam, mut scaler) = (optim::Adam::new(&model, 0.01), optim::GradScaler::new());
        let mut step = |x: &Tensor| {
            scope!(<x> {
                let loss = torch::autocast(true, || model.forward(x).mse_loss(x, Reduction::Mean));
                scaler.scale(loss).backward();
                scaler.step(&mut adam);
                scaler.update();
                adam.zero_grad();
                escape!(loss.detach())
            })
        };
        let first = step(&x).item::<f32>();
        let counts = counted(|| drop(step(&x)));
        assert_eq!((counts.submits, counts.plans_built, counts.writes_not_in_place), (1, 0, 0));
        let mut capture = torch::capture(&[("x", &x)], |x| [step(&x[0])]).unwrap();
        let losses: Vec<f32> = (0..40).map(|_| capture.replay(&[&x]).unwrap()[0].item()).collect();
        assert!(losses[39] < first / 10.0, "from {first} to {losses:?}");
    });
}

#[test]
fn gradients_that_vanish_in_halves_survive_with_a_scale() {
    alone(|| {
        let weight = Param::new(torch::ones([4, 4]));
        let loss =
            |x: Temp<'_>| torch::autocast(true, || x.matmul(&weight).sum() * 1e-9).backward();
        scope!({ loss(torch::ones([1, 4])) });
        assert_eq!(values(&weight.grad().unwrap()), [0.0; 16]);

        let (mut sgd, mut scaler) = (optim::Sgd::new(&weight, 1.0), optim::GradScaler::new());
        sgd.zero_grad();
        scope!({
            scaler
                .scale(torch::autocast(true, || torch::ones([1, 4]).matmul(&weight).sum() * 1e-9))
                .backward()
        });
        scaler.unscale(&sgd);
        assert_close("the gradient", &values(&(weight.grad().unwrap() * 1e9)), &[1.0; 16], 2e-3);
    });
}

#[test]
fn autocast_picks_each_ops_dtype() {
    use DType::{F16, F32};
    alone(|| {
        let (attention, conv) =
            (nn::MultiheadAttention::new(8, 2), nn::Conv1d::new(3, 3, [1], Conv::default()));
        let (norm, lstm) = (nn::LayerNorm::new([8]), nn::Lstm::new(8, 2, nn::Rnn::default()));
        scope!({
            let (x, ints) = (torch::randn([2, 3, 8]), torch::arange(3));
            let half = x.to_dtype(F16);
            let [low, full] = torch::autocast(true, || {
                let einsum = torch::einsum("bij,bkj->bik", &[x, x]);
                let low = vec![
                    attention.forward(x),
                    conv.forward(x),
                    einsum,
                    half.relu(),
                    half.matmul(x.transpose(1, 2)),
                ];
                let apart = torch::autocast(false, || x.matmul(x.transpose(1, 2)));
                let losses = half.mse_loss(x, Reduction::Mean);
                [
                    low,
                    vec![
                        norm.forward(half),
                        half.softmax(2),
                        half.exp(),
                        losses,
                        lstm.forward(half, None).0,
                        x.relu(),
                        apart,
                    ],
                ]
            });
            assert!(low.iter().all(|it| it.dtype() == F16), "{low:?}");
            assert!(full.iter().all(|it| it.dtype() == F32), "{full:?}");
            assert_eq!(torch::autocast(true, || ints.sum()).dtype(), DType::I32);
            assert_eq!(conv.forward(x).dtype(), F32);
            torch::autocast(true, || low[0].sum().backward());
        });
        assert_eq!(attention.in_proj_weight.grad().unwrap().dtype(), F32);
    });
}

#[test]
fn a_module_is_converted_in_place() {
    alone(|| {
        let (norm, layer) = (nn::BatchNorm::new(4), nn::Linear::new(4, 4));
        let (tied, x) = (layer.clone(), torch::ones([1, 4]));
        let forward = |x: &Tensor| scope!(<x> { escape!(layer.forward(x).detach()) });
        let before = forward(&x);
        let mut capture = torch::capture(&[("x", &x)], |x| [forward(&x[0])]).unwrap();

        layer.half();
        norm.half();
        assert_eq!(tied.weight.dtype(), DType::F16);
        assert_close(
            "in halves",
            &values(&forward(&x.to_dtype(DType::F16))),
            &values(&before),
            3e-3,
        );
        let dtypes: Vec<_> = norm.state_dict().iter().map(|(_, it)| it.tensor().dtype()).collect();
        assert_eq!(dtypes, [DType::F16, DType::F16, DType::F32, DType::F32, DType::I32]);
        assert_says(
            &capture.replay(&[&x]).unwrap_err().to_string(),
            &["was f32 when it was captured"],
        );
        assert_says(&panic_of(|| scope!({ layer.float() })), &["cannot be in a scope"]);

        let sgd = optim::Sgd::new(&layer, 0.1);
        assert_says(&panic_of(|| optim::GradScaler::new().unscale(&sgd)), &["\"weight\" is f16"]);
        layer.float();
        assert_close(
            "back again",
            &values(&capture.replay(&[&x]).unwrap()[0]),
            &values(&before),
            3e-3,
        );
    });
}

#[test]
fn an_optimiser_of_the_users_own_is_skipped_too() {
    #[derive(Module)]
    struct Halving {
        #[module(skip)]
        params: Vec<(String, Param)>,
        count: Param,
    }

    impl Optimizer for Halving {
        fn step(&mut self) {
            self.params[0].1.assign(self.params[0].1.tensor() * 0.5);
            self.count.assign(self.count.tensor() + 1);
        }

        fn params(&self) -> &[(String, Param)] {
            &self.params
        }

        fn lr(&self) -> f64 {
            0.5
        }

        fn set_lr(&mut self, _: f64) {}
    }

    let weight = Param::new(torch::scalar(8.0));
    let mut own =
        Halving { params: weight.named_parameters(), count: Param::buffer(torch::scalar(0)) };
    for holds in [true, false, true] {
        scope!({ own.step_if(torch::scalar(holds)) });
    }
    assert_eq!((weight.tensor().item::<f32>(), own.count.tensor().item::<i32>()), (2.0, 2));
}

#[test]
fn batch_norm_rounds_the_gradient_of_halves_once() {
    let [x, pull] = [(); 2].map(|()| torch::randn([16, 3, 5]).to_dtype(DType::F16));
    let slope = |dtype| {
        let (layer, x) = (nn::BatchNorm::new(3), x.to_dtype(dtype));
        scope!(<x> {
            let x = x.with_grad();
            let [slope] = torch::autograd::grad((layer.forward(x) * pull.to_dtype(dtype)).sum(), [x]);
            escape!(slope.to_dtype(DType::F16))
        })
    };
    assert_eq!(slope(DType::F16).to_vec::<f32>(), slope(DType::F32).to_vec::<f32>());
}
