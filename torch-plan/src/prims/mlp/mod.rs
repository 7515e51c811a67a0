//! Narrow linear layers in one kernel, which keeps what passes between them out of memory.
//!
//! A first dispatch copies the weights and biases into scratch, padded with zeros to multiples of 16.

mod activation;
mod pooled;

use torch_shaders::{Binding, DType, Space, THREADS, Template, Vars, Width, wgsl};

pub(crate) use self::activation::Rounding;
pub(crate) use self::activation::{Hidden, Term};
pub use self::pooled::PooledMlp;
use super::{Instance, Primitive};
use crate::Target;
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Launch, Place, Step, params};

/// Operands: the input `[rows, in]`, and then for each layer its weight `[in, out]`, any bias `[out]`, and the numbers
/// and vectors of its activation. The last layer has only a weight: what follows it is the epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FusedMlp {
    /// Which of the trace's lists of [`Hidden`] layers belongs to this node.
    pub(crate) number: u32,
}

impl FusedMlp {
    pub(crate) const MIN_ROWS: usize = 4096;

    pub(crate) const MAX_HIDDEN: usize = 5;

    /// Whether a page holds the largest scratch, and workgroup memory holds what passes between layers.
    pub(crate) fn suits(target: &Target) -> bool {
        target.page_bytes >= 4 * 65 * 64 * (Self::MAX_HIDDEN as u32 + 1)
            && target.workgroup_bytes() >= 16 << 10
    }

    /// Whether a product of these sizes can be a layer. With fewer rows, the cache holds what passes between layers.
    pub(crate) fn takes([rows, inputs, outputs]: [usize; 3]) -> bool {
        rows >= Self::MIN_ROWS && inputs.max(outputs) <= 64
    }
}

/// A layer, as it is lowered.
#[derive(Clone, Copy)]
struct Layer<'a> {
    /// The position of the layer's weight among the operands.
    position: usize,
    hidden: Option<&'a Hidden>,
    inputs: u32,
    outputs: u32,
    /// The quads of scratch before the layer's weight. Its bias follows the weight.
    start: u32,
}

impl Layer<'_> {
    /// The layer's inputs and outputs, in blocks of 16.
    fn blocks(self) -> [u32; 2] {
        [self.inputs, self.outputs].map(|size| size.div_ceil(16))
    }

    fn bias_start(self) -> u32 {
        self.start + 64 * self.blocks()[0] * self.blocks()[1]
    }

    fn end(self) -> u32 {
        self.bias_start() + 4 * self.blocks()[1]
    }

    /// The values for this layer's part of a kernel.
    fn vars(self, number: usize, scratch: u8) -> Vars {
        Vars::default()
            .set_each(["LAYER", "NEXT", "SCRATCH"], [number, number + 1, scratch.into()])
            .set_each(["INPUTS", "OUTPUTS"], [self.inputs, self.outputs])
            .set_each(["BLOCKS_IN", "BLOCKS_OUT"], self.blocks())
            .set_each(["START", "BIAS_START", "END"], [self.start, self.bias_start(), self.end()])
            .set("HIDDEN", self.hidden.is_some())
            .set("HAS_BIAS", self.hidden.is_some_and(|it| it.has_bias))
    }
}

fn layers<'a>(node: Instance<'a, FusedMlp>) -> Vec<Layer<'a>> {
    let (mut position, mut start) = (1, 0);
    let all = node.trace.geometry.mlps[node.sizes.number as usize].iter().map(Some).chain([None]);
    all.map(|hidden| {
        let [inputs, outputs] =
            node.trace.strides(node.id, position)[0].each().map(|(size, _)| size);
        let layer = Layer { position, hidden, inputs, outputs, start };
        position += 1 + hidden.map_or(0, Hidden::operands);
        start = layer.end();
        layer
    })
    .collect()
}

impl Primitive for FusedMlp {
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
        let [(rows, _), _] = node.trace.strides(node.id, 0)[0].each();
        let weights = layers(node).iter().map(|it| it.inputs * it.outputs).sum::<u32>();
        2 * u64::from(rows) * u64::from(weights)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let layers = layers(node);
        // A band keeps the inputs of a layer, and makes those of the next.
        let kept = layers.iter().map(|it| it.inputs.div_ceil(16) + it.outputs.div_ceil(16));
        let kept = kept.max().unwrap_or(0);
        let mut shapes = vec![Bands([4, 4]), Bands([2, 6]), Bands([4, 2])];
        shapes.retain(|&Bands([units, bands])| {
            cx.target.takes_fragments(units, [bands, bands * kept])
        });
        let cooperative = cx.target.has_matrix_units_for(node.dtype()) && !shapes.is_empty();
        let last = layers[layers.len() - 1];
        let dtype = if cooperative { DType::F16 } else { DType::F32 };
        let scratch_bytes = 4 * u64::from(last.end()) * dtype.size() as u64;
        let binding = Binding { dtype, space: Space::Pages(1) };

