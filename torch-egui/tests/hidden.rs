//! What a hidden panel costs. Any profiler in a process has spans opened, so this test has a process of its own.

use std::cell::Cell;

use egui_kittest::Harness;
use torch::prelude::*;
use torch_egui::Panel;

/// How many of the next `frames` are timed. A span's name is formatted only in those.
fn timed_of(harness: &mut Harness<bool>, frames: usize) -> usize {
    let timed = Cell::new(0);
    let name = std::fmt::from_fn(|f| f.write_str(&timed.replace(timed.get() + 1).to_string()));
    for _ in 0..frames {
        {
            profile_span!("{name}");
            drop(torch::ones([4]).exp());
        }
        harness.step();
    }
    timed.get()
}

#[test]
fn a_hidden_panel_soon_stops_timing_every_frame() {
    let mut panel = Panel::new(&torch::Device::current().unwrap());
    let show = |ui: &mut egui::Ui, is_shown: &mut bool| {
        if *is_shown {
            panel.ui(ui);
        }
    };
    let mut harness = Harness::builder().build_ui_state(show, true);
    assert_eq!(timed_of(&mut harness, 62), 62);
    *harness.state_mut() = false;
    timed_of(&mut harness, 241);
    assert_eq!(timed_of(&mut harness, 62), 2);
}
