//! `live_rows`, and the launches that stop at a count.

use std::time::Duration;

use torch::prelude::*;
use torch::{Device, DeviceOptions};

use super::{Trial, noise};
use crate::fixtures::values;
use crate::support::{Rng, alone, assert_close, assert_says, counted, panic_of};

const ROWS: usize = 4100;

/// A mask in which each row is set with a chance of `percent`.
fn mask(data: &mut Rng, percent: usize) -> Tensor {
    torch::tensor(&(0..ROWS).map(|_| data.below(100) < percent).collect::<Vec<_>>(), [ROWS])
}

/// The steps of a plan that stop at a count, and those that do not.
fn steps(plan: &str) -> [usize; 2] {
    let steps = || plan.lines().filter(|line| line.starts_with("step "));
    [true, false].map(|stops| steps().filter(|line| line.contains("at most") == stops).count())
}

/// Work that keeps rows apart, from `[ROWS, 6]`.
fn work<'s>(x: Temp<'s>, kind: u64, data: &mut Rng) -> Temp<'s> {
    let mut weight = |shape: &[usize]| x.scope().lift(noise(data, shape, DType::F32));
    match kind {
        0 => (x.linear(weight(&[9, 6])) + weight(&[9])).relu().linear(weight(&[3, 9])).tanh(),
        1 => x.linear(weight(&[72, 6])).relu().linear(weight(&[4, 72])),
        2 => x.layer_norm(weight(&[6]), weight(&[6]), 1e-5).softmax(1),
        3 => torch::cat(&[x.narrow(1, 1, 2).sin(), x * x.narrow(1, 0, 1), weight(&[ROWS, 1])], 1)
            .exp(),
        4 => x.argmax(1, false).embedding(weight(&[6, 5])) + x.cumsum(1).narrow(1, 1, 5),
        5 => x.gather(1, x.argmin(1, true)) + x.scope().arange(ROWS).unsqueeze(1),
        6 => x.reshape([ROWS, 2, 3]).matmul(weight(&[ROWS, 3, 5])).sum_dim(1, false),
        7 => (x * 2).linear(weight(&[1, 6])).squeeze(1),
        8 => weight(&[6, ROWS]).t().flip(0) * x.to_dtype(DType::F16),
        _ => x.select(1, 0).gt(0).where_rows(x.square(), x * 3) + 1,
    }
}

#[test]
fn the_live_rows_get_what_all_rows_would() {
    for portable in [false, true] {
        let trial = Trial::of("live_rows", DeviceOptions::default().portable(portable));
        for kind in (0..10).step_by(if portable { 3 } else { 1 }) {
            let program = |_: &mut Rng, data: &mut Rng| {
                let x = noise(data, &[ROWS, 6], DType::F32);
                let results = [0, 2, 60, 100].map(|percent| {
                    let alive = mask(data, percent);
                    scope!(<x, alive> {
                        let chosen = work(x, kind, data);
                        escape!(alive.where_rows(chosen, noise(data, &chosen.shape(), DType::F32)))
                    })
                });
                results.into()
            };
            assert!(trial.compare(kind, 1e-5, program), "{kind}");
        }
    }
}

fn policy(data: &mut Rng) -> impl for<'s> Fn(Temp<'s>) -> Temp<'s> + use<> {
    let weights = [[72, 6], [4, 72]].map(|it| noise(data, &it, DType::F32));
    move |x| x.linear(&weights[0]).relu().linear(&weights[1]).softmax(1)
}

#[test]
fn every_step_of_a_policy_stops_at_the_count_and_an_assignment_copies_nothing() {
    alone(|| {
        let data = &mut Rng::new(0);
        let (policy, x) = (policy(data), noise(data, &[ROWS, 6], DType::F32));
        let (mut actions, alive) = (noise(data, &[ROWS, 4], DType::F32), mask(data, 1));
        let expected =
            scope!(<x, alive> { escape!(alive.unsqueeze(1).where_cond(policy(x), &actions)) });
        let mut act =
            || scope!(<x, alive> { actions.assign(alive.where_rows(policy(x), &actions)) });
        let plan = torch::dry_run(&mut act).describe();
        assert!(matches!(steps(&plan), [4 | 5, 1]) && !plan.contains("Claim"), "{plan}");
        assert_eq!(counted(act).writes_not_in_place, 0);
        assert_close("", &values(&actions), &values(&expected), 1e-5);
    });
}

#[test]
fn work_that_mixes_rows_or_is_needed_elsewhere_sees_every_row() {
    let program = |_: &mut Rng, data: &mut Rng| {
        let (x, alive) = (noise(data, &[ROWS, 6], DType::F32), mask(data, 3));
        let weight = Param::new(noise(data, &[4, 6], DType::F32));
        let mut results = Vec::from(scope!(<x, alive> {
            let (hidden, seen) = (x.tanh() + 1, x.cos());
            let mixed = (hidden - hidden.mean_dim(0, true) + hidden.roll(1, 0) * seen).sin();
            let learnt = alive.where_rows(x.linear(&weight).exp(), 0);
            learnt.square().mean().backward();
            escape!([alive.where_rows(mixed, x), seen, learnt.detach()])
        }));
        results.extend(weight.grad());
        results
    };
    assert!(Trial::of("live_rows", DeviceOptions::default()).compare(0, 1e-5, program));
}

