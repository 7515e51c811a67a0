//! The host's heap in a long run. It counts the whole process's allocations, so it is a binary of its
//! own with one test. `TORCH_SCOPE_FRAMES` sets the length.

#[path = "../examples/replay/layers.rs"]
mod layers;

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use torch::prelude::*;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[scoped]
#[profiled]
fn frame(state: &mut Tensor, ops: usize, size: usize) {
    let x = (0..ops).fold(lift!(state).narrow(0, 0, size), |x, _| (x * 0.5).tanh());
    state.assign_at(0, 0, x + 1);
}

/// Records layers of every kind, whose results nothing uses, so that wgpu allocates nothing for them.
#[scoped]
fn record(image: &Tensor, kernel: &Tensor, weight: &Param, layers: usize) {
    for _ in 0..layers {
        let pooled =
            image.conv2d(kernel, Conv::default().padding(1)).max_pool2d(Window::new(3).padding(1));
        let x = pooled.flatten(1, -1).transpose(0, 1).reshape([-1, 4]);
        let options = Attention::causal().mask(x.narrow(1, 0, 1).gt(0));
        let x = x.scaled_dot_product_attention(x, x, options).layer_norm(x.select(0, 0), 0, 1e-5);
        let scores = torch::cat(&[x, x.gelu()], 0).linear(weight).softmax(-1);
        let _ = scores.gather(1, scores.argmax(1, true)).mean();
    }
}

const SCALE: &str = "
@group(0) @binding(0) var<uniform> factor: f32;
@group(0) @binding(1) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(1)
fn main() { x[0] *= factor; }";

/// The same for the ready-made layers, and for a kernel of one's own.
fn layer_recorder() -> impl Fn(usize) {
    let (gru, lstm) = (nn::GruCell::new(4, 4), nn::LstmCell::new(4, 4));
    let (attention, norm) = (nn::MultiheadAttention::new(4, 1), nn::LayerNorm::new([4]));
    let scale = torch::Kernel::new("scale", SCALE).unwrap();
    move |layers| {
        scope!({
            let mut x = torch::zeros([3, 4]);
            for _ in 0..layers {
                x = lstm.forward(gru.forward(x, x), (x, x)).0;
                // Attention that could learn keeps its rule on the heap.
                x = torch::no_grad(|| {
                    attention.attend(attention.forward(x), x, x, Attention::default())
                });
                let call = scale.on(x.scope()).uniform("factor", 2.0);
                [x] = call.update("x", norm.forward(x)).run([1]);
            }
        })
    }
}

/// How many allocations `work` makes when it runs a second time.
fn warm_allocations(work: impl Fn()) -> usize {
    work();
    let before = HEAP.stats().allocations;
    work();
    HEAP.stats().allocations - before
}

/// The fewest allocations that a warm call of `work` makes, without the wait for it.
fn fewest_allocations(mut work: impl FnMut()) -> usize {
    let counts = (0..20).map(|_| {
        let before = HEAP.stats().allocations;
        work();
        let count = HEAP.stats().allocations - before;
        torch::synchronize();
        count
    });
    counts.skip(5).min().unwrap()
}

fn a_replay_allocates_no_more_than_wgpu_does_for_its_dispatches() {
    for count in [4, 40] {
        let (x, weights) = (torch::ones(layers::SHAPE), layers::weights(count));
        let forward = |inputs: &[Tensor]| [layers::forward(&inputs[0], &weights)];
        let mut capture = torch::capture(&[("x", &x)], forward).unwrap();
        let raw = layers::Raw::new(x.device(), count as u64);
        let ours = fewest_allocations(|| assert!(capture.replay(&[&x]).is_ok()));
        // An idle GPU gets a long run in three submits, so that it starts early. Each costs wgpu its own allocations.
        let is_split = count >= 40 && !x.device().is_software();
        let cuts: &[usize] = if is_split { &[0, count / 6, count / 2, count] } else { &[0, count] };
        let (submits, before) = (cuts.len() - 1, torch::counters().submits);
        assert!(capture.replay(&[&x]).is_ok());
        assert_eq!(torch::counters().submits - before, submits as u64);
        let wgpu = fewest_allocations(|| cuts.windows(2).for_each(|it| raw.submit(it[0]..it[1])));
        // For each submit wgpu copies our encoder's label twice, and boxes the answer of an error scope.
        assert!(ours <= wgpu + 3 * submits, "{ours} allocations, where wgpu alone makes {wgpu}");
    }
}

fn live_bytes() -> i64 {
    torch::synchronize();
    HEAP.stats().bytes_allocated as i64 - HEAP.stats().bytes_deallocated as i64
}

#[test]
fn small_scopes_with_no_read_level_off_and_allocate_nothing_for_each_op() {
    let frames: usize =
        std::env::var("TORCH_SCOPE_FRAMES").map_or(20_000, |frames| frames.parse().unwrap());
    let mut state = torch::zeros([64]);

    let mut allocations = |ops: usize| {
        let counts = (0..20).map(|_| {
            let before = HEAP.stats().allocations;
            frame(&mut state, ops, 64);
            torch::synchronize();
            HEAP.stats().allocations - before
        });
        counts.skip(5).min().unwrap()
    };
    assert_eq!(allocations(20), allocations(2));

    let (image, kernel) = (torch::zeros([1, 3, 6, 6]), torch::zeros([4, 3, 3, 3]));
    let weight = Param::new(torch::zeros([5, 4]));
    let allocations = |layers| warm_allocations(|| record(&image, &kernel, &weight, layers));
    assert_eq!(allocations(10), allocations(1));
    let record_layers = layer_recorder();
    let allocations = |layers| warm_allocations(|| record_layers(layers));
    assert_eq!(allocations(10), allocations(1));

    a_replay_allocates_no_more_than_wgpu_does_for_its_dispatches();

    let mut profiler = torch::profiler::FrameProfiler::start();
    let mut marks = Vec::new();
    for _ in 0..10 {
        for at in 0..frames / 10 {
            frame(&mut state, 1, 2 + at % 40);
            profiler.end_frame();
        }
        let (stats, status) = (
            torch::memory_stats(),
            std::fs::read_to_string("/proc/self/status").unwrap_or_default(),
        );
        println!(
            "heap {} B, active {} B, pooled {} B, {}",
            live_bytes(),
            stats.active_bytes,
            stats.pooled_bytes,
            status.lines().find(|line| line.starts_with("VmRSS")).unwrap_or_default()
        );
        marks.push((
            live_bytes(),
            stats.active_bytes + stats.pooled_bytes + stats.slack_bytes,
            stats.transfer_bytes,
        ));
    }
    // A leak of one byte a frame would break the first bound. Transfers are bounded by the queue's length.
    assert!(
        marks[9].0 - marks[1].0 < (frames * 7 / 10) as i64
            && marks[9].1 == marks[1].1
            && marks[9].2 < 1 << 20,
        "{marks:?}"
    );
    assert!(state.max().item::<f32>() > 1.0);
}
