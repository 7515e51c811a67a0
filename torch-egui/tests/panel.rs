//! The panel in egui's own harness, as a user sees and uses it.

#[path = "../examples/pond/water.rs"]
mod water;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use egui::{Color32, Theme, Vec2};
use egui_kittest::Harness;
use egui_kittest::kittest::Queryable;
use torch::prelude::*;
use torch::{Device, DeviceOptions};
use torch_egui::Panel;

use crate::water::Water;

const TALL: [f32; 2] = [480.0, 1400.0];

/// Runs a test on a device of its own. With no adapter, the test fails.
fn on_device(options: DeviceOptions, test: impl FnOnce(&Device)) {
    let device = Device::with_options(options).unwrap();
    device.with(|| test(&device));
}

/// A panel that fills the screen, at ten frames a second.
fn harness(size: impl Into<Vec2>, theme: Theme) -> Harness<'static> {
    let mut panel = Panel::default();
    let builder = Harness::builder().with_size(size).with_theme(theme).with_step_dt(0.1);
    builder.with_max_steps(100).build_ui(move |ui| panel.ui(ui))
}

/// Runs `count` frames of `work`, on a GPU that keeps up.
fn play<State>(harness: &mut Harness<State>, count: usize, mut work: impl FnMut()) {
    for _ in 0..count {
        work();
        torch::synchronize();
        harness.step();
    }
}

fn click(harness: &mut Harness, label: &str) {
    harness.get_by_label_contains(label).click();
    harness.run_steps(4);
}

fn shows<State>(harness: &Harness<State>, text: &str) -> bool {
    harness.query_all_by_label_contains(text).next().is_some()
}

/// The texts of the row that has `name`, from left to right.
fn row(harness: &Harness, name: &str) -> Vec<String> {
    let middle = harness.get_by_label(name).rect().center().y;
    let labels = harness.query_all_by_role(egui::accesskit::Role::Label);
    let mut cells: Vec<_> = labels.filter(|it| it.rect().y_range().contains(middle)).collect();
    cells.sort_by(|a, b| a.rect().left().total_cmp(&b.rect().left()));
    cells.iter().filter_map(|it| it.value()).collect()
}

/// The place in the example's source that has `code`.
fn place_of(code: &str) -> String {
    let source = include_str!("../examples/pond/water.rs");
    format!("pond/water.rs:{}", source.lines().position(|it| it.contains(code)).unwrap() + 1)
}

#[test]
fn it_finds_the_examples_leak_and_nan_and_neither_once_they_are_mended() {
    for has_bugs in [true, false] {
        on_device(DeviceOptions::default().check_finite(true), |device| {
            let (mut water, mut harness) = (Water::new(), harness(TALL, Theme::Dark));
            (water.leaks, water.divides_by_zero) = (has_bugs, has_bugs);
            // The mended history fills in its first 60 frames.
            (0..60).for_each(|_| water.advance(true));
            play(&mut harness, 40, || water.advance(true));

            let nan = format!("{}: its inputs are finite", place_of("across / if"));
            let seen = ["Faults: 1", &nan, "not finite", "Spoilt by div", "1 piling up"];
            assert_eq!(seen.map(|text| shows(&harness, text)), [has_bugs; 5]);
            // A thumbnail is 64 by 64 floats, and ten are made in a second.
            let growth = row(&harness, &place_of("let thumbnail")).pop().unwrap();
            assert_eq!(growth == "+160.0 KB", has_bugs, "{growth}");
            assert_eq!(device.take_faults().is_empty(), !has_bugs, "the panel takes none");
        });
    }
}

#[test]
fn memory_is_shown_against_its_budget() {
    on_device(DeviceOptions::default(), |device| {
        let (_tensor, mut harness) = (torch::zeros([1 << 19]), harness(TALL, Theme::Dark));
        assert!(shows(&harness, "2.0 MB active") && shows(&harness, "no budget"));
        for (budget, text, is_nearly_full) in
            [(4 << 20, "4.0 MB budget", false), (2 << 20, "2.0 MB budget", true)]
        {
            device.set_budget(Some(budget));
            harness.step();
            assert_eq!(
                [text, "Memory: 100% of the budget"].map(|it| shows(&harness, it)),
                [true, is_nearly_full]
            );
        }
    });
}

