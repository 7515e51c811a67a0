//! A renderer's work as a user first writes it, planned at its real sizes.

use torch::prelude::*;
use torch::{DryRun, GridPadding, wgpu};

use crate::support::{MIB, alone, on_both_paths};

/// A tensor that takes no time to make.
fn blank(shape: &[usize], dtype: DType) -> Tensor {
    let size = (shape.iter().product::<usize>() * dtype.size()) as u64;
    let descriptor = wgpu::BufferDescriptor {
        label: None,
        size,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    };
    let buffer = torch::Device::current().unwrap().wgpu_device().create_buffer(&descriptor);
    Tensor::from_buffer(&buffer, 0, shape, dtype).unwrap()
}

fn conv(from: usize, to: usize) -> nn::Conv2d {
    nn::Conv2d::new(from, to, [3, 3], Conv::default().padding(1))
}

#[track_caller]
fn assert_arena<R>(plan: DryRun<R>, most: u64) {
    assert!(plan.arena_bytes() <= most, "{}", plan.describe());
}

#[test]
fn a_temporal_upscaler_stores_no_widened_history() {
    /// `gbuffer` has eight features and then the motion of each pixel.
    #[scoped]
    fn upscale(net: &[nn::Conv2d], gbuffer: &Tensor, history: &Tensor) -> Tensor {
        let (low, high) = ([gbuffer.size(2), gbuffer.size(3)], [history.size(2), history.size(3)]);
        let motion = gbuffer.narrow(1, 8, 2).upsample_nearest2d(high).to_dtype(DType::F32);
        let [y, x] = [0, 1].map(|axis| (torch::arange(high[axis]) + 0.5) / low[axis] as f32 - 1.0);
        let grid =
            torch::stack(&[motion.select(1, 0) + x, motion.select(1, 1) + y.unsqueeze(1)], 3);
        let warped = history.grid_sample(grid, GridPadding::Border, false);

        let features = torch::cat(&[gbuffer.narrow(1, 0, 8), warped.pixel_unshuffle(2)], 1);
        let fine = net[0].forward(features).relu();
        let coarse = net[1].forward(fine.avg_pool2d(Window::new(2))).relu();
        let both = net[2].forward(torch::cat(&[fine, coarse.upsample_nearest2d(low)], 1)).relu();
        let detail = net[3].forward(both).pixel_shuffle(2);
        let colour = gbuffer.narrow(1, 0, 3).upsample_nearest2d(high) + detail.narrow(1, 0, 3);
        escape!(colour.lerp(warped, detail.narrow(1, 3, 1).sigmoid()))
    }
    alone(|| {
        let net = vec![conv(20, 16), conv(16, 32), conv(48, 16), conv(16, 16)];
        net.half();
        let gbuffer = blank(&[1, 10, 1080, 1920], DType::F16);
        let history = blank(&[1, 3, 2160, 3840], DType::F16);
        assert_arena(torch::dry_run(|| upscale(&net, &gbuffer, &history)), 180 * MIB);
    });
}

#[test]
fn a_network_for_each_pixel_stores_only_its_packed_weights() {
    alone(|| {
        let layers = [(16, 64), (64, 64), (64, 4)].map(|(from, to)| nn::Linear::new(from, to));
        let pixels = blank(&[1920 * 1080, 16], DType::F32);
        let shade = || {
            scope!(<pixels> {
                escape!(layers[2].forward(layers[..2].iter().fold(pixels, |x, layer| layer.forward(x).relu())))
            })
        };
        assert_arena(torch::dry_run(shade), 32 << 10);
    });
}

#[test]
fn training_in_parts_holds_one_part_at_a_time() {
    alone(|| {
        let net: Vec<_> = (0..16).map(|_| conv(32, 32)).collect();
        let batch = blank(&[8, 32, 128, 128], DType::F32);
        let learn = || {
            scope!(<batch> {
                for part in batch.chunk(8, 0) {
                    net.iter().fold(part, |x, layer| layer.forward(x).relu()).square().mean().backward();
                }
            });
        };
        assert_arena(torch::dry_run(learn), 70 * MIB);
    });
}

pub(crate) fn cross<'s>(a: Temp<'s>, b: Temp<'s>) -> Temp<'s> {
    let (a, b) = (a.unbind(-1), b.unbind(-1));
    torch::stack(&[(1, 2), (2, 0), (0, 1)].map(|(i, j)| a[i] * b[j] - a[j] * b[i]), -1)
}

/// Turns vectors by quaternions.
pub(crate) fn rotate<'s>(vectors: Temp<'s>, turns: Temp<'s>) -> Temp<'s> {
    let (axis, w) = (turns.narrow(-1, 0, 3), turns.narrow(-1, 3, 1));
    let twice = cross(axis, vectors) * 2.0;
    vectors + w * twice + cross(axis, twice)
}

#[test]
fn twenty_rotations_take_few_dispatches() {
    on_both_paths(|| {
        let (turns, arm) = (blank(&[10_000, 20, 4], DType::F32), blank(&[10_000, 3], DType::F32));
        let plan = torch::dry_run(
            || scope!(<turns, arm> { escape!(turns.unbind(1).into_iter().fold(arm, rotate)) }),
        )
        .describe();
        assert!(plan.lines().filter(|line| line.starts_with("step")).count() <= 10, "{plan}");
    });
}
