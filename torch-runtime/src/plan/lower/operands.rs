//! How a product's two matrices lie in memory, which every product kernel needs to know.

use torch_shaders::{MatmulParams, Operand, Packing};

use super::{Builder, Context};
use crate::graph::{Op, Walk};

/// What tells apart products whose quickest variants may differ.
pub(super) fn name(cx: Context, sizes: MatmulParams) -> String {
    let MatmulParams { batch, m, n, k } = sizes;
    let [a, b] = [0, 1].map(|side| match orientation(cx, sizes, side) {
        (true, 1) => "k",
        (true, _) => "K",
        (false, 1) => "l",
        (false, _) => "L",
    });
    let bits = bits(cx).map(|bits| format!("q{bits}")).unwrap_or_default();
    let (dtype, ops) = (cx.trace.node(cx.group.anchor).dtype, cx.group.nodes.len());
    format!("matmul-{dtype}{bits}-{batch}x{m}x{n}x{k}-{a}{b}-ops{ops}")
}

/// The size of the right matrix's codes, if it is packed.
fn bits(cx: Context) -> Option<u8> {
    if let Op::Matmul { bits, .. } = cx.trace.node(cx.group.anchor).op { bits } else { None }
}

/// A matrix's batch axes, its lines and its steps.
fn walks<'a>(cx: Context<'a>, side: usize) -> [&'a Walk; 3] {
    let walk = |at| cx.trace.geometry.walk(cx.group.anchor, side + at);
    [0, 2, 4].map(|at| walk(at).expect("a product has every walk"))
}

/// Whether a matrix lies along `k`, and the longest aligned runs that it is made of.
fn orientation(cx: Context, sizes: MatmulParams, side: usize) -> (bool, u32) {
    let [batch, line, step] = walks(cx, side);
    let (line_stride, k_stride) = (line.innermost_stride(), step.innermost_stride());
    let along_k = line_stride == 0 || (k_stride != 0 && k_stride < line_stride);
    let (len, near, far) =
        if along_k { (sizes.k, step, line) } else { ([sizes.m, sizes.n][side], line, step) };
    let fits = |&run: &u32| {
        run <= batch.alignment()
            && near.axes().eq([(len, 1)])
            && batch.axes().chain(far.axes()).all(|(_, stride)| stride % run == 0)
    };
    (along_k, [8, 4].into_iter().find(fits).unwrap_or(1))
}

pub(super) fn operand(
    cx: Context,
    builder: &mut Builder,
    sizes: MatmulParams,
    side: usize,
    longest_run: u32,
) -> Operand {
    let id = cx.group.anchor;
    let sources = &cx.trace.node(id).operands;
    let (along_k, run) = orientation(cx, sizes, side);
    let [batch, line, step] = [0, 2, 4].map(|at| builder.addresses(id, side + at));
    let packing = bits(cx)
        .filter(|_| side == 1)
        .map(|bits| Packing { bits, scales: builder.bind_node(sources[2].node) });
    Operand {
        binding: builder.bind_node(sources[side].node),
        batch,
        line,
        step,
        along_k,
        run: run.min(if packing.is_some() { 4 } else { longest_run }),
        packing,
    }
}
