//! What depends only on weights and constants is computed once, and again when they change.

use std::time::Duration;

use torch::prelude::*;

use crate::embedding::Host;
use crate::fixtures::values;
use crate::support::{alone, counted};

/// Two dispatches, of which the first depends only on `gain` and `offset`.
#[scoped]
fn scaled(x: &Tensor, gain: &Param, offset: f32) -> Tensor {
    escape!((x * (lift!(gain).square() + offset)).detach())
}

fn gain(number: f32) -> Param {
    Param::new(torch::full([4], number))
}

/// The first element of `scaled` for an `x` of ones, and the dispatches that it took.
fn call(x: &Tensor, gain: &Param, offset: f32) -> (f64, u64) {
    let mut result = None;
    let dispatches = counted(|| result = Some(scaled(x, gain, offset))).dispatches;
    (values(&result.unwrap())[0], dispatches)
}

fn derived_bytes() -> u64 {
    torch::memory_stats().derived_bytes
}

#[test]
fn it_is_computed_once_counted_as_pooled_and_dropped_with_the_cache() {
    alone(|| {
        let (x, gain) = (torch::ones([8, 4]), gain(3.0));
        let before = torch::memory_stats();
        assert_eq!([0; 3].map(|_| call(&x, &gain, 1.0)), [(10.0, 2), (10.0, 1), (10.0, 1)]);
        let stats = torch::memory_stats();
        assert_eq!((stats.derived_bytes, stats.active_bytes), (256, before.active_bytes));
        assert!(stats.pooled_bytes >= 256);
        torch::empty_cache();
        assert_eq!((derived_bytes(), torch::memory_stats().pooled_bytes), (0, 0));
        assert_eq!([0; 2].map(|_| call(&x, &gain, 1.0)), [(10.0, 2), (10.0, 1)]);
        drop(gain);
        assert_eq!(derived_bytes(), 0);
    });
}

#[test]
fn another_batch_size_shares_it() {
    alone(|| {
        let gain = gain(3.0);
        assert_eq!(
            [8, 100].map(|rows| call(&torch::ones([rows, 4]), &gain, 1.0)),
            [(10.0, 2), (10.0, 1)]
        );
    });
}

#[test]
fn it_follows_its_weight_its_numbers_and_another_weight() {
    alone(|| {
        let (x, own, other) = (torch::ones([8, 4]), gain(3.0), gain(5.0));
        let settled = |gain: &Param, offset| [0; 3].map(|_| call(&x, gain, offset));
        assert_eq!(settled(&own, 1.0), [(10.0, 2), (10.0, 1), (10.0, 1)]);
        assert_eq!(settled(&own, 2.0), [(11.0, 2), (11.0, 2), (11.0, 1)]);
        assert_eq!(settled(&other, 1.0), [(26.0, 2), (26.0, 2), (26.0, 1)]);
        let in_place = counted(|| scope!({ own.assign(lift!(own).detach() + 1.0) }));
        assert_eq!((in_place.writes_not_in_place, derived_bytes()), (0, 256));
        assert_eq!(settled(&own, 1.0), [(17.0, 2), (17.0, 2), (17.0, 1)]);
    });
}

#[test]
fn nothing_is_kept_of_a_weight_that_changes_on_every_call() {
    alone(|| {
        let (x, gain) = (torch::ones([8, 4]), gain(0.0));
        for round in 0..6 {
            assert_eq!(call(&x, &gain, 0.0), (f64::from(round * round), 2));
            assert!(round == 0 || derived_bytes() == 0);
            scope!({ gain.assign(lift!(gain).detach() + 1.0) });
        }
    });
}

#[test]
fn a_mask_of_constants_is_kept_from_its_second_call_and_random_numbers_never() {
    alone(|| {
        let x = torch::ones([3, 4, 4]);
        let masked = || scope!(<x> { escape!(x * torch::ones([4, 4]).tril(0)) });
        assert_eq!(
            [0; 3].map(|_| counted(|| assert_eq!(masked().sum().item::<f32>(), 30.0)).dispatches),
            [3, 3, 2]
        );
        let draws = [0; 4].map(|_| values(&scope!(<x> { escape!(x * torch::rand([4])) })));
        assert!(draws.windows(2).all(|pair| pair[0] != pair[1]));
    });
}

#[test]
fn one_kernel_can_read_two_that_are_equal() {
    alone(|| {
        let x = torch::ones([2, 4, 4]);
        for _ in 0..3 {
            let both = scope!(<x> {
                let sums = || torch::ones([4, 4]).cumsum(0);
                escape!(x * sums() + sums())
            });
            assert_eq!(values(&both)[..5], [2.0, 2.0, 2.0, 2.0, 4.0]);
        }
    });
}

#[test]
fn a_replay_keeps_it_too_and_follows_a_new_weight() {
    alone(|| {
        let (x, gain) = (torch::ones([8, 4]), gain(3.0));
        let mut capture =
            torch::capture(&[("x", &x)], |inputs| [scaled(&inputs[0], &gain, 1.0)]).unwrap();
        let mut replay = || {
            let mut result = 0.0;
            let dispatches =
                counted(|| result = values(&capture.replay(&[&x]).unwrap()[0])[0]).dispatches;
            (result, dispatches)
        };
        assert_eq!([replay(), replay()], [(10.0, 2), (10.0, 1)]);
        scope!({ gain.assign(lift!(gain).detach() + 1.0) });
        assert_eq!([replay(), replay(), replay()], [(17.0, 2), (17.0, 2), (17.0, 1)]);
    });
}

#[test]
fn a_job_that_writes_the_weight_ends_it() {
    alone(|| {
        let (x, gain) = (torch::ones([8, 4]), gain(3.0));
        assert_eq!(call(&x, &gain, 1.0).0, 10.0);
        let mut job = torch::job(|| scope!({ gain.assign(lift!(gain).detach() + 1.0) })).unwrap();
        while job.advance(Duration::from_millis(5)).unwrap().is_none() {}
        assert_eq!(call(&x, &gain, 1.0).0, 17.0);
    });
}

#[test]
fn it_gives_way_to_a_budget() {
    alone(|| {
        let (x, gain) = (torch::ones([2, 1 << 16]), Param::new(torch::ones([1 << 16])));
        torch::empty_cache();
        let stats = torch::memory_stats();
        let room = 1 << 20;
        torch::Device::current()
            .unwrap()
            .set_budget(Some(stats.active_bytes + stats.slack_bytes + room));
        assert_eq!((call(&x, &gain, 1.0).0, derived_bytes()), (2.0, 1 << 18));
        try_scope!({ escape!(torch::ones([room as usize / 4])) }).unwrap();
        assert_eq!(derived_bytes(), 0);
    });
}

#[test]
fn no_frame_comes_to_depend_on_one_that_is_dropped() {
    let host = Host::plain();
    let device = host.share();
    device.with(|| {
        let (x, gain) = (torch::ones([8, 4]), gain(3.0));
        let frame = || {
            let mut encoder = host.encoder();
            let result = device.record(&mut encoder, || scaled(&x, &gain, 1.0));
            (encoder, result)
        };
        let ((dropped, _), (kept, result)) = (frame(), frame());
        drop(dropped);
        host.submit(kept);
        assert_eq!(values(&result), [10.0; 32]);
        for expected in [2, 1] {
            let dispatches = counted(|| {
                let (encoder, result) = frame();
                host.submit(encoder);
                assert_eq!(values(&result), [10.0; 32]);
            });
            assert_eq!(dispatches.dispatches, expected);
        }
    });
}
