//! Values that are watched or printed, and arrive later.

use std::process::Command;
use std::time::Duration;

use torch::prelude::*;
use torch::{Device, DeviceOptions, wgpu};

use crate::support::{alone, assert_says, counted, open};

#[scoped]
fn doubled_sum(x: &Tensor) -> Tensor {
    escape!((x * 2).watch("doubled").sum())
}

/// The values of each name, once all that was submitted has arrived.
fn arrived() -> Vec<(String, Vec<f64>)> {
    torch::synchronize();
    let all = Device::current().unwrap().watched();
    all.iter().map(|it| (it.name.to_string(), it.values())).collect()
}

fn doubled(values: [f64; 2]) -> [(String, Vec<f64>); 1] {
    [("doubled".to_owned(), values.to_vec())]
}

fn pair(first: f32) -> Tensor {
    torch::tensor(&[first, 10.0], [2])
}

/// Does `work` in an encoder of the engine's, which is then submitted or dropped.
fn in_a_frame<R>(is_submitted: bool, work: impl FnOnce() -> R) -> R {
    let device = Device::current().unwrap();
    let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
    let result = device.record(&mut encoder, work);
    if is_submitted {
        device.wgpu_queue().submit([encoder.finish()]);
    }
    result
}

#[test]
fn the_latest_values_of_each_name_are_kept_whatever_their_dtype_or_layout() {
    alone(|| {
        (0..5).for_each(|round| drop(doubled_sum(&pair(round as f32))));
        let grid = torch::tensor(&[1, 2, 3, 16_777_217], [2, 2]);
        scope!(<grid> {
            grid.t().watch("ints").gt(2).watch("bools");
            grid.select(0, 0).to_dtype(DType::F16).watch("halves");
            grid.narrow(0, 0, 0).watch("empty");
        });
        torch::scalar(0.5).watch("owned");
        let expected = [
            ("bools", &[0.0, 1.0, 0.0, 1.0][..]),
            ("doubled", &[8.0, 20.0]),
            ("empty", &[]),
            ("halves", &[1.0, 2.0]),
            ("ints", &[1.0, 3.0, 2.0, 16_777_217.0]),
            ("owned", &[0.5]),
        ];
        assert_eq!(arrived(), expected.map(|(name, values)| (name.to_owned(), values.to_vec())));
        assert_eq!(torch::memory_stats().active_bytes, 256, "only the grid is left");
    });
}

#[test]
fn a_watch_keeps_the_gradient_and_sees_a_value_before_it_is_written_over() {
    alone(|| {
        let weight = Param::new(pair(3.0));
        let mut sgd = optim::Sgd::new(&weight, 1.0);
        scope!(<weight> {
            weight.watch("weight").square().sum().backward();
            sgd.step();
        });
        assert_eq!(weight.tensor().to_vec::<f32>(), [-3.0, -10.0]);
        assert_eq!(arrived()[0].1, [3.0, 10.0]);
    });
}

#[test]
fn a_large_tensor_is_thinned_out_evenly() {
    alone(|| {
        scope!({
            torch::arange(3 * 1001 * 1200).reshape([3, 1001, 1200]).watch("image");
        });
        let (values, watched) = (arrived().remove(0).1, Device::current().unwrap().watched());
        assert_eq!(
            [&*watched[0].shape, &*watched[0].sampled_shape],
            [[3, 1001, 1200], [3, 501, 600]]
        );
        let expected = |at: usize| (at / 300_600 * 1001 + at / 600 % 501 * 2) * 1200 + at % 600 * 2;
        assert!(values.into_iter().eq((0..3 * 501 * 600).map(|at| expected(at) as f64)));
    });
}

#[test]
fn in_an_engines_encoder_it_rides_in_that_submit_or_is_dropped_with_it() {
    alone(|| {
        let (x, y) = (pair(1.0), pair(2.0));
        assert_eq!(counted(|| drop(in_a_frame(true, || doubled_sum(&x)))).submits, 0);
        assert_eq!(arrived(), doubled([2.0, 20.0]));
        drop(in_a_frame(false, || doubled_sum(&y)));
        assert_eq!(arrived(), doubled([2.0, 20.0]));
    });
}

#[test]
fn a_job_delivers_when_it_ends_and_a_cancelled_one_frees_its_copy() {
    for is_in_frames in [false, true] {
        alone(|| {
            let x = pair(1.0);
            drop(torch::job(|| doubled_sum(&x)).unwrap());
            assert_eq!((torch::memory_stats().active_bytes, arrived()), (256, vec![]));

            let mut job =
                torch::job(|| doubled_sum(&x).reshape([1, 1]).matmul(torch::eye(1))).unwrap();
            let mut is_done = || job.advance(Duration::ZERO).unwrap().is_some();
            loop {
                assert_eq!(arrived(), []);
                if if is_in_frames { in_a_frame(true, &mut is_done) } else { is_done() } {
                    break;
                }
            }
            // Not `synchronize`, which also submits the arguments of a device that has no immediates.
            let device = Device::current().unwrap();
            device.wgpu_device().poll(wgpu::PollType::wait_indefinitely()).unwrap();
            let work = counted(|| drop(device.watched()));
            assert_eq!(work.submits, 0, "the copy went with the last slice");
            assert_eq!(arrived(), doubled([2.0, 20.0]));
        });
    }
}