#[scoped]
#[profiled]
fn network(x: &Tensor) -> Tensor {
    let hidden = {
        profile_span!("first\nlayer");
        x.matmul(x).relu()
    };
    escape!(hidden.matmul(hidden))
}

#[test]
fn spans_are_a_tree_with_gpu_times_if_the_device_has_any() {
    for has_timestamps in [true, false] {
        on_device(DeviceOptions::default().timestamps(has_timestamps), |_| {
            let (x, mut harness) = (torch::ones([128, 128]), harness(TALL, Theme::Dark));
            play(&mut harness, 20, || drop(network(&x)));
            let left = |name| harness.get_by_label(name).rect().left();
            assert!(left("All work") < left("network") && left("network") < left("first layer"));
            assert_eq!(shows(&harness, "no timestamp queries"), !has_timestamps);

            let gpu_mean =
                |name| row(&harness, name)[1].trim_end_matches(" ms").parse::<f64>().unwrap();
            if has_timestamps {
                assert!(
                    0.0 < gpu_mean("first layer") && gpu_mean("first layer") < gpu_mean("network")
                );
                assert_eq!(gpu_mean("network"), gpu_mean("All work"));
            }
        });
    }
}

#[test]
fn arenas_name_their_values_and_late_compiles_can_be_cleared() {
    on_device(DeviceOptions::default(), |device| {
        let x = torch::ones([128, 128]);
        device.clear_late_compiles();
        drop(network(&x));
        let mut harness = harness(TALL, Theme::Dark);
        click(&mut harness, "Arenas");
        assert!(shows(&harness, "64.0 KB: network at tests/panel.rs:"));
        assert!(shows(&harness, "hidden: f32[128, 128] at tests/panel.rs:"));

        click(&mut harness, "Late compiles: 2, of up to");
        assert!(shows(&harness, "matmul+relu at tests/panel.rs:"));
        click(&mut harness, "Clear");
        assert!(device.late_compiles().is_empty() && shows(&harness, "No work has waited"));
    });
}

fn count_pixels(harness: &mut Harness, color: Color32) -> usize {
    harness.render().unwrap().pixels().filter(|pixel| pixel.0 == color.to_array()).count()
}

#[test]
fn a_watched_tensor_is_a_picture_or_a_histogram_and_follows_its_values() {
    const MAGENTA: Color32 = Color32::from_rgb(255, 0, 200);
    on_device(DeviceOptions::default(), |_| {
        let mut harness = harness(TALL, Theme::Light);
        play(&mut harness, 4, || {
            _ = torch::tensor(&[1.0, 2.0, 6.0, f32::NAN], [2, 2]).watch("grid")
        });
        assert!(
            ["grid: f32[2, 2]", "1 to 6, mean 3", "1 not finite"]
                .iter()
                .all(|it| shows(&harness, it))
        );
        // The picture is 128 points wide, and the legend's square is 8.
        let in_picture = count_pixels(&mut harness, MAGENTA);
        click(&mut harness, "Histogram");
        assert_eq!(in_picture - count_pixels(&mut harness, MAGENTA), 64 * 64);

        click(&mut harness, "Picture");
        play(&mut harness, 4, || _ = torch::full([2, 2], 7.0).watch("grid"));
        assert_eq!(
            (shows(&harness, "7 to 7, mean 7"), count_pixels(&mut harness, MAGENTA)),
            (true, 0)
        );
    });
}

