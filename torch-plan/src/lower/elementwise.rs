//! Lowers a group with no reduction and no product, or several independent ones.

use torch_shaders::{Body, DType, MapPart, Order, QuadLayout, THREADS, Width};

use super::{Builder, Context, LARGE_WORK, Step};
use crate::error::Result;
use crate::ir::{Class, Strides};
use crate::passes::Group;
use crate::{FastPath, FastPaths};

/// From this many elements on, a GPU is full even if each thread takes several items.
const HUGE_WORK: u32 = 1 << 21;

pub(super) fn lower(cx: Context) -> Result<Step> {
    let mut builder = Builder::new(cx);
    let (mut parts, mut workgroups, mut bands) = (Vec::new(), 0, None);
    for group in cx.group.parts() {
        let count = cx.trace.count(group.anchor);
        let (width, order, cols) = arrange(cx, group, count);
        let words = order.words(count, cols, width);
        workgroups += words[0];
        if let (Order::Linear(items), [_]) = (order, cx.group.parts()) {
            bands = Some([count, THREADS * items * width.elements()]);
        }
        builder.takes(FastPaths::of([(FastPath::TiledTransposes, order == Order::Tiles)]));
        parts.push(MapPart { args: builder.push_args(&words), order });
        builder.add_program(group, width);
    }
    let launch = builder.finish(Body::Map(parts), Vec::new(), workgroups)?;
    Ok(bands.into_iter().fold(launch, |it, [count, each]| it.in_bands(count, each, 1)).into())
}

/// How threads take a group's elements, and for tiles the columns of the result.
fn arrange(cx: Context, group: &Group, count: u32) -> (Width, Order, u32) {
    let geometry = &cx.trace.geometry;
    let views = |id| geometry.strides_of(id).iter();
    let transposed = group.nodes.iter().flat_map(|&id| views(id)).find_map(transposed_cols);
    if let Some(cols) =
        transposed.filter(|_| count >= LARGE_WORK && cx.target.has(FastPath::TiledTransposes))
    {
        return (Width::Scalar, Order::Tiles, cols);
    }

    // A last, partial quad is harmless only where it runs into a whole tensor's padding.
    let pads = group.nodes.iter().all(|&id| match cx.trace.node(id).class() {
        Class::Pointwise { indexes: true } => false,
        Class::Write if !cx.trace.strides(id, 0).is_empty() => false,
        _ => views(id).all(Strides::is_uniform),
    });
    let mut strided = group.nodes.iter().flat_map(|&id| views(id));
    // A half that shares its word takes two atomics to store, which costs more than gathering a quad.
    let shares_words =
        cx.trace.node(group.anchor).dtype == DType::F16 && !cx.target.has(FastPath::NativeHalves);
    let in_runs = count.is_multiple_of(4)
        && (shares_words || strided.all(|view| view.run() != QuadLayout::Scattered));
    let width = if pads || (count >= LARGE_WORK && in_runs) { Width::Quad } else { Width::Scalar };

    // Each thread needs 16 bytes in flight to reach the memory's bandwidth.
    let bytes = width.elements() * cx.trace.node(group.anchor).dtype.size() as u32;
    // Each gather has a load of its own in flight. With more, neighbouring ones would miss the cache.
    let is_gather = |&&id: &&_| cx.trace.node(id).class() == Class::Pointwise { indexes: true };
    let bytes = bytes * group.nodes.iter().filter(is_gather).count().max(1) as u32;
    (width, Order::Linear(if count < HUGE_WORK { 1 } else { (16 / bytes).clamp(1, 4) }), 0)
}

/// If a view is contiguous along an outer axis and not along its last, the elements inside that axis.
fn transposed_cols(view: &Strides) -> Option<u32> {
    let mut cols = 1;
    for (size, stride) in view.axes().rev() {
        if stride == 1 {
            return (view.innermost_stride() >= 8 && size >= 8 && cols >= 16).then_some(cols);
        }
        cols *= size;
    }
    None
}
