//! Work that is spread over frames.

use std::time::Duration;

use torch::prelude::*;
use torch::profiler::Profiler;
use torch::{Error, Job};

use super::Host;
use crate::support::{alone, assert_says, counted};

/// Several kernels, with random numbers, a write in place, and a scope that runs on its own.
fn work(w: &Tensor, cache: &mut Tensor) -> Tensor {
    torch::manual_seed(7);
    let start = try_scope!({ escape!(torch::randn([24, 24]).softmax(1)) }).unwrap();
    scope!(<w, start> {
        let mut x = start;
        for row in 0..4 {
            x = x.matmul(w).tanh().softmax(0);
            cache.assign_at(0, row, x.sum_dim(1, true).t());
        }
        escape!(x)
    }) * 2
}

fn bits(tensors: [&Tensor; 2]) -> [Vec<u32>; 2] {
    tensors.map(Tensor::to_pod_vec)
}

fn finish<R>(mut job: Job<R>) -> R {
    job.advance(Duration::MAX).unwrap().unwrap()
}

#[test]
fn sliced_and_unsliced_runs_give_the_same_bits() {
    for host in [Host::plain(), Host::raised()] {
        let device = host.share();
        device.with(|| {
            let (weights, mut cache) = (torch::randn([24, 24]), torch::zeros([5, 24]));
            let expected = bits([&work(&weights, &mut cache), &cache]);
            for budget in [Duration::ZERO, Duration::from_millis(3), Duration::MAX] {
                let (mut w, mut cache, mut job) = (&weights + 0, torch::zeros([5, 24]), None);
                let started = counted(|| job = Some(torch::job(|| work(&w, &mut cache)).unwrap()));
                let (mut job, mut slices) = (job.unwrap(), Vec::new());
                assert_eq!((started.dispatches, job.progress()), (0, 0.0));
                let result = loop {
                    // The rest of the frame takes memory, and changes the job's input.
                    w.assign(w.matmul(&w).softmax(0));
                    let (mut encoder, mut result) = (host.encoder(), None);
                    let mut advance = || result = job.advance(budget).unwrap();
                    slices.push(counted(|| match slices.len() % 2 {
                        0 => device.record(&mut encoder, advance),
                        _ => advance(),
                    }));
                    drop(w.matmul(&w).softmax(0));
                    host.submit(encoder);
                    if let Some(result) = result {
                        break result;
                    }
                };
                assert_eq!(bits([&result, &cache]), expected);
                assert_eq!((job.progress(), job.advance(budget).unwrap().is_none()), (1.0, true));
                match budget {
                    Duration::ZERO => assert!(
                        slices.len() >= 8 && slices.iter().all(|slice| slice.dispatches <= 2)
                    ),
                    Duration::MAX => assert_eq!((slices.len(), slices[0].submits), (1, 0)),
                    _ => {}
                }
            }
        });
    }
}

#[test]
fn a_jobs_tensors_are_refused_until_it_ends_and_a_read_waits() {
    alone(|| {
        let (mut x, mut read) = (torch::ones([2]), None);
        let line = line!() + 1;
        let job = torch::job(|| {
            x.assign(&x + 1);
            read = Some(x.read::<f32>());
        });
        let error = x.try_to_vec::<f32>().unwrap_err();
        assert_says(&error.to_string(), &[&format!("jobs.rs:{line}:"), "not finished"]);
        assert!(matches!(try_scope!(<x> { escape!(x + 1) }), Err(Error::Unfinished { .. })));
        assert!(matches!(x.export(), Err(Error::Unfinished { .. })));
        torch::synchronize();
        assert!(read.as_mut().unwrap().try_take().is_none());
        finish(job.unwrap());
        assert_eq!(pollster::block_on(read.unwrap()).unwrap(), [2.0; 2]);
        assert_eq!(finish(torch::job(|| 5).unwrap()), 5);
    });
}

#[test]
fn a_cancelled_job_frees_its_memory_and_writes_nothing() {
    alone(|| {
        let (w, old) = (torch::randn([24, 24]), torch::zeros([5, 24]));
        let (before, mut cache) = (torch::memory_stats().active_bytes, old.clone());
        let mut job = torch::job(|| work(&w, &mut cache)).unwrap();
        (0..5).for_each(|_| assert!(job.advance(Duration::ZERO).unwrap().is_none()));
        assert_eq!(counted(|| job.cancel()).dispatches, 0);
        assert_eq!(cache.to_vec::<f32>(), [0.0; 120]);
        assert_eq!(
            (torch::memory_stats().active_bytes, old.to_vec::<f32>()),
            (before, vec![0.0; 120])
        );
    });
}