#[test]
fn each_replay_delivers_wherever_it_goes_and_a_dry_run_never_does() {
    alone(|| {
        let mut capture = torch::capture(&[("x", &pair(0.0))], |x| [doubled_sum(&x[0])]).unwrap();
        let mut replay = |first| capture.replay(&[&pair(first)]).map(drop).unwrap();
        torch::dry_run(|| (replay(9.0), doubled_sum(&pair(9.0))));
        assert_eq!(arrived(), []);
        [1.0, 2.0].into_iter().for_each(&mut replay);
        assert_eq!(arrived(), doubled([4.0, 20.0]));
        in_a_frame(true, || replay(3.0));
        assert_eq!(arrived(), doubled([6.0, 20.0]));
        let mut job = torch::job(|| replay(4.0)).unwrap();
        while job.advance(Duration::ZERO).unwrap().is_none() {}
        assert_eq!(arrived(), doubled([8.0, 20.0]));
    });
}

#[test]
fn spoilt_values_arrive_with_their_fault_which_is_counted_and_still_to_be_taken() {
    let device = open(DeviceOptions::default().check_finite(true));
    device.with(|| {
        let sums = [0.0, 1.0, 0.0].map(|first| doubled_sum(&pair(first).log()));
        assert_eq!(arrived()[0].1[0], f64::NEG_INFINITY);
        assert_eq!(device.watched()[0].fault.as_ref().unwrap().op, "log");
        assert!(sums[0].try_item::<f32>().is_err());
        let counts =
            || device.fault_counts().iter().map(|it| (it.first.op, it.count)).collect::<Vec<_>>();
        assert_eq!(
            (counts(), device.take_faults().len(), counts()),
            (vec![("log", 2)], 1, vec![("log", 2)])
        );
    });
}

#[test]
fn a_frame_with_too_many_watches_keeps_the_latest() {
    alone(|| {
        let x = torch::arange(1100);
        in_a_frame(
            true,
            || scope!(<x> { (0..1100).for_each(|at| _ = x.select(0, at).watch(&format!("{at:04}"))) }),
        );
        let all = arrived();
        assert_eq!(
            (all.len(), &all[0], all[255].1[0]),
            (256, &("0844".to_owned(), vec![844.0]), 1099.0)
        );
    });
}

/// It runs again in a process of its own, whose standard error it reads.
#[test]
fn printed_values_follow_under_their_name_or_their_number() {
    const CHILD: &str = "TORCH_SCOPE_PRINTING";
    let line = line!() + 6;
    if std::env::var_os(CHILD).is_some() {
        return alone(|| {
            let x = pair(1.0);
            in_a_frame(
                true,
                || scope!(<x> { eprintln!("record {:.1}", (x + 0.5).print("named")) }),
            );
            let mut job = torch::job(|| eprintln!("job {}", torch::arange(2000))).unwrap();
            while job.advance(Duration::ZERO).unwrap().is_none() {}
            let show = |x: &[Tensor]| {
                eprintln!("capture {}", x[0]);
                []
            };
            let mut capture = torch::capture(&[("x", &x)], show).unwrap();
            [5.0, 6.0].into_iter().for_each(|first| _ = capture.replay(&[&pair(first)]).unwrap());
            torch::synchronize();
            // A read blocks until the earlier value has arrived, which must still wait for the end of the line.
            in_a_frame(true, || scope!(<x> { _ = (x * 2.0).print("early") }));
            eprintln!("whole {x:.0} line");
            torch::synchronize();
        });
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--exact", &name, "--nocapture"]).env(CHILD, "1").output().unwrap();
    assert_says(
        &String::from_utf8_lossy(&output.stderr),
        &[
            &format!("[{}:{line}] named = tensor([ 1.5000, 10.5000])", file!()),
            "record tensor(<f32[2], to follow as #1>)",
            "#1 = tensor([ 1.5, 10.5])",
            "job tensor(<i32[2000], to follow as #2>)",
            "#2 = tensor([   0,    1,    2,  ..., 1997, 1998, 1999])",
            "capture tensor(<f32[2], to follow as #3>)",
            "whole tensor([ 1., 10.]) line\n",
            "early = tensor([ 2., 20.])",
            "#3 = tensor([ 5., 10.])\n#3 = tensor([ 6., 10.])",
        ],
    );
}
