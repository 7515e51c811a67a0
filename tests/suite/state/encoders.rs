//! Encoders that depend on each other, and jobs that lose a frame or are cancelled late.

use std::time::Duration;

use torch::prelude::*;
use torch::{Device, Error, wgpu};

use crate::embedding::Host;
use crate::support::{assert_says, counted};

fn in_an_engine(test: impl FnOnce(&Host, &Device)) {
    let host = Host::plain();
    let device = host.share();
    device.with(|| torch::assert_no_leaks(|| test(&host, &device)));
    assert_eq!(device.memory_stats().active_bytes, 0);
}

#[track_caller]
fn assert_out_of_order(outcome: torch::Result<Vec<f32>>) {
    assert!(matches!(outcome, Err(Error::OutOfOrder { .. })), "{outcome:?}");
    assert_says(&outcome.unwrap_err().to_string(), &[file!(), "order"]);
}

#[test]
fn encoders_in_the_wrong_order_give_an_error() {
    in_an_engine(|host, device| {
        for in_one_submit in [false, true] {
            let [mut first, mut second, mut apart] = [(); 3].map(|()| host.encoder());
            let source = device.record(&mut first, || torch::ones([4]) + 1);
            let (derived, read) =
                device.record(&mut second, || (&source * 2, source.read::<f32>()));
            let unrelated = device.record(&mut apart, || torch::ones([1]));
            let wrong = [apart, second, first];
            match in_one_submit {
                true => drop(host.queue.submit(wrong.map(wgpu::CommandEncoder::finish))),
                false => wrong.into_iter().for_each(|encoder| host.submit(encoder)),
            }
            assert_out_of_order(derived.try_to_vec());
            assert_out_of_order(pollster::block_on(read));
            assert_eq!((source.to_vec::<f32>(), unrelated.item::<f32>()), (vec![2.0; 4], 1.0));
        }

        // The later one overwrites what the earlier one reads.
        let (mut state, [mut first, mut second]) =
            (torch::ones([2]), [(); 2].map(|()| host.encoder()));
        let seen = device.record(&mut first, || &state * 2);
        device.record(&mut second, || state.assign(5));
        [second, first].into_iter().for_each(|encoder| host.submit(encoder));
        assert_out_of_order(seen.try_to_vec());
    });
}

#[test]
fn a_write_that_needs_a_dropped_encoder_is_undone_and_one_that_does_not_is_made() {
    in_an_engine(|host, device| {
        let (mut fed, mut counter) = (torch::ones([3]), torch::zeros([3]));
        let [mut first, mut second] = [(); 2].map(|()| host.encoder());
        let input = device.record(&mut first, || {
            scope!({ counter.assign(lift!(counter) + 1) });
            torch::full([1], 7.0)
        });
        device.record(&mut second, || {
            fed.assign_at(0, 1, &input);
            scope!({ counter.assign(lift!(counter) + 10) });
        });
        drop(first);
        host.submit(second);
        assert_eq!((fed.to_vec::<f32>(), counter.to_vec::<f32>()), (vec![1.0; 3], vec![10.0; 3]));
    });
}

#[test]
fn a_dropped_result_never_shows_the_memory_that_it_would_have_taken() {
    in_an_engine(|host, device| {
        let (old, mut kept) = (torch::ones([3]), torch::zeros([3]));
        let at = torch::tensor(&[1], [1]);
        let (fresh, alias) = device.record(&mut host.encoder(), || {
            scope!({
                let fresh = old.scatter(0, &at, 5);
                drop(old);
                let new = lift!(kept).scatter(0, &at, 5);
                kept.assign(new);
                (fresh, escape!(new))
            })
        });
        for lost in [fresh, alias] {
            assert!(matches!(lost.try_to_vec::<f32>(), Err(Error::Discarded { .. })));
        }
        assert_eq!(kept.to_vec::<f32>(), [0.0; 3]);
    });
}

#[test]
fn old_contents_are_kept_only_until_the_submit() {
    in_an_engine(|host, device| {
        let mut state = torch::zeros([1 << 16]);
        let before = torch::memory_stats().active_bytes;
        let mut encoder = host.encoder();
        device.record(&mut encoder, || {
            (0..50).for_each(|_| scope!({ state.assign(lift!(state).flip(0) + 1) }))
        });
        assert!(torch::memory_stats().active_bytes <= 4 * before);
        host.submit(encoder);
        device.synchronize();
        assert_eq!(torch::memory_stats().active_bytes, before);
        assert_eq!(state.max().item::<f32>(), 50.0);
    });
}

/// Four steps, of which each writes one row in place.
fn fill(cache: &mut Tensor) -> torch::Job<()> {
    let w = torch::full([2, 2], 1.0);
    let rows = || {
        scope!(<w> {
            let mut x = torch::ones([1, 2]);
            for row in 0..4 {
                x = x.matmul(w).softmax(1) * 2;
                cache.assign_at(0, row, x * (row + 1));
            }
        })
    };
    torch::job(rows).unwrap()
}