#[test]
fn odd_tensors_and_names_fit_any_width_and_the_pointer_may_be_anywhere() {
    on_device(DeviceOptions::default(), |device| {
        device.set_budget(Some(u64::MAX - 1));
        let long = "very long ".repeat(200);
        let work = || {
            profile_span!("{long}");
            torch::zeros([0, 3]).watch("empty");
            torch::full([2, 3, 3], f32::NAN).watch(&long);
            torch::scalar(true).watch("");
            torch::arange(20_000).reshape([10_000, 2]).watch("thin");
        };
        for width in [20.0, 300.0, 900.0] {
            let mut harness = harness([width, 900.0], Theme::Dark);
            play(&mut harness, 14, work);
            let right = |name| {
                harness
                    .query_all_by_label_contains(name)
                    .map(|it| it.rect().right())
                    .reduce(f32::max)
            };
            assert!(right("very long").unwrap() <= width.max(300.0));
            for y in (0..900).step_by(20) {
                harness.hover_at(egui::pos2(width / 30.0 * (y / 20 % 30) as f32, y as f32));
                harness.step();
            }
        }
    });
}

#[test]
fn the_window_follows_the_default_device_and_lets_go_of_the_old_one() {
    let mut harness = Harness::builder()
        .with_size(TALL)
        .with_max_steps(100)
        .build_ui(|ui| torch_egui::window(ui));
    assert!(shows(&harness, "No device is open yet") && Device::try_current().is_none());
    for megabytes in [1, 3] {
        on_device(DeviceOptions::default(), |device| {
            let _tensor = torch::zeros([megabytes << 18]);
            harness.run_steps(3);
            assert!(shows(&harness, &format!("{megabytes}.0 MB active")));
            device.report_lost("it was unplugged");
            harness.run_steps(3);
            assert!(shows(&harness, "it was unplugged"));
        });
    }
}

/// It counts nothing in time: the GPU's work must just be unfinished when the panel has been drawn.
#[test]
fn with_long_work_queued_it_does_not_wait() {
    on_device(DeviceOptions::default(), |device| {
        let (x, mut harness) = (torch::eye(512), harness(TALL, Theme::Dark));
        let came_back_first = |layers: usize| {
            // A submit after the long one would wait for it on a software adapter, so the watch's copy shares its encoder.
            let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
            device.record(
                &mut encoder,
                || scope!(<x> { _ = (0..layers).fold(x, |y, _| y.matmul(x)).watch("slow") }),
            );
            let is_done = Arc::new(AtomicBool::new(false));
            let flag = is_done.clone();
            encoder.on_submitted_work_done(move || flag.store(true, Relaxed));
            device.wgpu_queue().submit([encoder.finish()]);
            harness.run_steps(6);
            device.wgpu_device().poll(torch::wgpu::PollType::Poll).unwrap();
            let is_first = !is_done.load(Relaxed);
            play(&mut harness, 2, || {});
            is_first
        };
        assert!([4, 40, 400, 4000].into_iter().any(came_back_first));
        assert!(shows(&harness, "slow: f32[512, 512]"));
    });
}

/// With `TORCH_EGUI_SCREENSHOTS=FOLDER`, it saves what it draws.
#[test]
fn it_draws_in_both_themes() {
    for (theme, name) in [(Theme::Dark, "dark"), (Theme::Light, "light")] {
        on_device(DeviceOptions::default().check_finite(true), |_| {
            let (mut water, mut harness) = (Water::new(), harness([860.0, 680.0], theme));
            play(&mut harness, 40, || water.advance(true));
            click(&mut harness, "Arenas");
            harness.remove_cursor();
            play(&mut harness, 4, || water.advance(true));
            let warning = theme.default_visuals().warn_fg_color;
            for color in [Color32::from_rgb(66, 135, 220), Color32::from_rgb(255, 0, 200), warning]
            {
                assert!(count_pixels(&mut harness, color) > 20, "nothing is drawn in {color:?}");
            }
            if let Some(folder) = std::env::var_os("TORCH_EGUI_SCREENSHOTS") {
                let path = std::path::Path::new(&folder).join(format!("{name}.png"));
                harness.render().unwrap().save(path).unwrap();
            }
        });
    }
}
