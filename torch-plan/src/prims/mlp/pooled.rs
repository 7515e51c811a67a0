//! The sum of each plane of some images, two small layers on those sums, and the result spread over planes again. That is
//! a squeeze-and-excite block, whose epilogue scales the images.
//!
//! The first layer needs every sum, and no workgroup can wait for another. So the first kernel multiplies only its own
//! sums, and each workgroup of the second adds those parts up for itself.

use torch_shaders::{Binding, DType, QuadLayout, Space, THREADS, Template, Vars, Width, wgsl};

use super::activation::Rounding;
use crate::Target;
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Place, Step, params};
use crate::prims::{Instance, Primitive};

/// Operands: the images `[images, channels, pixels]`, the first weight `[hidden, channels]` and the second
/// `[outputs, hidden]`. Each is followed by the numbers and vectors of the activation after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PooledMlp {
    /// Which of the trace's lists of [`Hidden`](super::Hidden) layers belongs to this node. It has three.
    pub(crate) number: u32,
}

/// The most channels of a workgroup.
const MAX_BLOCK: u32 = 32;

impl PooledMlp {
    /// Whether these kernels are quicker than a reduction and two products.
    pub(crate) fn suits(
        [images, channels, pixels]: [usize; 3],
        hidden: usize,
        target: &Target,
    ) -> bool {
        let is_small = hidden <= THREADS as usize
            && channels <= 8192
            && channels * hidden <= 1 << 18
            && images * channels * hidden <= 1 << 21;
        is_small && {
            let block = Self::block([channels, pixels, hidden].map(|it| it as u32)) as usize;
            let scratch_bytes = 4 * images * channels.div_ceil(block) * hidden.next_multiple_of(4);
            // One workgroup would take long over a large plane.
            pixels * block <= 1 << 16 && scratch_bytes <= target.page_bytes as usize
        }
    }

    /// The channels of a workgroup of the first kernel. More make it slower, and leave the second fewer parts to add.
    fn block([channels, pixels, hidden]: [u32; 3]) -> u32 {
        let balanced = (channels * hidden / pixels).isqrt();
        let least = (channels * hidden).div_ceil(8192).max(channels.div_ceil(256));
        balanced.max(least).next_power_of_two().min(MAX_BLOCK)
    }
}

/// The positions of the images and of the two weights.
fn matrices(node: Instance<PooledMlp>) -> [usize; 3] {
    let layers = &node.trace.geometry.mlps[node.sizes.number as usize];
    let first = 1 + layers[0].operands();
    [0, first, first + 1 + layers[1].operands()]
}

impl Primitive for PooledMlp {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        node.rest_shaped();
        ((), *self)
    }

    fn class((): ()) -> Class {
        Class::EPILOGUE
    }

    fn flops(node: Instance<Self>) -> u64 {
        let sizes =
            |position| node.trace.strides(node.id, position)[0].axes().map(|it| u64::from(it.0));
        let [images, first, second] = matrices(node).map(|at| sizes(at).product::<u64>());
        images + 2 * sizes(0).next().unwrap_or(1) * (first + second)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let (positions, view) = (matrices(node), |at| node.trace.strides(node.id, at)[0]);
        let [(images, image_stride), (channels, channel_stride), (pixels, pixel_stride)] =
            view(0).each();
        let [(outputs, _), (hidden, _)] = view(positions[2]).each();
        let (block, pitch) = (Self::block([channels, pixels, hidden]), hidden.next_multiple_of(4));
        let parts = channels.div_ceil(block);

        // Binds what the kernel with the weight of this `layer` has in common with the other.
        let start = |builder: &mut Builder, layer: usize, width: Width| {
            let layers = &node.trace.geometry.mlps[node.sizes.number as usize];
            let numbers = if layer == 1 { 0..1 } else { 1..3 };
            let activation = |number: usize| {
                layers[number].wgsl(
                    number,
                    (node.id, positions[number] + 1),
                    Rounding::Within,
                    builder,
                )
            };
            let activations: String = numbers.map(activation).collect();
            let [(_, weight_row), (_, weight_column)] = view(positions[layer]).each();
            let scratch =
                builder.bind(Place::Scratch, Binding { dtype: DType::F32, space: Space::Pages(1) });
            let vars = Vars::default()
                .set("ACTIVATIONS", activations)
                .set_each(
                    ["SCRATCH", "WEIGHT"],
                    [scratch, builder.bind_node(node.operand(positions[layer]))],
                )
                .set("WEIGHT_OFFSET", builder.offset_arg(node.id, positions[layer]))
                .set("WIDTH", width.elements())
                .set("ITEM", width.float_type());
            (vars, scratch, Vec::from(params![images, hidden, pitch, weight_row, weight_column]))
        };

        let mut builder = Builder::new(cx);
        let in_quads = view(0).run() == QuadLayout::Contiguous;
        let width = if in_quads { Width::Quad } else { Width::Scalar };
        let (vars, _, mut params) = start(&mut builder, 1, width);
        let input = builder.bind_node(node.operand(0));
        let vars = vars
            .set_each(["BLOCK", "INPUT"], [block, input.into()])
            .set("INPUT_OFFSET", builder.offset_arg(node.id, 0))
            .set("LOAD", if in_quads { "load4" } else { "load" });
        let template =
            Template::new(wgsl::pooled::FIRST, vars).with_quads(&[input][..usize::from(in_quads)]);
        params.extend(params![channels, pixels, image_stride, channel_stride, pixel_stride]);
        params.push(("blocks", parts));
        builder.start_program(cx.group, Width::Quad);
        let first = builder.finish_template(template, &params, images * parts)?;

        let mut builder = Builder::new(cx);
        let spread = node.numel() / (images * outputs);
        let width = if spread.is_multiple_of(4) { Width::Quad } else { Width::Scalar };
        // Each workgroup reads all the parts, so there are no more workgroups than fill the GPU.
        let share =
            (node.numel() / (2 * cx.target.profile.cores)).max(2 * THREADS * width.elements());
        let block = (share / spread).clamp(1, MAX_BLOCK).next_power_of_two();
        let pieces = (spread / share).max(1);
        let (piece, blocks) =
            ((block * spread).div_ceil(pieces).next_multiple_of(4), outputs.div_ceil(block));
        let hidden_quads = (pitch / 4).next_power_of_two();
        let groups = (THREADS / hidden_quads).min(16);
        let (vars, scratch, mut params) = start(&mut builder, 2, width);
        let vars = vars
            .set_each(["BLOCK", "EACH"], [block, (hidden * block).div_ceil(THREADS)])
            .set_each(
                ["HIDDEN_QUADS", "GROUPS", "PARTS"],
                [hidden_quads, groups, parts.div_ceil(groups)],
            )
            .set_each(
                ["BY_SPREAD", "BY_PIECES", "BY_BLOCKS"],
                [spread, pieces, blocks].map(|it| builder.division(it)),
            );
        let template =
            Template::new(wgsl::pooled::SECOND, vars).with_quads(&[scratch]).finishing(4);
        params.extend(params![outputs, parts, spread, piece]);
        builder.add_program(cx.group, width);
        let second = builder.finish_template(template, &params, images * blocks * pieces)?;
        let scratch_bytes = 4 * u64::from(images * parts * pitch);
        Ok(Step { launches: vec![first, second], scratch_bytes, trial: None })
    }
}
