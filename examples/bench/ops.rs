//! Single ops that models and games lean on.

use torch::GridPadding;
use torch::prelude::*;

use crate::compared::random;
use crate::workload::{Prepared, Size, Workload};

pub(crate) const OPS: &[Workload] = &[
    Workload::new("attend_4096_f16", 10, |size| attend([size.of(4096); 2], 16, Attention::causal))
        .half(),
    Workload::new("attend_1_of_8192_f16", 50, |size| {
        attend([1, size.of(8192)], 4, Attention::default)
    })
    .half(),
    Workload::new("sort_1m", 10, |size| on(&[size.of(1 << 20)], |x| x.sort(0, false).1)).exact(),
    Workload::new("topk_40_of_152k", 20, |size| {
        on(&[1, size.of(151_936)], |x| x.topk(40, 1, true).1)
    })
    .exact(),
    Workload::new("cumsum_16m", 20, |size| on(&[size.of(1 << 24)], |x| x.cumsum(0))),
    Workload::new("scatter_add_1m", 50, scatter_add),
    Workload::new("bones_100k_4x4", 50, |size| on(&[size.of(100_000), 4, 4], |x| x.matmul(x))),
    Workload::new("nbody_8192", 10, |size| on(&[size.of(8192), 3], attractions)),
    Workload::new("upscale_to_4k", 20, |size| {
        on(&frame(size), |x| x.upsample_bilinear2d([2 * x.size(2), 2 * x.size(3)], false))
    }),
    Workload::new("warp_1080p", 20, warp),
    Workload::new("deconv_f16", 5, deconv).half(),
];

fn on(shape: &[usize], op: fn(Temp) -> Temp) -> Prepared {
    let x = torch::randn(shape);
    Prepared::elements(x.numel(), move || scope!(<x> { escape!(op(x)) }))
}

fn frame(size: Size) -> [usize; 4] {
    [1, 4, size.of(1080), size.of(1920)]
}

/// Sixteen heads of 128, which share this many heads of keys.
fn attend(
    [queries, keys]: [usize; 2],
    shared: usize,
    options: fn() -> Attention<'static>,
) -> Prepared {
    let query = random(&[1, 16, queries, 128], 1.0, DType::F16);
    let [key, value] = [(); 2].map(|()| random(&[1, shared, keys, 128], 1.0, DType::F16));
    Prepared::elements(16 * queries * keys, move || {
        query.scaled_dot_product_attention(&key, &value, options())
    })
}

fn scatter_add(size: Size) -> Prepared {
    let (bins, count) = (size.of(1 << 16), size.of(1 << 20));
    let (totals, index, terms) =
        (torch::randn([bins]), torch::randint(0..bins as i32, [count]), torch::randn([count]));
    Prepared::elements(count, move || totals.scatter_add(0, &index, &terms))
}

/// The pull of all bodies on each.
fn attractions(positions: Temp) -> Temp {
    let apart = positions.unsqueeze(0) - positions.unsqueeze(1);
    (apart * (apart.square().sum_dim(2, true) + 0.01).pow(-1.5)).sum_dim(1, false)
}

fn warp(size: Size) -> Prepared {
    let shape @ [.., height, width] = frame(size);
    let (image, grid) = (torch::randn(shape), torch::rand([1, height, width, 2]) * 2.0 - 1.0);
    Prepared::elements(image.numel(), move || image.grid_sample(&grid, GridPadding::Zeros, false))
}

fn deconv(size: Size) -> Prepared {
    let x = random(&[1, 64, size.of(540), size.of(960)], 1.0, DType::F16);
    let weight = random(&[64, 32, 4, 4], 0.06, DType::F16);
    Prepared::flops(2 * x.numel() * 32 * 16, move || {
        x.conv_transpose2d(&weight, Conv::default().stride(2).padding(1))
    })
}