#[test]
fn an_abandoned_job_leaves_the_rows_that_it_has_written() {
    alone(|| {
        let (w, mut cache) = (torch::randn([24, 24]), torch::zeros([5, 24]));
        let mut whole = cache.clone();
        drop(work(&w, &mut whole));
        let (before, mut counts) = (torch::memory_stats().active_bytes, Vec::new());
        for slices in 0.. {
            let mut job = torch::job(|| work(&w, &mut cache)).unwrap();
            if (0..slices).any(|_| job.advance(Duration::ZERO).unwrap().is_some()) {
                break;
            }
            assert_eq!(counted(|| job.abandon()).dispatches, 0);
            let pairs = cache.to_vec::<f32>().into_iter().zip(whole.to_vec::<f32>());
            let written: Vec<_> = pairs.filter(|it| it.0 != 0.0).collect();
            assert!(written.iter().all(|(own, known)| own == known));
            assert_eq!(torch::memory_stats().active_bytes, before);
            counts.push(written.len());
        }
        assert!(counts.contains(&0) && counts.contains(&48), "{counts:?}");
    });
}

#[test]
fn a_job_goes_on_after_a_lack_of_memory_and_a_lost_slice() {
    let host = Host::plain();
    let device = host.share();
    device.with(|| {
        assert!(matches!(torch::job(|| torch::ones([65 << 20])), Err(Error::TooLarge { .. })));
        let w = torch::eye(24);
        let start = || torch::job(|| w.matmul(&w).matmul(&w).matmul(&w).sum()).unwrap();
        let mut job = start();
        device.fail_allocations_after(Some(0));
        assert!(matches!(job.advance(Duration::MAX), Err(Error::OutOfMemory { .. })));
        device.fail_allocations_after(None);
        assert_eq!(finish(job).item::<f32>(), 24.0);

        let mut job = start();
        device.record(&mut host.encoder(), || job.advance(Duration::ZERO).unwrap());
        assert_eq!(finish(job).item::<f32>(), 24.0);
    });
}

#[test]
fn a_profile_has_each_kernel_of_a_job_once() {
    alone(|| {
        let (w, profiler) = (torch::eye(24), Profiler::start());
        let mut job = torch::job(|| w.matmul(&w).matmul(&w).matmul(&w)).unwrap();
        job.advance(Duration::ZERO).unwrap();
        finish(job);
        let profile = profiler.stop();
        assert!(profile.kernels.iter().map(|kernel| &kernel.name).eq(["matmul"; 3]));
    });
}

#[test]
fn a_job_stops_inside_a_kernel_and_gives_the_same_bits() {
    let (image, weight) = (dense(&[1, 4, 190, 400]), dense(&[6, 4, 3, 3]));
    let (left, right, rows) = (dense(&[900, 24]), dense(&[24, 700]), dense(&[3, 200_000]));
    crate::support::on_both_paths(|| {
        let [image, weight, left, right, rows] =
            [&image, &weight, &left, &right, &rows].map(|it| it.upload());
        let work = || {
            // A workgroup that ran twice would add twice.
            let mut state = rows.exp();
            torch::synchronize();
            scope!(<image, left, rows> {
                state.assign(lift!(state) + 1);
                let sums = [image.conv2d(&weight, Conv::default()), left.matmul(&right).softmax(1), rows.sum_dim(1, false)];
                escape!((sums, state.clone()))
            })
        };
        let bits = |(sums, state): ([Tensor; 3], Tensor)| {
            let values = sums.iter().chain([&state]).flat_map(|it| it.to_vec::<f32>());
            values.map(f32::to_bits).collect::<Vec<_>>()
        };
        let (mut job, mut slices) = (torch::job(work).unwrap(), 1);
        let sliced = loop {
            match job.advance(Duration::ZERO).unwrap() {
                Some(result) => break result,
                None => slices += 1,
            }
        };
        assert!(slices > 16, "{slices} slices of 7 kernels");
        assert!(bits(sliced) == bits(work()));
    });
}

fn dense(shape: &[usize]) -> crate::reference::Dense {
    crate::reference::Dense::random(shape, &mut crate::support::Rng::new(shape[0] as u64))
}

#[test]
fn jobs_that_share_a_budget_each_take_their_time_off_it() {
    alone(|| {
        let x = torch::eye(24);
        let [mut first, mut second, mut third] =
            [(); 3].map(|()| torch::job(|| x.matmul(&x).softmax(0).matmul(&x)).unwrap());
        let mut plenty = Duration::from_secs(100);
        assert!(first.advance_within(&mut plenty).unwrap().is_some());
        assert!((Duration::from_secs(90)..Duration::from_secs(100)).contains(&plenty));

        let mut little = Duration::from_nanos(1);
        let spent = counted(|| assert!(second.advance_within(&mut little).unwrap().is_none()));
        assert_eq!((spent.dispatches, little), (1, Duration::ZERO));
        let spent = counted(|| assert!(third.advance_within(&mut little).unwrap().is_none()));
        assert_eq!((spent.dispatches, third.progress()), (0, 0.0));
    });
}
