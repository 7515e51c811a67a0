//! What a profile gives besides its table: sorting, frames, futures and traces.

use serde_json::Value;
use torch::prelude::*;
use torch::profiler::{Column, FrameProfiler, GroupBy, Profile, Profiler, profile, profile_async};

use crate::support::{MIB, alone, assert_says, counted};

pub(crate) const HOSTILE: &str =
    "</script><img src=x onerror=\"document.title='broken'\"> \\ ' \u{2028} /*DATA*/";

#[scoped]
#[profiled]
pub(crate) fn model(x: &Tensor) -> Tensor {
    let wide = {
        profile_span!("layer 10");
        x.repeat([4, 1]).exp().t().sum_dim(1, false)
    };
    profile_span!("layer 2");
    let narrow = wide.matmul(x.t());
    profile_span!("{HOSTILE}");
    escape!(narrow.flip(0).tanh())
}

#[test]
fn spans_give_their_peak_memory_and_rows_sort_by_any_column() {
    alone(|| {
        let x = torch::ones([512, 512]);
        let (_, profile) = profile(|| model(&x));
        let spans = profile.key_averages_by(GroupBy::Span);
        let peaks =
            ["model", "layer 10", "layer 2"].map(|name| spans.get(name).unwrap().peak_bytes / MIB);
        assert_eq!(peaks, [5, 5, 1]);
        let order = |column| {
            spans.clone().sort_by(column).iter().map(|row| row.name.clone()).collect::<Vec<_>>()
        };
        assert_eq!(order(Column::Name), [HOSTILE, "layer 2", "layer 10", "model"]);
        assert_eq!(order(Column::Bytes), ["model", "layer 10", "layer 2", HOSTILE]);
        let layer = spans.get("layer 10").unwrap();
        let seconds = layer.gpu_time.unwrap().as_secs_f64();
        assert!(
            (layer.gigabytes_per_second().unwrap() * seconds * 1e9 / layer.bytes as f64 - 1.0)
                .abs()
                < 1e-9
        );
    });
}

#[test]
fn a_kernel_fused_across_spans_is_charged_to_its_product_or_else_its_last_op() {
    fn within<'s>(name: &str, op: impl FnOnce() -> Temp<'s>) -> Temp<'s> {
        profile_span!("{name}");
        op()
    }
    alone(|| {
        let x = torch::eye(4);
        let (_, profile) = profile(|| {
            scope!(<x> {
                let (product, chain) = (within("first", || x.matmul(x)), within("third", || x.exp()));
                escape!((within("second", || product.relu()), within("fourth", || chain.tanh())))
            })
        });
        let charged: Vec<_> = profile
            .kernels
            .iter()
            .map(|kernel| (&*kernel.name, &*profile.spans[kernel.span.unwrap()].name))
            .collect();
        assert_eq!(charged, [("matmul+relu", "first"), ("exp+tanh", "fourth")]);
    });
}

#[test]
fn profiles_can_be_awaited_and_can_overlap() {
    alone(|| {
        let x = torch::eye(4);
        let outer = Profiler::start();
        drop(x.exp());
        let (sum, inner) =
            pollster::block_on(profile_async(async { x.sum().read::<f32>().await.unwrap() }));
        let stopped = outer.stop_async();
        drop(x.tanh());
        let names = |profile: &Profile| {
            profile
                .kernels
                .iter()
                .map(|kernel| (kernel.name.clone(), kernel.gpu.is_some()))
                .collect::<Vec<_>>()
        };
        assert_eq!((sum, names(&inner)), (vec![4.0], vec![("sum".to_owned(), true)]));
        assert_eq!(
            names(&pollster::block_on(stopped)),
            [("exp".to_owned(), true), ("sum".to_owned(), true)]
        );
    });
}

#[test]
fn calls_that_nobody_collects_are_recorded_or_counted() {
    #[profiled]
    fn tick(x: &Tensor) {
        drop(x.exp());
    }
    torch::Device::new().unwrap().with(|| {
        let (x, profiler) = (torch::ones([1]), Profiler::start_with_capacity(1000));
        (0..10_000).for_each(|_| tick(&x));
        // The one query set's buffer, and a small one for each submission in flight.
        assert!(torch::memory_stats().transfer_bytes < MIB);
        let profile = profiler.stop();
        assert_eq!(
            (
                profile.spans.len(),
                profile.dropped_spans,
                profile.kernels.len(),
                profile.dropped_kernels
            ),
            (1000, 9000, 1000, 9000)
        );
    });
}

#[test]
fn frame_mode_rolls_over_complete_frames_and_keeps_the_plan() {
    alone(|| {
        let x = torch::ones([16, 16]);
        drop(model(&x));
        let mut frames = FrameProfiler::start();
        let run = counted(|| {
            for frame in 0..300 {
                profile_span!("{}", if frame < 10 { "loading" } else { "playing" });
                drop(model(&x));
                frames.end_frame();
                frames.take_frames();
            }
        });
        // With no more runs, the last frames' times still arrive.
        for _ in 0..25 {
            torch::synchronize();
            frames.end_frame();
        }
        let spans = frames.spans();
        let named = |name: &str| spans.iter().find(|span| span.name == name);
        let (whole, part) = (named("model").unwrap(), named("layer 10").unwrap());
        assert_eq!(
            (run.plans_built, whole.frames, named("loading").is_none()),
            (0, 240 - 25, true)
        );
        assert!(
            whole.gpu.unwrap().mean > part.gpu.unwrap().mean
                && whole.gpu.unwrap().p99 >= part.gpu.unwrap().p99
                && whole.cpu.mean > part.cpu.mean
        );
        assert_says(&frames.to_string(), &["GPU p99", "layer 2"]);
    });
}

#[test]
fn the_chrome_trace_has_cpu_gpu_and_memory_tracks() {
    let (x, path) =
        alone(|| (torch::ones([16, 16]), tempfile::NamedTempFile::new().unwrap().into_temp_path()));
    let (_, profile) = x.device().with(|| profile(|| model(&x)));
    profile.export_chrome_trace(&path).unwrap();
    let trace: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let events = |phase: &'static str, pid: u32| {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(move |event| event["ph"] == phase && event["pid"] == pid)
    };
    assert_eq!(
        events("X", 1).map(|span| span["name"].as_str().unwrap()).collect::<Vec<_>>(),
        ["model", "layer 10", "layer 2", HOSTILE]
    );
    let times: Vec<_> = events("X", 2)
        .map(|kernel| [&kernel["ts"], &kernel["dur"]].map(|micros| micros.as_f64().unwrap()))
        .collect();
    assert!(
        times.len() == profile.kernels.len()
            && times.windows(2).all(|pair| pair[0][0] + pair[0][1] <= pair[1][0] + 0.01)
    );
    assert_eq!(
        events("C", 2).filter(|sample| sample["args"]["active"].as_u64() >= Some(1024)).count(),
        4
    );
    assert_says(
        &profile.export_chrome_trace("no/such/trace.json").unwrap_err().to_string(),
        &["no/such/trace.json"],
    );
}
