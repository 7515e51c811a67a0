//! How gradients start, stop and add up. Their values are checked in `ops`.

use torch::autograd::grad;
use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_says, assert_within, counted, panic_of};

fn grad_of(param: &Param) -> Vec<f32> {
    param.grad().unwrap().to_vec()
}

#[test]
fn the_contracts_example() {
    let (x, w) = (Dense::random(&[3, 4], &mut Rng::new(1)), Param::new(torch::randn([4, 2])));
    let expected = x
        .transpose(0, 1)
        .matmul(&x.matmul(&Dense { shape: vec![4, 2], data: w.tensor().to_vec() }))
        .map(|g| g / 3.0);
    let x = x.upload();
    scope!(<x> { x.matmul(&w).square().mean().backward(); });
    let g: Option<Tensor> = w.grad();
    expected.assert_matches("w", &g.unwrap(), 1e-5);
}

#[test]
fn gradients_add_up_within_and_across_scopes_in_place() {
    alone(|| {
        let w = Param::new(torch::tensor(&[1.0, 2.0], [2]));
        let pass = || scope!({ (&w * lift!(w)).sum().backward() });
        let before = torch::memory_stats().active_bytes;
        pass();
        let (first, after) = (w.grad().unwrap(), torch::memory_stats());
        assert_eq!(after.active_bytes, before + 256);
        pass();
        let requests = torch::memory_stats().total_allocs;
        scope!({ (0..2).for_each(|_| pass()) });
        assert_eq!((first.to_vec::<f32>(), grad_of(&w)), (vec![2.0, 4.0], vec![8.0, 16.0]));
        assert!(torch::memory_stats().total_allocs - requests <= 1, "at most an arena");
    });
}

#[test]
fn no_grad_detach_and_freezing_stop_gradients() {
    let (w, frozen) = (Param::new(torch::scalar(3.0)), Param::new(torch::scalar(5.0)));
    frozen.set_requires_grad(false);
    scope!(<w> {
        let constant = torch::no_grad(|| w * w) + (w * 100).detach();
        assert!(!constant.requires_grad());
        (w * constant * &frozen).backward();
    });
    assert_eq!((grad_of(&w), frozen.grad().is_none()), (vec![309.0 * 5.0], true));
}

#[test]
fn a_scope_without_backward_pays_nothing_for_its_params() {
    alone(|| {
        let (x, w) = (torch::randn([32, 8]), torch::randn([8, 8]));
        let (param, w) = (Param::new(w.clone()), Param::buffer(w));
        drop(scope!(<x> { escape!(x.matmul(&w).gelu().matmul(&w).softmax(1)) }));
        let learning = counted(|| {
            drop(scope!(<x> { escape!(x.matmul(&param).gelu().matmul(&param).softmax(1)) }))
        });
        assert_eq!((learning.plans_built, learning.layouts_built, learning.dispatches), (0, 0, 3));
    });
}

#[test]
fn gradients_with_respect_to_inputs() {
    let (x, w) = (torch::tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]), Param::new(torch::scalar(10.0)));
    let [of_x, of_unused, of_w] = scope!(<x, w> {
        let (x, unused) = (x.t().with_grad(), torch::ones([3]).with_grad());
        escape!(grad((x.square() * w).sum(), [x, unused, w]))
    });
    assert_eq!(
        (of_x.to_vec::<f32>(), of_unused.to_vec::<f32>(), of_w.item::<f32>()),
        (vec![20.0, 60.0, 40.0, 80.0], vec![0.0; 3], 30.0)
    );
    assert!(w.grad().is_none());
}

#[test]
fn a_rule_of_the_users_own() {
    let w = Param::new(torch::tensor(&[0.4, 1.7], [2]));
    scope!(<w> {
        let straight_through = w.round().with_backward([w], |grad, _, _| [grad]);
        let scaled = (straight_through * 3).with_backward([straight_through], |grad, [x], y| [grad * (x + y + 1)]);
        scaled.sum().backward();
    });
    assert_eq!(grad_of(&w), [1.0, 9.0]);
    let wrong = panic_of(
        || scope!(<w> { w.exp().with_backward([w], |grad, _, _| [grad.sum()]).sum().backward() }),
    );
    assert_says(&wrong, &["backward rule", "[]", "[2]"]);
}

#[test]
fn backward_works_after_a_read_and_after_an_update() {
    let w = Param::new(torch::scalar(2.0));
    scope!({
        let loss = lift!(w).square().square();
        assert_eq!(loss.item::<f32>(), 16.0);
        w.assign(10);
        (loss + lift!(w).square()).backward();
    });
    assert_eq!((grad_of(&w), w.tensor().item::<f32>()), (vec![32.0 + 20.0], 10.0));
}

