//! A chain of narrow linear layers in one kernel, which keeps what passes between them out of memory.
//!
//! A first dispatch copies the weights and biases into scratch, padded with zeros to multiples of 16.

use torch_shaders::{Binding, DType, MapOp, Space, THREADS, Template, Width};

use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer, Layout};
use crate::lower::{Builder, Context, Launch, Place, Step, params};

/// Operands: the input `[rows, in]`, and then each layer's weight `[in, out]` and, if it has one, its bias `[out]`.
/// The last layer has neither bias nor activation: those are the epilogue's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layers {
    /// All but the last.
    hidden: [Option<Hidden>; Self::MAX_HIDDEN],
}

/// What follows a layer's product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hidden {
    pub has_bias: bool,
    pub activation: Option<MapOp>,
}

/// The functions that can stand between two layers, each with its name in WGSL.
const ACTIVATIONS: [(MapOp, &str); 6] = [
    (MapOp::Relu, "relu_f32"),
    (MapOp::Tanh, "tanh_f32"),
    (MapOp::Sigmoid, "sigmoid_f32"),
    (MapOp::Gelu, "gelu_f32"),
    (MapOp::GeluTanh, "gelu_tanh_f32"),
    (MapOp::Sin, "sin_f32"),
];

impl Layers {
    const MAX_HIDDEN: usize = 5;
    /// A page must hold this much.
    pub const MAX_SCRATCH_BYTES: u32 = 4 * 65 * 64 * (Self::MAX_HIDDEN as u32 + 1);
    /// The workgroup memory that holds what passes between layers.
    pub const WORKGROUP_BYTES: u32 = 16 << 10;
    /// One layer alone, which is only there to be [`extended`](Self::extended).
    pub const FIRST: Self = Self { hidden: [None; Self::MAX_HIDDEN] };

    /// Whether a product of these sizes can be in a chain. With fewer rows, the cache holds what passes between.
    #[inline]
    pub fn takes([rows, inputs, outputs]: [usize; 3]) -> bool {
        rows >= 4096 && inputs.max(outputs) <= 64
    }

    pub fn takes_activation(op: MapOp) -> bool {
        ACTIVATIONS.iter().any(|&(known, _)| known == op)
    }

    /// With `last` after its last layer, and then one more. `None` if that is too many.
    pub fn extended(mut self, last: Hidden) -> Option<Self> {
        *self.hidden.iter_mut().find(|it| it.is_none())? = Some(last);
        Some(self)
    }
}

/// One layer, as it is lowered.
#[derive(Clone, Copy)]
struct Layer {
    /// The position of its weight among the operands.
    position: usize,
    hidden: Option<Hidden>,
    inputs: u32,
    outputs: u32,
    /// The quads of scratch before its weight, which its bias follows.
    start: u32,
}

impl Layer {
    /// Its inputs and outputs, in blocks of 16.
    fn blocks(self) -> [u32; 2] {
        [self.inputs, self.outputs].map(|size| size.div_ceil(16))
    }

    fn bias_start(self) -> u32 {
        self.start + 64 * self.blocks()[0] * self.blocks()[1]
    }

    fn end(self) -> u32 {
        self.bias_start() + 4 * self.blocks()[1]
    }

    /// Its part of a kernel.
    fn section(self, wgsl: &'static str, number: usize, scratch: u8) -> Template {
        let activation = self.hidden.and_then(|it| it.activation);
        let function = ACTIVATIONS.iter().find(|&&(op, _)| Some(op) == activation);
        Template::new(wgsl)
            .set_each(["LAYER", "NEXT", "SCRATCH"], [number, number + 1, scratch.into()])
            .set_each(["INPUTS", "OUTPUTS"], [self.inputs, self.outputs])
            .set_each(["BLOCKS_IN", "BLOCKS_OUT"], self.blocks())
            .set_each(["START", "BIAS_START", "END"], [self.start, self.bias_start(), self.end()])
            .set_each(["HIDDEN"], [self.hidden.is_some()])
            .set_each(["HAS_BIAS"], [self.hidden.is_some_and(|it| it.has_bias)])
            .set_each(["ACTIVATION"], [function.map_or("f32", |&(_, name)| name)])
    }
}

