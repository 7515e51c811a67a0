//! A recurrent layer over a sequence. The layer is one node at any length, and one dispatch for each time step.

use torch_shaders::{Binding, DType, QuadLayout, Space, THREADS, Template, Vars, Width, wgsl};

use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Place, Step, params};

/// The hidden units in a workgroup, and the threads that share the sums of each.
const UNITS: u32 = 8;
const LANES: u32 = 16;

/// Operands, none of them empty:
/// 1. what the input and the biases add to the gates, `[steps, batch, gates * hidden]`;
/// 2. the state's weight, `[gates * hidden, hidden]`;
/// 3. `[2, batch, hidden]`: the first state, and an LSTM's first cell or the bias inside a GRU's reset gate;
/// 4. perhaps each sample's length, as `I32`.
///
/// The result is `[steps + states, batch, hidden]`: the outputs, the last state, and an LSTM's last cell state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recurrent {
    pub cell: Cell,
    pub is_reversed: bool,
}

/// What one step computes. The gates are in PyTorch's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Tanh,
    Relu,
    Gru,
    Lstm,
}

impl Cell {
    pub fn gates(self) -> usize {
        match self {
            Self::Tanh | Self::Relu => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sequence {
    layer: Recurrent,
    steps: u32,
    batch: u32,
    hidden: u32,
}

impl Primitive for Recurrent {
    type Structure = ();
    type Sizes = Sequence;

    fn describe(&self, node: &mut Describer) -> ((), Sequence) {
        for position in 0..node.operands() {
            let view = node.layout(position);
            node.in_memory(&[if position == 1 {
                view.unmerged(2).aligned_to(view.offset, 4)
            } else {
                view.merged()
            }]);
        }
        let (added, weight) = (node.layout(0).shape, node.layout(1).shape);
        let [steps, batch, hidden] = [added[0], added[1], weight[1]].map(|size| size as u32);
        ((), Sequence { layer: *self, steps, batch, hidden })
    }

    fn class((): ()) -> Class {
        Class::EPILOGUE
    }

    fn flops(node: Instance<Self>) -> u64 {
        let Sequence { layer, steps, batch, hidden } = node.sizes;
        2 * layer.cell.gates() as u64 * u64::from(steps * batch) * u64::from(hidden).pow(2)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let Sequence { layer: Self { cell, is_reversed }, steps, batch, hidden } = node.sizes;
        let [(_, weight_row), (_, weight_column)] = node.trace.strides(node.id, 1)[0].each();
        let in_quads = node.trace.strides(node.id, 1)[0].run() == QuadLayout::Contiguous;
        let has_lengths = node.trace.node(node.id).operands.len() == 4;
        // Where bindings are short, a first dispatch copies the first states and the lengths into the scratch.
        let plane = batch as usize * hidden as usize;
        let pages = |floats| cx.target.pages(floats, DType::F32).try_into().unwrap_or(u8::MAX);
        let is_copied = cx.pages() + u32::from(pages(3 * plane)) > cx.target.max_bindings;
        let scratch = if is_copied { 5 * plane + batch as usize } else { 3 * plane };
        let binding = Binding { dtype: DType::F32, space: Space::Pages(pages(scratch)) };
        let bind_start = |builder: &mut Builder, vars: Vars| {
            let flat = [2, if has_lengths { 3 } else { 2 }];
            vars.set_each(
                ["INITIAL", "LENGTHS"],
                flat.map(|at| builder.bind_node(node.operand(at))),
            )
            .set_each(
                ["INITIAL_ADDRESS", "LENGTHS_ADDRESS"],
                flat.map(|at| builder.addresses(node.id, at, 0).wgsl("at")),
            )
        };
        let copy = || {
            let mut builder = Builder::new(cx);
            let vars = bind_start(&mut builder, Vars::default())
                .set("SCRATCH", builder.bind(Place::Scratch, binding))
                .set("HAS_LENGTHS", has_lengths);
            builder.start_program(cx.group, Width::Scalar);
            let workgroups = (2 * batch * hidden).div_ceil(THREADS);
            builder.finish_template(
                Template::new(wgsl::recurrent::START, vars),
                &params![batch, hidden],
                workgroups,
            )
        };

        let launch = |step: u32| {
            let mut builder = Builder::new(cx);
            let weight = builder.bind_node(node.operand(1));
            let mut vars = Vars::default();
            if !is_copied {
                vars = bind_start(&mut builder, vars);
            }
            let vars = vars
                .set("ADDED", builder.bind_node(node.operand(0)))
                .set("ADDED_ADDRESS", builder.addresses(node.id, 0, 0).wgsl("at"))
                .set("WEIGHT", weight)
                .set("WEIGHT_OFFSET", builder.offset_arg(node.id, 1))
                .set("SCRATCH", builder.bind(Place::Scratch, binding))
                .set_each(["UNITS", "LANES", "THREADS"], [UNITS, LANES, UNITS * LANES])
                .set("GATES", cell.gates())
                .set("WHOLE", hidden.is_multiple_of(16 * LANES))
                .set_each(
                    ["HAS_LENGTHS", "IN_QUADS", "IS_COPIED"],
                    [has_lengths, in_quads, is_copied],
                )
                .set_each(
                    ["TANH", "RELU", "GRU", "LSTM"],
                    [Cell::Tanh, Cell::Relu, Cell::Gru, Cell::Lstm].map(|it| it == cell),
                );
            let template = Template::new(wgsl::recurrent::STEP, vars)
                .with_quads(&[weight][..usize::from(in_quads)]);
            builder.add_program(cx.group, Width::Scalar);
            let time = if is_reversed { steps - 1 - step } else { step };
            let params = params![steps, step, time, batch, hidden, weight_row, weight_column];
            builder.finish_template(template, &params, batch.div_ceil(4) * hidden.div_ceil(UNITS))
        };
        let launches = is_copied
            .then(copy)
            .into_iter()
            .chain((0..steps).map(launch))
            .collect::<Result<_>>()?;
        Ok(Step { launches, scratch_bytes: 4 * scratch as u64, trial: None })
    }
}