#[test]
fn results_of_one_mask_share_their_work_and_rows_keep_their_random_numbers() {
    let trial = Trial::of("live_rows", DeviceOptions::default());
    let program = |_: &mut Rng, data: &mut Rng| {
        let (x, alive) = (noise(data, &[ROWS, 6], DType::F32), mask(data, 5));
        torch::manual_seed(3);
        Vec::from(scope!(<x, alive> {
            let trunk = work(x, 1, data) + x.scope().randn([ROWS, 4]);
            let speed = alive.where_rows(trunk.narrow(1, 0, 3).tanh(), x.narrow(1, 3, 3));
            escape!([speed, alive.where_rows(speed * trunk.narrow(1, 3, 1), 0)])
        }))
    };
    assert!(trial.compare(0, 1e-5, program));
    let run = || program(&mut Rng::new(0), &mut Rng::new(0));
    let plan = trial.devices[0].with(|| torch::dry_run(run).describe());
    let products = plan.lines().filter(|line| line.contains(": matmul"));
    assert_eq!(
        products.map(|line| line.contains("at most")).collect::<Vec<_>>(),
        [true; 2],
        "{plan}"
    );
}

#[test]
fn a_live_row_raises_its_fault_and_no_row_past_the_count_does() {
    alone(|| {
        let table = torch::ones([3, 2]);
        let look_up = |wrong: i32| {
            let ids = torch::arange(ROWS).eq(wrong).where_cond(7, 1);
            let alive = torch::arange(ROWS).remainder(1000).eq(0);
            let rows = scope!(<ids, alive> {
                // Rows past the count would fail both checks.
                let ids = (ids - 1).fault_where(ids.eq(0), ids, "no id");
                escape!(alive.where_rows(ids.embedding(&table), 0))
            });
            rows.sum().try_to_vec::<f32>()
        };
        assert_eq!(look_up(-1).unwrap(), [10.0]);
        assert_says(&look_up(2000).unwrap_err().to_string(), &["embedding", "6"]);
    });
}

#[test]
fn the_count_is_followed_in_captures_encoders_and_jobs() {
    alone(|| {
        let (data, device) = (&mut Rng::new(0), Device::current().unwrap());
        let (policy, x) = (policy(data), noise(data, &[ROWS, 6], DType::F32));
        let act = |alive: &Tensor| scope!(<x, alive> { escape!(alive.where_rows(policy(x), -1)) });
        let check = |result: &Tensor, alive: &Tensor| {
            let expected =
                scope!(<x, alive> { escape!(alive.unsqueeze(1).where_cond(policy(x), -1)) });
            assert_close("", &values(result), &values(&expected), 1e-5);
        };
        let mut captured =
            torch::capture(&[("alive", &mask(data, 50))], |inputs| [act(&inputs[0])]).unwrap();
        for percent in [1, 100, 0, 40] {
            let alive = mask(data, percent);
            check(&captured.replay(&[&alive]).unwrap()[0], &alive);

            let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
            let results = device.record(&mut encoder, || [act(&alive), act(&alive.logical_not())]);
            device.wgpu_queue().submit([encoder.finish()]);
            check(&results[0], &alive);
            check(&results[1], &alive.logical_not());

            let mut job = torch::job(|| act(&alive)).unwrap();
            let result =
                std::iter::repeat_with(|| job.advance(Duration::ZERO).unwrap()).flatten().next();
            check(&result.unwrap(), &alive);
        }
    });
}

#[test]
fn a_grid_past_the_limit_of_one_axis_reaches_every_live_row() {
    alone(|| {
        const MANY: usize = 65_600 * 64;
        let (alive, x) = (torch::arange(MANY).ne(7), torch::ones([MANY, 1]));
        let (first, second) = (torch::ones([2, 1]), torch::ones([2, 2]));
        let run = || scope!(<alive, x> { escape!(alive.where_rows(x.linear(&first).linear(&second), 0)) });
        let plan = torch::dry_run(run).describe();
        assert!(plan.contains("at most 65600 workgroups"), "{plan}");
        assert_eq!(run().eq(2).sum().item::<usize>(), 2 * (MANY - 1));
    });
}

#[test]
fn a_scope_that_is_cut_to_fit_chooses_the_same_rows() {
    alone(|| {
        let data = &mut Rng::new(0);
        let (policy, x) = (policy(data), noise(data, &[4 * ROWS, 6], DType::F32));
        let act = |limit: u64| scope!(fit = limit, <x> { escape!(x.select(1, 0).gt(0.9).where_rows(policy(x), -1)) });
        assert_close("", &values(&act(3 << 20)), &values(&act(u64::MAX)), 1e-5);
    });
}

#[test]
fn a_mask_or_others_of_the_wrong_kind_are_refused() {
    let (x, mask) = (torch::zeros([4, 3]), torch::zeros([4]).eq(0));
    assert_says(&panic_of(|| x.where_rows(&x, 0)), &["where_rows", "bool, not f32"]);
    assert_says(&panic_of(|| mask.where_rows(x.t(), 0)), &["[4]", "[3, 4]"]);
    assert_says(&panic_of(|| mask.where_rows(&x, &mask)), &["[4]", "[4, 3]"]);
}
