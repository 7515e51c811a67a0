//! Lowers a direct convolution and its epilogue.

use torch_shaders::{Body, ConvParams, Patch, Stencil, Width};

use super::{Builder, Context, Step};
use crate::error::Result;
use crate::graph::Sliding;
use crate::plan::FastPath;

pub(super) fn lower(cx: Context, Sliding { stride, padding, dilation }: Sliding) -> Result<Step> {
    let id = cx.group.anchor;
    let [stride, padding, dilation] = [stride, padding, dilation].map(|pair| pair.map(u32::from));
    let axes =
        |side| cx.trace.geometry.walk(id, side).expect("a convolution has both walks").each();
    let [(images, image_n), (channels, image_c), (height, image_y), (width, image_x)] = axes(0);
    let [(all_outputs, weight_n), (inputs, weight_c), (rows, weight_y), (cols, weight_x)] = axes(1);
    let (groups, size) = (channels / inputs, [rows, cols]);
    let [out_height, out_width] = [0, 1].map(|axis| {
        let padded = [height, width][axis] + 2 * padding[axis];
        (padded - dilation[axis] * (size[axis] - 1) - 1) / stride[axis] + 1
    });
    let (outputs, [padding_y, padding_x]) = (all_outputs / groups, padding);
    #[rustfmt::skip]
    let params = ConvParams {
        images, groups, inputs, outputs, height, width, out_height, out_width, padding_y, padding_x,
        image_n, image_c, image_y, image_x, weight_n, weight_c, weight_y, weight_x,
    };
    let mut patches: Vec<_> = Patch::ranked(Stencil { size, stride, dilation }, outputs).collect();
    if !cx.target.has(FastPath::ManyRegisters) {
        patches.sort_by_key(|patch| patch.is_crowded());
    }
    let name = || {
        let (dtype, ops) = (cx.trace.node(id).dtype, cx.group.nodes.len());
        let window = format!("{rows}x{cols}-stride{}x{}", stride[0], stride[1]);
        format!(
            "conv-{dtype}-{images}x{channels}x{height}x{width}-{all_outputs}x{inputs}x{window}-ops{ops}"
        )
    };
    let (patch, trial) = cx.choices.pick(name, &patches);

    let mut builder = Builder::new(cx);
    let bindings = [0, 1].map(|side| builder.bind_node(cx.trace.node(id).operands[side].node));
    let [offsets, _] = [0, 1].map(|side| builder.patched_arg(id, side));
    builder.add_program(
        cx.group,
        if out_width.is_multiple_of(4) { Width::Quad } else { Width::Scalar },
    );
    let body = Body::Conv { bindings, offsets, patch };
    Ok(Step { trial, ..builder.finish(body, params.words(), patch.workgroups(&params))?.into() })
}
