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
    node.in_memory(&[view.strides_of(0..view.shape.len() - 2), view.unmerged(2)]);
}

/// The kernel of a template that ends with `plane.wgsl`, for results of the size `to`. `is_short` says that its
/// code has no loop.
fn lower_planes<P: Primitive>(
    node: Instance<P>,
    mut builder: Builder,
    (wgsl, vars): (&'static str, Vars),
    [to_height, to_width]: [u32; 2],
    is_short: bool,
    own_params: &[(&'static str, u32)],
) -> Result<Step> {
    let [(height, row_stride), (width, col_stride)] = node.trace.strides(node.id, 0)[1].each();
    // Where there are threads enough, several rows share the work on their columns.
    let is_large = node.numel() / 16 >= THREADS * builder.cx.target.profile.full_grid();
    let rows = if is_large && is_short { 4 } else { 1 };
    let lines = node.numel() / (to_height * to_width) * to_height.div_ceil(rows);
    let vars = vars
        .set("ROWS", rows)
        .set("IMAGE", builder.bind_node(node.operand(0)))
        .set("ORIGIN", builder.addresses(node.id, 0, 0).wgsl("plane"))
        .set("T", register_type(node.trace.node(node.operand(0)).dtype));
    let is_wide = to_width.is_multiple_of(4);
    builder.add_program(builder.cx.group, if is_wide { Width::Quad } else { Width::Scalar });
    let params = params![lines, height, width, row_stride, col_stride, to_height, to_width];
    let workgroups = (lines * to_width.div_ceil(4)).div_ceil(THREADS);
    Ok(builder
        .finish_template(Template::new(wgsl, vars), &[&params, own_params].concat(), workgroups)?
        .into())
}
