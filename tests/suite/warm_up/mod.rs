//! Compiling kernels ahead of play, and hearing of those that were not.

mod files;
mod late;
mod ranges;

use std::time::Duration;

use torch::{WarmUp, WarmUpProgress};

/// Advances as a loading screen does, with no time to spare, and gives each frame's progress.
fn frames(warm_up: &mut WarmUp) -> Vec<WarmUpProgress> {
    let mut all: Vec<WarmUpProgress> = Vec::new();
    while !all.last().is_some_and(WarmUpProgress::is_finished) {
        all.push(warm_up.advance(Duration::ZERO).unwrap());
        std::thread::sleep(Duration::from_millis(1));
    }
    assert!(all.is_sorted_by_key(|it| it.fraction) && all.last().unwrap().fraction == 1.0);
    all
}
