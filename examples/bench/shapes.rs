//! Workloads for the shapes that the compared ones leave out. They run when they are named, or with `--all`.

use torch::prelude::*;

use crate::compared::{Tokens, random, transformer};
use crate::training::gpt;
use crate::workload::{Prepared, Size, Workload};

pub(crate) const SHAPES: &[Workload] = &[
    Workload::new("decode_growing", 5, |size| {
        transformer(Tokens::Growing(size.of(256)), DType::F32)
    }),
    Workload::new("train_gpt_256_f16", 2, |size| gpt([16, size.of(256)], DType::F16)).adam(),
    Workload::new("copy", 20, |size| moved(size, 8, |x| x + 1.0)),
    Workload::new("transpose", 20, |size| moved(size, 8, |x| x.t() + 1.0)),
    Workload::new("broadcast", 20, |size| moved(size, 8, |x| x + x.select(0, 0))),
    Workload::new("sum_rows", 20, |size| moved(size, 4, |x| x.sum_dim(1, false))),
    Workload::new("sum_columns", 20, |size| moved(size, 4, |x| x.sum_dim(0, false))),
    Workload::new("matmul_deep", 20, |size| {
        product([1, size.of(128), size.of(65_536), size.of(128)])
    }),
    Workload::new("matmul_skinny", 20, |size| {
        product([1, size.of(32), size.of(4096), size.of(4096)])
    }),
    Workload::new("matmul_batched", 20, |size| product([size.of(512), 64, size.of(256), 64])),
    Workload::new("conv_wide", 10, |size| conv([size.of(32), 64, 56, 56], 1)),
    Workload::new("conv_deep", 10, |size| conv([size.of(32), 512, 7, 7], 1)),
    Workload::new("conv_540p", 1, |size| stack([1, 64, size.of(540), size.of(960)], DType::F32)),
    Workload::new("conv_540p_f16", 1, |size| {
        stack([1, 64, size.of(540), size.of(960)], DType::F16)
    })
    .half(),
    Workload::new("conv_135p", 2, |size| stack([1, 128, size.of(135), size.of(240)], DType::F32)),
    Workload::new("conv_135p_f16", 2, |size| {
        stack([1, 128, size.of(135), size.of(240)], DType::F16)
    })
    .half(),
    Workload::new("conv_depthwise", 10, |size| conv([size.of(32), 96, 112, 112], 96)),
];

/// One memory-bound op on a large matrix, which moves `bytes` for each element.
fn moved(size: Size, bytes: usize, op: fn(Temp) -> Temp) -> Prepared {
    let x = torch::randn([size.of(8192), size.of(4096)]);
    Prepared::bytes(bytes * x.numel(), move || scope!(<x> { escape!(op(x)) }))
}

fn product([batch, m, k, n]: [usize; 4]) -> Prepared {
    let (a, b) = (torch::randn([batch, m, k]), torch::randn([batch, k, n]));
    Prepared::flops(2 * batch * m * k * n, move || a.matmul(&b))
}

/// Sixteen 3×3 layers that keep the shape, as `benches/peers/ncnn_layers.py` gives ncnn.
fn stack(shape @ [_, channels, _, _]: [usize; 4], dtype: DType) -> Prepared {
    let scale = (4.5 * channels as f32).powf(-0.5);
    let weights = [(); 16].map(|()| random(&[channels, channels, 3, 3], scale, dtype));
    let (x, same) = (random(&shape, 1.0, dtype), Conv::default().padding(1));
    Prepared::flops(
        weights.len() * 2 * 9 * channels * x.numel(),
        move || scope!(<x> { escape!(weights.iter().fold(x, |x, weight| x.conv2d(weight, same).relu())) }),
    )
}

/// A 3×3 layer that keeps the shape.
fn conv(shape @ [_, channels, _, _]: [usize; 4], groups: usize) -> Prepared {
    let (x, weight) =
        (torch::randn(shape), random(&[channels, channels / groups, 3, 3], 0.1, DType::F32));
    let (numel, options) = (x.numel(), Conv::default().padding(1).groups(groups));
    let call = move || scope!(<x> { escape!(x.conv2d(&weight, options).relu()) });
    match groups {
        1 => Prepared::flops(2 * 9 * channels * numel, call),
        _ => Prepared::bytes(8 * numel, call),
    }
}
