//! Scopes inside scopes.

use torch::prelude::*;
use torch::{Device, Error};

use crate::support::{alone, counted, panic_of};

#[scoped]
fn halve(x: &Tensor) -> Tensor {
    escape!(x * 0.5)
}

#[test]
fn inner_scopes_and_owned_ops_join_the_outer_recording() {
    alone(|| {
        let (x, mut result) = (torch::full([4], 8.0), None);
        let requests = torch::memory_stats().total_allocs;
        let run =
            counted(|| result = Some(scope!({ escape!(lift!(halve(&halve(&x)).relu()) + 1) })));
        // The dropped escapes were intermediates like any other.
        assert_eq!((run.dispatches, torch::memory_stats().total_allocs - requests), (1, 1));
        assert_eq!(result.unwrap().to_vec::<f32>(), [3.0; 4]);
    });
}

#[test]
fn try_and_budget_scopes_run_at_their_own_exit() {
    alone(|| {
        scope!({
            assert_eq!(counted(|| drop(scope!({ escape!(torch::ones([2])) }))).dispatches, 0);
            assert_eq!(counted(|| drop(try_scope!({ escape!(torch::ones([2])) }))).dispatches, 1);
            assert_eq!(
                counted(|| drop(scope!(budget = 256, { escape!(torch::ones([2])) }))).dispatches,
                1
            );
        });
    });
}

#[test]
fn a_try_scope_that_fails_inside_a_plain_one_spoils_nothing_outside() {
    let mut state = torch::scalar(1.0);
    let (sum, pending) = scope!({
        let outer = torch::arange(4.0) * 2;
        let pending = escape!(outer + 1);
        state.assign(2);
        let failed = try_scope!(budget = 1024, {
            state.assign(3);
            escape!(torch::ones([1 << 12, 1]) + outer + &pending)
        });
        assert!(matches!(failed, Err(Error::OverBudget { .. })));
        let passed = try_scope!({ escape!(torch::ones([1]) + outer.narrow(0, 1, 2)) }).unwrap();
        (escape!(outer.sum() + &passed), pending)
    });
    assert_eq!(
        (sum.to_vec::<f32>(), pending.to_vec::<f32>(), state.item::<f32>()),
        (vec![15.0, 17.0], vec![1.0, 3.0, 5.0, 7.0], 2.0)
    );
}

#[test]
fn a_plain_scope_inside_a_try_one_fails_with_it() {
    let outcome = try_scope!({
        drop(scope!({ escape!(torch::ones([1 << 20, 1 << 20]).exp()) }));
        escape!(torch::scalar(1))
    });
    assert!(matches!(outcome, Err(Error::TooLarge { .. })));
}

#[test]
fn a_result_belongs_to_the_innermost_scope_among_its_operands() {
    let result = scope!({
        let outer = torch::scalar(2.0);
        let (still_outer, mixed) =
            try_scope!({ (outer.square(), escape!(outer * torch::scalar(5.0))) }).unwrap();
        escape!(still_outer + mixed)
    });
    assert_eq!(result.item::<f32>(), 14.0);
}

#[test]
fn a_scope_on_another_device_runs_apart() {
    let other = Device::new().unwrap();
    let (here, there) = scope!({
        let there = scope!(device = other, { escape!(torch::scalar(2) + Tensor::ones([1])) });
        assert_eq!(other.counters().dispatches, 1);
        (escape!(torch::scalar(1)), there)
    });
    assert_eq!(
        (here.device(), there.device(), there.item::<f32>()),
        (Device::current().unwrap(), other, 3.0)
    );
}

#[test]
fn a_caught_panic_undoes_only_the_inner_scope() {
    let (mut state, mut lost) = (torch::scalar(1), None);
    let kept = scope!({
        let kept = escape!(torch::scalar(10) + 1);
        state.assign(lift!(state) + 1);
        panic_of(|| {
            scope!({
                state.assign(100);
                lost = Some(escape!(torch::scalar(3) + 1));
                panic!("inner");
            })
        });
        state.assign(lift!(state) * 5);
        kept
    });
    assert_eq!((kept.item::<i32>(), state.item::<i32>()), (11, 10));
    assert!(matches!(lost.unwrap().try_item::<i32>(), Err(Error::Abandoned { .. })));
}

#[test]
fn a_long_loop_of_inner_scopes_runs_in_segments() {
    #[scoped]
    fn count(x: &Tensor, by: &Tensor) -> Tensor {
        escape!(x + by)
    }
    alone(|| {
        let (mut x, one) = (torch::scalar(0), torch::scalar(1));
        let whole = counted(|| {
            scope!({
                let inside = counted(|| (0..20_000).for_each(|_| x = count(&x, &one)));
                assert!(inside.submits >= 5, "{inside:?}");
            });
        });
        assert_eq!(x.item::<i32>(), 20_000);
        assert!(whole.plans_built <= 3, "{whole:?}");
    });
}