#[test]
fn a_gradient_that_meets_an_escape_panics_with_its_line() {
    let w = Param::new(torch::scalar(2.0));
    let mut line = 0;
    let message = panic_of(|| {
        scope!(<w> {
            let hidden;
            (hidden, line) = (scope!({ escape!(w * 2) }), line!());
            (w * hidden).backward();
        });
    });
    assert_says(&message, &[&format!("autograd.rs:{line}:"), "detach()"]);
    assert!(w.grad().is_none());

    // A cut that is meant, and one made in an earlier recording, are constants.
    let earlier = scope!(<w> { escape!(w * 3) });
    scope!(<w> { (w * scope!({ escape!((w * 2).detach()) }) * &earlier).backward() });
    assert_eq!(grad_of(&w), [24.0]);
}

#[test]
fn backward_needs_one_number_that_depends_on_a_param() {
    let w = Param::new(torch::ones([2]));
    assert_says(
        &panic_of(|| scope!(<w> { w.backward() })),
        &["backward:", "[2]", "not one number"],
    );
    assert_says(
        &panic_of(|| scope!({ torch::scalar(1.0).backward() })),
        &["backward:", "no `Param`"],
    );
    assert_says(&panic_of(|| Param::new(torch::scalar(1))), &["floats", "i32"]);
}

#[test]
fn backward_kernels_are_charged_to_their_layer() {
    alone(|| {
        let layer = nn::Linear::new(4, 4).no_bias();
        let ((), profile) = torch::profiler::profile(|| {
            scope!({ layer.forward(torch::randn([4, 4])).square().sum().backward() })
        });
        let products = profile.kernels.iter().filter(|kernel| kernel.name.starts_with("linear"));
        let charged: Vec<_> = products
            .map(|kernel| (kernel.backward, &*profile.spans[kernel.span.unwrap()].name))
            .collect();
        assert_eq!(charged, [(false, "Linear"), (true, "Linear")]);
    });
}

/// Checks the gradient of a penalty on the slope of `field` by each of `model`'s parameters, along a
/// random direction, against central differences. Those take first gradients only.
fn check_penalty(model: &impl Module, x: &Tensor, field: impl for<'s> Fn(Temp<'s>) -> Temp<'s>) {
    let penalty = || {
        model.parameters().iter().for_each(|param| param.set_grad(None));
        scope!(<x> {
            let x = x.with_grad();
            let [slope] = grad(field(x).sin().sum(), [x]);
            let penalty = slope.square().sum();
            penalty.backward();
            f64::from(penalty.item::<f32>())
        })
    };
    penalty();
    let grads: Vec<_> = model.parameters().iter().map(|param| param.grad().unwrap()).collect();
    let mut rng = Rng::new(5);
    for ((name, param), grad) in model.named_parameters().into_iter().zip(grads) {
        let (start, along) = (param.tensor(), Dense::random(&param.shape(), &mut rng).upload());
        let [after, before] = [0.004, -0.004].map(|step| {
            param.assign(&start + &along * step);
            penalty()
        });
        param.assign(&start);
        let actual = (grad * &along).sum().item::<f32>();
        assert_within(&name, &[actual.into()], &[(after - before) / 0.008], 0.01);
    }
}

#[test]
fn a_penalty_on_a_slope_trains_layers() {
    alone(|| {
        torch::manual_seed(1);
        let model = nn::Sequential::new()
            .then(nn::Conv2d::new(2, 3, [3, 3], Conv::default().stride(2).padding(1)).no_bias())
            .then(nn::BatchNorm::new(3))
            .then_fn(|x| x.softplus().flatten(1, 3))
            .then(nn::Linear::new(12, 1));
        check_penalty(&model, &torch::randn([3, 2, 4, 4]), |x| model.forward(x));
    });
}

#[test]
fn a_penalty_on_a_slope_passes_attention_that_stores_no_score() {
    alone(|| {
        torch::manual_seed(2);
        let weight = Param::new(torch::randn([8, 8]) * 0.3);
        let mask = torch::randn([36, 36]);
        check_penalty(&weight, &(torch::randn([2, 36, 8]) * 0.5), |x| {
            let (queries, shared) = (x.matmul(&weight), x.narrow(0, 0, 1).matmul(&weight));
            let options = Attention::causal().mask(&mask);
            queries.scaled_dot_product_attention(shared, shared.tanh(), options)
        });
    });
}