        let mut builder = Builder::new(cx);
        let (scratch, input) =
            (builder.bind(Place::Scratch, binding), builder.bind_node(node.operand(0)));
        let view = node.trace.strides(node.id, 0)[0];
        let [(rows, input_row), (inputs, input_column)] = view.each();
        let in_quads = view.run() == torch_shaders::QuadLayout::Contiguous;
        let width = if last.outputs.is_multiple_of(4) { Width::Quad } else { Width::Scalar };
        let name = || {
            format!(
                "layers-{rows}x{inputs}{}",
                layers.iter().map(|it| format!("x{}", it.outputs)).collect::<String>()
            )
        };
        let (Bands([subgroups, bands]), trial) =
            cx.choices.pick(name, if cooperative { &shapes } else { &[Bands([4, 4])] });
        let (main, section, tile_rows, items) = match cooperative {
            true => (
                wgsl::mlp::COOPERATIVE,
                wgsl::mlp::COOPERATIVE_LAYER,
                16 * bands * subgroups,
                last.outputs.min(16).div_ceil(2 * width.elements()),
            ),
            false => (wgsl::mlp::THREADS, wgsl::mlp::THREADS_LAYER, 64, 4),
        };
        let sections = layers.iter().enumerate().map(|(number, layer)| {
            let quads_each = layer.outputs.div_ceil(32);
            let rounding = if node.dtype() == DType::F16 { "round_to_f16" } else { "f32" };
            let vars = layer.vars(number, scratch).set("ROUND", rounding);
            let vars = vars.set_each(
                ["BANDS", "PAIRS", "ITEMS", "QUADS_EACH"],
                [bands, bands / 2, items, quads_each],
            );
            vars.set("WIDE", width == Width::Quad).render(section)
        });
        let activations = layers.iter().enumerate().filter_map(|(number, it)| {
            Some(it.hidden?.wgsl(
                number,
                (node.id, it.position + 1),
                Rounding::ByCaller,
                &mut builder,
            ))
        });
        let vars = Vars::default()
            .set("ACTIVATIONS", activations.collect::<String>())
            .set("SCRATCH", scratch)
            .set("LAYERS", sections.collect::<String>())
            .set("INPUT_QUAD", input_quad(&mut builder, node, input, in_quads))
            .set_each(
                ["INPUTS", "BLOCKS_IN", "UNITS", "BANDS"],
                [inputs, inputs.div_ceil(16), subgroups, bands],
            );
        let mut template = Template::new(main, vars)
            .with_quads(&[scratch, input][..1 + usize::from(in_quads)])
            .finishing(items);
        if cooperative {
            template = template.on_matrix_units(subgroups, subgroups * 4096, scratch);
        }
        builder.add_program(cx.group, width);
        let params = params![rows, input_row, input_column];
        let chain = builder.finish_template(template, &params, rows.div_ceil(tile_rows))?;
        let chain = chain.in_bands(rows, tile_rows, 1);
        let launches = vec![copy_weights(node, cx, &layers, binding)?.packing(), chain];
        Ok(Step { launches, scratch_bytes, trial })
    }
}

/// The subgroups in a workgroup on matrix units, and the bands of 16 rows that each takes.
#[derive(Clone, Copy)]
struct Bands([u32; 2]);

impl std::fmt::Display for Bands {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "subgroups{}-bands{}", self.0[0], self.0[1])
    }
}

fn input_quad(
    builder: &mut Builder,
    node: Instance<FusedMlp>,
    input: u8,
    in_quads: bool,
) -> String {
    let [_, (inputs, _)] = node.trace.strides(node.id, 0)[0].each();
    Vars::default()
        .set_each(
            ["INPUT", "INPUT_OFFSET", "INPUTS"],
            [input.into(), builder.offset_arg(node.id, 0).into(), inputs],
        )
        .set("IN_QUADS", in_quads)
        .render(wgsl::mlp::INPUT)
}

fn copy_weights(
    node: Instance<FusedMlp>,
    cx: Context,
    layers: &[Layer],
    binding: Binding,
) -> Result<Launch> {
    let mut builder = Builder::new(cx);
    let scratch = builder.bind(Place::Scratch, binding);
    let sections = layers.iter().enumerate().map(|(number, layer)| {
        let has_bias = layer.hidden.is_some_and(|it| it.has_bias);
        let positions = [layer.position, layer.position + usize::from(has_bias)];
        layer
            .vars(number, scratch)
            .set_each(["WEIGHT", "BIAS"], positions.map(|at| builder.bind_node(node.operand(at))))
            .set_each(
                ["WEIGHT_ADDRESS", "BIAS_ADDRESS"],
                positions.map(|at| builder.addresses(node.id, at, 0).wgsl("at")),
            )
            .set("IN_FRAGMENTS", binding.dtype == DType::F16)
            .render(wgsl::mlp::WEIGHTS_LAYER)
    });
    let vars = Vars::default().set("LAYERS", sections.collect::<String>());
    let template = Template::new(wgsl::mlp::WEIGHTS, vars).with_quads(&[scratch]);
    builder.start_program(cx.group, Width::Quad);
    builder.finish_template(template, &[], layers[layers.len() - 1].end().div_ceil(THREADS))
}
