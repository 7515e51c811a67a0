//! Primitives that make each plane of an image from the same plane of another. A thread computes four
//! neighbouring pixels, and `plane.wgsl` has what their kernels share.

mod pool;
mod resize;

use torch_shaders::{THREADS, Template, Vars, Width, register_type};

pub use self::pool::{Pool, Pooling};
pub use self::resize::{Resize, Sampling};
use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::Describer;
use crate::lower::{Builder, Step, params};

/// The first operand is `[…, height, width]`, and not empty.
fn describe_planes(node: &mut Describer) {
    let view = node.layout(0);
    let planes = view.strides_of(0..view.shape.len() - 2).aligned_to(view.offset, 4);
    node.in_memory(&[planes, view.unmerged(2)]);
}

/// Whether the rows of the first operand are made of aligned quads.
fn has_rows_of_quads<P: Primitive>(node: Instance<P>) -> bool {
    let [planes, pixels] = [0, 1].map(|part| node.trace.strides(node.id, 0)[part]);
    let [(_, row_stride), (width, col_stride)] = pixels.each();
    let starts =
        planes.axes().map(|(_, stride)| stride).chain([row_stride, width, planes.alignment()]);
    col_stride == 1 && starts.into_iter().all(|it| it % 4 == 0)
}

/// The kernel of a template that ends with `plane.wgsl`, for results of the size `to`. `is_short` says that its
/// code has no loop, and `in_quads` that it loads quads of pixels.
fn lower_planes<P: Primitive>(
    node: Instance<P>,
    mut builder: Builder,
    (wgsl, vars): (&'static str, Vars),
    [to_height, to_width]: [u32; 2],
    [is_short, in_quads]: [bool; 2],
    own_params: &[(&'static str, u32)],
) -> Result<Step> {
    let [(height, row_stride), (width, col_stride)] = node.trace.strides(node.id, 0)[1].each();
    // Where there are threads enough, several rows share the work on their columns.
    let is_large = node.numel() / 16 >= THREADS * builder.cx.target.profile.full_grid();
    let rows = if is_large && is_short { 4 } else { 1 };
    let lines = node.numel() / (to_height * to_width) * to_height.div_ceil(rows);
    let image = builder.bind_node(node.operand(0));
    let vars = vars
        .set("ROWS", rows)
        .set("IMAGE", image)
        .set("ORIGIN", builder.addresses(node.id, 0, 0).wgsl("plane"))
        .set("T", register_type(node.trace.node(node.operand(0)).dtype));
    let is_wide = to_width.is_multiple_of(4);
    builder.add_program(builder.cx.group, if is_wide { Width::Quad } else { Width::Scalar });
    let params = params![lines, height, width, row_stride, col_stride, to_height, to_width];
    let workgroups = (lines * to_width.div_ceil(4)).div_ceil(THREADS);
    let template = Template::new(wgsl, vars).with_quads(&[image][..usize::from(in_quads)]);
    Ok(builder.finish_template(template, &[&params, own_params].concat(), workgroups)?.into())
}
