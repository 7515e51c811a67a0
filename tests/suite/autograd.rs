//! How gradients start, stop and add up. Their values are checked in `ops`.

use torch::autograd::grad;
use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_says, counted, panic_of};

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
        let param = Param::new(w.clone());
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
