//! Frame mode's frames as data, and which frames it times.

use std::time::Duration;

use torch::prelude::*;
use torch::profiler::{Frame, FrameProfiler, Profiler};
use torch::{Device, DeviceOptions};

use super::layers;
use crate::support::{alone, counted, open};

/// Runs `count` frames of `work`, on a GPU that keeps up.
fn play(profiler: &mut FrameProfiler, count: usize, mut work: impl FnMut()) {
    for _ in 0..count {
        work();
        torch::synchronize();
        profiler.end_frame();
    }
}

/// The frames that had work, once all their times have arrived.
fn busy_frames(profiler: &mut FrameProfiler) -> Vec<Frame> {
    let mut frames = profiler.take_frames();
    play(profiler, 16, || {});
    frames.extend(profiler.take_frames());
    frames.retain(|frame| !frame.work.is_empty());
    frames
}

#[test]
fn a_frame_has_its_spans_their_work_and_its_memory() {
    alone(|| {
        let (x, mut kept) = (torch::eye(64), Vec::new());
        Device::current().unwrap().set_budget(Some(64 << 20));
        let mut profiler = FrameProfiler::start();
        play(&mut profiler, 3, || {
            kept.push(layers(&x, 2));
            drop(x.exp());
        });
        let (frames, mut gpu_is_free) = (busy_frames(&mut profiler), Duration::ZERO);
        assert_eq!(frames.iter().map(|frame| frame.number).collect::<Vec<_>>(), [0, 1, 2]);
        for frame in &frames {
            let path = |work| frame.spans_around(work).map(|at| &*frame.spans[at].name).collect();
            assert_eq!(
                frame.work.iter().map(path).collect::<Vec<Vec<_>>>(),
                [&["layer", "network"][..], &["layer", "network"], &["network"], &[]]
            );
            let tensors = frame.number + 2;
            assert_eq!(frame.memory.active_bytes, tensors * 64 * 64 * 4);
            assert_eq!(frame.memory.budget_bytes, Some(64 << 20));
            assert!(frame.peak_active_bytes > frame.memory.active_bytes, "it has the arena");

            assert!(
                frame
                    .spans
                    .iter()
                    .all(|it| frame.time.contains(&it.start) && it.cpu_time.is_some())
            );
            let times: Vec<_> = frame.work.iter().map(|work| work.time.clone().unwrap()).collect();
            for time in &times {
                assert!(
                    gpu_is_free.max(frame.spans[0].start) <= time.start && time.start < time.end
                );
                gpu_is_free = time.end;
            }
            let sum = |count: usize| Some(times[..count].iter().map(|it| it.end - it.start).sum());
            assert_eq!(
                [frame.gpu_time_of(1), frame.gpu_time_of(0), frame.gpu_time()],
                [1, 3, 4].map(sum)
            );
        }
        assert!(frames.windows(2).all(|pair| pair[0].time.end == pair[1].time.start));
    });
}

#[test]
fn without_timestamps_a_frame_has_no_gpu_time() {
    open(DeviceOptions::default().timestamps(false)).with(|| {
        let (x, mut profiler) = (torch::eye(4), FrameProfiler::start());
        play(&mut profiler, 1, || drop(layers(&x, 1)));
        let [frame] = &busy_frames(&mut profiler)[..] else { panic!("one frame had work") };
        assert_eq!(
            (&*frame.spans[0].name, frame.gpu_time(), frame.memory.budget_bytes),
            ("network", None, None)
        );
    });
}

#[test]
fn every_frame_is_timed_only_after_the_start_and_after_a_look() {
    alone(|| {
        let (x, mut profiler) = (torch::ones([4]), FrameProfiler::start());
        let mut numbers = Vec::new();
        let run = counted(|| play(&mut profiler, 200, || drop(x.exp())));
        assert_eq!(run.submits, 200, "times that nobody wants ride in later work");
        // This look is in frame 200, which has begun untimed.
        numbers.extend(profiler.take_frames().iter().map(|frame| frame.number));
        play(&mut profiler, 225, || drop(x.exp()));
        numbers.extend(busy_frames(&mut profiler).iter().map(|frame| frame.number));
        let expected = (0..32).chain([62, 93, 124, 155, 186]).chain(201..425);
        // Frames wait to be taken for 240 frames.
        let is_kept = |number: &u64| *number < 32 || *number > 424 - 240;
        assert_eq!(numbers, expected.filter(is_kept).collect::<Vec<_>>());
    });
}

#[test]
fn a_sampled_frame_keeps_a_span_that_ends_after_it_and_no_other_frames_work() {
    alone(|| {
        let (x, mut profiler) = (torch::ones([4]), FrameProfiler::start());
        // Another profiler has every run timed.
        let _other = Profiler::start();
        for frame in 0..100 {
            profile_span!("frame {frame}");
            drop(x.exp());
            profiler.end_frame();
        }
        let late = busy_frames(&mut profiler).into_iter().filter(|frame| frame.number > 32);
        let summary = |frame: Frame| {
            let own = &frame.spans[frame.work[0].span.unwrap()];
            (own.name.clone(), own.cpu_time.is_some(), frame.work.len())
        };
        let expected = ["frame 62", "frame 93"].map(|name| (name.to_owned(), true, 1));
        assert_eq!(late.map(summary).collect::<Vec<_>>(), expected);
    });
}

#[test]
fn a_frame_that_never_ends_stops_growing() {
    alone(|| {
        let mut profiler = FrameProfiler::start();
        play(&mut profiler, 1, || {
            for _ in 0..5000 {
                profile_span!("tiny");
            }
        });
        let frame = profiler.take_frames().remove(0);
        assert_eq!((frame.spans.len(), frame.dropped), (4096, 5000 - 4096));
    });
}
