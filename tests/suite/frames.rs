//! A renderer's work as a user first writes it, planned at its real sizes.

use torch::prelude::*;
use torch::{DryRun, wgpu};

use crate::support::{alone, on_both_paths};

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

#[track_caller]
fn assert_arena<R>(plan: DryRun<R>, most: u64) {
    assert!(plan.arena_bytes() <= most, "{}", plan.describe());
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