#[test]
fn a_penalty_on_a_slope_passes_large_windows_and_overlapping_views() {
    alone(|| {
        torch::manual_seed(3);
        let weight = Param::new(torch::scalar(0.7));
        check_penalty(&weight, &torch::randn([1, 1, 12, 12]), |x| {
            let (x, window) = (x * &weight, Window::new(9).stride(2).padding(1).ceil_mode(true));
            let pooled = x.max_pool2d(window) + x.avg_pool2d(window);
            let views = x.narrow(2, 0, 4).narrow(3, 0, 4) * x.narrow(2, 1, 4).narrow(3, 2, 4);
            pooled + views + x.narrow(2, 0, 2).narrow(3, 0, 2).upsample_bilinear2d(40, false).mean()
        });
    });
}

#[test]
fn a_third_derivative() {
    let third = scope!({
        let x = torch::tensor(&[0.0f32, 0.0, 2.0], [3]).with_grad();
        let [first] = grad(x.prod() + x.select(0, 2).exp(), [x]);
        let [second] = grad(first.select(0, 2), [x]);
        escape!(grad(second.select(0, 1) + second.select(0, 2), [x]))
    });
    assert_within("it", &third[0].to_vec(), &[1.0, 0.0, 2f64.exp()], 1e-6);
}

#[test]
fn gradients_go_on_through_with_grad() {
    let w = Param::new(torch::scalar(2.0));
    scope!(<w> {
        let x = (w * 3).with_grad();
        let [slope] = grad(x * x * x, [x]);
        (slope + x).backward();
    });
    // 27 w² + 3 w.
    assert_eq!(grad_of(&w), [111.0]);

    // `grad` looks no further back than its inputs, so it never meets these cuts.
    let slopes = scope!(<w> {
        let [a, b] = [escape!(w * 2), escape!(w * 3)].map(|it| lift!(it).with_grad());
        escape!(grad(a * b, [a, b]))
    });
    assert_eq!(slopes.map(|it| it.item::<f32>()), [6.0, 4.0]);
}

#[test]
fn grad_of_what_no_grad_computed_panics() {
    let slope = || {
        scope!({
            let x = torch::scalar(3.0).with_grad();
            escape!(grad(x * x, [x]))
        })
    };
    assert_says(&panic_of(|| torch::no_grad(slope)), &["grad:", "no_grad"]);
}

#[test]
fn a_rule_that_leaves_out_what_learns_panics_with_its_line() {
    let (a, b) = (Param::new(torch::scalar(2.0)), Param::new(torch::scalar(5.0)));
    for is_frozen in [false, true] {
        a.set_requires_grad(!is_frozen);
        let line = line!() + 2;
        let message = panic_of(
            || scope!(<a, b> { ((a * b).with_backward([a], |grad, _, _| [grad]) + b).backward() }),
        );
        assert_says(&message, &[&format!("autograd.rs:{line}:"), "detach()"]);
    }
    // An input may be another lifting of the parameter, or be computed from it.
    scope!({ (lift!(b) * 2).with_backward([lift!(b) * 1], |grad, _, _| [grad * 7]).backward() });
    assert_eq!(grad_of(&b), [7.0]);
}

#[test]
fn every_way_out_of_the_recording_is_a_cut() {
    let (w, state) = (Param::new(torch::scalar(2.0)), Param::buffer(torch::scalar(0.0)));
    let cuts: [(u32, &dyn Fn() -> Tensor); 4] = [
        (line!(), &|| try_scope!(<w> { escape!(w * 2) }).unwrap()),
        (line!(), &|| scope!(budget = 1 << 20, { escape!(lift!(w) * 2) })),
        (line!(), &|| w.tensor() * 2),
        (line!(), &|| torch::scalar(2.0).mul(&w)),
    ];
    for (line, cut) in cuts {
        let message = panic_of(|| scope!(<w> { (w * cut()).backward() }));
        assert_says(&message, &[&format!("autograd.rs:{line}:"), "detach()"]);
        scope!(<w> { (w * cut().detach() * torch::no_grad(cut)).backward() });
        assert_eq!(grad_of(&w), [16.0]);
        w.set_grad(None);
    }

    let (line, remember) = (line!(), |x: Temp<'_>| state.assign(x));
    let message = panic_of(|| {
        scope!(<w> {
            remember(w * 2);
            (w * &state).backward();
        })
    });
    assert_says(&message, &[&format!("autograd.rs:{line}:")]);
    scope!(<w> {
        let double = w * 2;
        torch::no_grad(|| remember(double));
        (w * &state).backward();
    });
    assert_eq!(grad_of(&w), [4.0]);
}