#[test]
fn a_job_is_whole_or_undone_wherever_it_stops() {
    in_an_engine(|host, device| {
        let whole = [1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0];
        let mut endings = Vec::new();
        for slices in 0.. {
            let mut cache = torch::zeros([4, 2]);
            let mut job = fill(&mut cache);
            for _ in 0..slices {
                assert!(job.advance(Duration::ZERO).unwrap().is_none());
            }
            let is_last =
                device.record(&mut host.encoder(), || job.advance(Duration::ZERO).unwrap());
            drop(job);
            let rows = cache.to_vec::<f32>();
            assert!(rows == whole || rows == [0.0; 8], "{rows:?} after {slices} slices");
            endings.push(rows == whole);
            if is_last.is_some() {
                break;
            }
        }
        assert!(endings.is_sorted() && !endings[0] && endings[endings.len() - 1], "{endings:?}");
    });
}

#[test]
fn work_after_a_jobs_last_slice_still_writes_in_place() {
    in_an_engine(|host, device| {
        let mut cache = torch::zeros([4, 2]);
        let mut job = fill(&mut cache);
        while job.progress() < 0.7 {
            job.advance(Duration::ZERO).unwrap();
        }
        let mut encoder = host.encoder();
        let next = || {
            job.advance(Duration::MAX).unwrap().unwrap();
            cache.assign_at(0, 0, 9);
        };
        assert_eq!(counted(|| device.record(&mut encoder, next)).writes_not_in_place, 0);
        host.submit(encoder);
        assert_eq!(cache.to_vec::<f32>(), [9.0, 9.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0]);
    });
}

#[test]
fn a_replay_leaves_a_job_the_memory_for_its_dropped_last_slice() {
    in_an_engine(|host, device| {
        let (counts, w) = (Param::buffer(torch::zeros([4, 2])), torch::ones([2, 2]));
        // The write comes first, and the value that passes to the second scope has memory of its own.
        let count = |inputs: &[Tensor]| {
            let x = &inputs[0];
            scope!(<x> { counts.assign_at(0, 0, x) });
            let between = x.matmul(&w);
            vec![between.matmul(&w)]
        };
        let x = torch::ones([1, 2]);
        let mut step = torch::capture(&[("x", &x)], count).unwrap();
        let mut start = || torch::job(|| _ = step.replay(&[&x]).unwrap()).unwrap();
        let mut job = start();
        assert!(job.advance(Duration::ZERO).unwrap().is_none());
        device.record(&mut host.encoder(), || {
            job.advance(Duration::MAX).unwrap().unwrap();
            start().advance(Duration::MAX).unwrap().unwrap();
        });
        assert_eq!(counts.tensor().to_vec::<f32>()[..3], [1.0, 1.0, 0.0]);
    });
}

#[test]
fn a_job_that_ran_on_after_a_dropped_slice_says_so() {
    in_an_engine(|host, device| {
        let w = torch::eye(4);
        let mut job = torch::job(|| w.matmul(&w).matmul(&w).matmul(&w)).unwrap();
        let [mut first, mut second] = [(); 2].map(|()| host.encoder());
        for encoder in [&mut first, &mut second] {
            device.record(encoder, || job.advance(Duration::ZERO).unwrap());
        }
        drop(first);
        host.submit(second);
        assert!(matches!(job.advance(Duration::MAX), Err(Error::Discarded { .. })));
    });
}

#[test]
fn a_job_sees_the_engines_buffer_as_it_was_at_the_start() {
    use wgpu::BufferUsages as Usages;
    in_an_engine(|host, _| {
        for usage in [Usages::STORAGE, Usages::COPY_SRC] {
            let buffer = host.buffer(&[1.0; 4], usage | Usages::COPY_DST);
            let view = Tensor::from_buffer(&buffer, 0, [4], DType::F32).unwrap();
            let mut job = torch::job(|| view.cumsum(0).flip(0) + &view).unwrap();
            host.queue.write_buffer(&buffer, 0, &[0; 16]);
            let result = job.advance(Duration::MAX).unwrap().unwrap();
            assert_eq!(result.to_vec::<f32>(), [5.0, 4.0, 3.0, 2.0]);
        }
    });
}

#[test]
fn several_records_into_one_encoder_write_in_place() {
    in_an_engine(|host, device| {
        let (mut cache, mut encoder) = (torch::zeros([2, 2]), host.encoder());
        let row = device.record(&mut encoder, || torch::ones([2]) + 1);
        let write = || device.record(&mut encoder, || cache.assign_at(0, 1, &row));
        assert_eq!(counted(write).writes_not_in_place, 0);
        host.submit(encoder);
        assert_eq!(cache.to_vec::<f32>(), [0.0, 0.0, 2.0, 2.0]);
    });
}

#[test]
fn encoders_that_need_each_other_have_no_right_order() {
    in_an_engine(|host, device| {
        let [mut outer, mut inner] = [(); 2].map(|()| host.encoder());
        let result = device.record(&mut outer, || {
            let first = torch::ones([2]) + 1;
            device.record(&mut inner, || &first + 1) + 1
        });
        [outer, inner].into_iter().for_each(|encoder| host.submit(encoder));
        assert_out_of_order(result.try_to_vec());
    });
}