fn layers(node: Instance<Layers>) -> Vec<Layer> {
    let (mut position, mut start) = (1, 0);
    let all = node.sizes.hidden.into_iter().flatten().map(Some).chain([None]);
    all.map(|hidden| {
        let [inputs, outputs] =
            node.trace.strides(node.id, position)[0].each().map(|(size, _)| size);
        let layer = Layer { position, hidden, inputs, outputs, start };
        position += 1 + usize::from(hidden.is_some_and(|it| it.has_bias));
        start = layer.end();
        layer
    })
    .collect()
}

impl Primitive for Layers {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        for position in 0..node.operands() {
            let view: &Layout = node.layout(position);
            node.in_memory(&[view.unmerged(view.shape.len()).aligned_to(view.offset, 4)]);
        }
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
        let (layers, cooperative) = (layers(node), cx.target.has_matrix_units_for(node.dtype()));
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
        let shapes = [[4, 4], [2, 6], [4, 2]].map(Bands);
        let name = || {
            format!(
                "layers-{rows}x{inputs}{}",
                layers.iter().map(|it| format!("x{}", it.outputs)).collect::<String>()
            )
        };
        let (Bands([subgroups, bands]), trial) =
            cx.choices.pick(name, &shapes[..if cooperative { shapes.len() } else { 1 }]);
        let (main, section, tile_rows, items) = match cooperative {
            true => (
                include_str!("cooperative.wgsl"),
                include_str!("cooperative_layer.wgsl"),
                16 * bands * subgroups,
                last.outputs.min(16).div_ceil(2 * width.elements()),
            ),
            false => (include_str!("threads.wgsl"), include_str!("threads_layer.wgsl"), 64, 4),
        };
        let sections = layers.iter().enumerate().map(|(number, layer)| {
            let quads_each = layer.outputs.div_ceil(32);
            let rounding = if node.dtype() == DType::F16 { "round_to_f16" } else { "f32" };
            let section = layer.section(section, number, scratch).set_each(["ROUND"], [rounding]);
            let section = section.set_each(
                ["BANDS", "PAIRS", "ITEMS", "QUADS_EACH"],
                [bands, bands / 2, items, quads_each],
            );
            section.set_each(["WIDE"], [width == Width::Quad]).text()
        });
        let mut template = Template::new(main)
            .with_quads(&[scratch, input][..1 + usize::from(in_quads)])
            .finishing(items)
            .set_each(["LAYERS"], [sections.collect::<String>()])
            .set_each(["INPUT_QUAD"], [input_quad(&mut builder, node, input, in_quads)])
            .set_each(
                ["INPUTS", "BLOCKS_IN", "UNITS", "BANDS"],
                [inputs, inputs.div_ceil(16), subgroups, bands],
            );
        if cooperative {
            template = template.on_matrix_units(subgroups * 4096);
        }
        builder.add_program(cx.group, width);
        let params = params![rows, input_row, input_column];
        let chain = builder.finish_template(template, &params, rows.div_ceil(tile_rows))?;
        let launches = vec![copy_weights(node, cx, &layers, binding)?, chain];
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

fn input_quad(builder: &mut Builder, node: Instance<Layers>, input: u8, in_quads: bool) -> String {
    let [_, (inputs, _)] = node.trace.strides(node.id, 0)[0].each();
    Template::new(include_str!("input.wgsl"))
        .set_each(
            ["INPUT", "INPUT_OFFSET", "INPUTS"],
            [input.into(), builder.offset_arg(node.id, 0).into(), inputs],
        )
        .set_each(["IN_QUADS"], [in_quads])
        .text()
}

fn copy_weights(
    node: Instance<Layers>,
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
            .section(include_str!("weights_layer.wgsl"), number, scratch)
            .set_each(["WEIGHT", "BIAS"], positions.map(|at| builder.bind_node(node.operand(at))))
            .set_each(
                ["WEIGHT_ADDRESS", "BIAS_ADDRESS"],
                positions.map(|at| builder.addresses(node.id, at, 0).wgsl("at")),
            )
            .set_each(["IN_FRAGMENTS"], [binding.dtype == DType::F16])
            .text()
    });
    let template = Template::new(include_str!("weights.wgsl"))
        .with_quads(&[scratch])
        .set_each(["LAYERS"], [sections.collect::<String>()]);
    builder.start_program(cx.group, Width::Quad);
    builder.finish_template(template, &[], layers[layers.len() - 1].end().div_ceil(THREADS))
}
