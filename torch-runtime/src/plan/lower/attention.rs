//! Lowers attention and its epilogue.

use torch_shaders::{Attention, AttentionParams, Body, DType, Form, Heads, Width};

use super::tiling::CORES;
use super::{Builder, Context, Step};
use crate::error::Result;
use crate::plan::FastPath;

pub(super) fn lower(cx: Context, heads: u32) -> Result<Step> {
    let (id, geometry) = (cx.group.anchor, &cx.trace.geometry);
    let sources = &cx.trace.node(id).operands;
    let matrix =
        |position: usize| geometry.walk(id, 4 + position).map_or([(0, 0); 2], |walk| walk.each());
    let [[(queries, query_stride), (size, _)], [(_, key_stride), _], [(_, value_stride), _], mask] =
        [0, 1, 2, 3].map(matrix);
    let batch = geometry.count(id) / (queries * size);
    let [(_, mask_query_stride), (_, mask_key_stride)] = mask;
    #[rustfmt::skip]
    let params = AttentionParams {
        batch, heads, queries, query_stride, key_stride, value_stride, mask_query_stride, mask_key_stride,
    };
    let cooperative = cx.target.has(FastPath::MatrixUnits) && cx.trace.node(id).dtype == DType::F16;
    let mut forms: Vec<_> =
        Form::ranked(queries, size / 4, cx.target.workgroup_bytes(), cooperative).collect();
    // Where the first form would leave cores idle, the second has twice the workgroups.
    if let [first, Form::Cooperative { shares: 4, .. }, ..] = forms[..]
        && batch * first.workgroups(queries) < CORES
    {
        forms.swap(0, 1);
    }
    let name = || format!("attention-{}-{batch}x{queries}x{size}", cx.trace.node(id).dtype);
    let (form, trial) = cx.choices.pick(name, &forms);

    let mut builder = Builder::new(cx);
    let mut operand = |position: usize| Heads {
        binding: builder.bind_node(sources[position].node),
        origin: builder.addresses(id, position),
    };
    let operands = [0, 1, 2].map(&mut operand);
    let mask =
        sources.get(3).map(|mask| (operand(3), cx.trace.node(mask.node).dtype == DType::Bool));
    let [args, ..] = [4, 5, 6].map(|word| builder.patched_arg(id, word));
    builder.add_program(cx.group, Width::Quad);
    let body = Body::Attention(Attention { operands, mask, args, quads: size / 4, form });
    Ok(Step {
        trial,
        ..builder.finish(body, params.words(), batch * form.workgroups(queries))?.into()
    })
}
