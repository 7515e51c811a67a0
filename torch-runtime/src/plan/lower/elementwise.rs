//! Lowers a group with no reduction and no product.

use torch_shaders::{Body, MapParams, THREADS, Width};

use super::{Builder, Context, LARGE_WORK, Step};
use crate::error::Result;
use crate::graph::{Op, Walk};

pub(super) fn lower(cx: Context) -> Result<Step> {
    let geometry = &cx.trace.geometry;
    let count = geometry.count(cx.group.anchor);
    // A last, partial quad is harmless only where it runs into a whole tensor's padding.
    let pads = cx.group.nodes.iter().all(|&id| match cx.trace.node(id).op {
        Op::Gather => false,
        Op::Write(_) if geometry.walk(id, 0).is_some() => false,
        _ => (0..3).filter_map(|operand| geometry.walk(id, operand)).all(Walk::is_uniform),
    });
    let quads = pads || (count >= LARGE_WORK && count.is_multiple_of(4));
    let width = if quads { Width::Quad } else { Width::Scalar };

    let mut builder = Builder::new(cx, width);
    builder.add_all();
    let workgroups = count.div_ceil(THREADS * width.elements());
    Ok(builder.finish(Body::Map, MapParams { count }.words(), workgroups)?.into())
}
