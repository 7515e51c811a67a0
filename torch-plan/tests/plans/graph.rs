//! Just enough ops to write traces by hand.

use std::sync::Arc;

use torch_plan::prims::{Claim, Constant, Empty, Input, Map, Matmul, Reduce, Write};
use torch_plan::{
    Choices, Invocations, Layout, NewNode, Plan, PlanError, Prim, ReduceShape, Schedule, Shape,
    Target, Trace, TraceBuilder, View,
};
use torch_shaders::{DType, MapOp, ReduceOp};

/// A view of a recorded node.
#[derive(Clone, Copy)]
pub(crate) struct Value {
    node: usize,
    pub(crate) layout: Layout,
}

impl Value {
    pub(crate) fn shape(self) -> Shape {
        self.layout.shape
    }

    pub(crate) fn view(self, change: impl FnOnce(Layout) -> Layout) -> Self {
        Self { layout: change(self.layout), ..self }
    }

    pub(crate) fn t(self) -> Self {
        self.view(|it| it.transpose(0, 1))
    }

    pub(crate) fn expand(self, shape: Shape) -> Self {
        self.view(|it| it.expand(shape).unwrap())
    }
}

struct Recorded {
    prim: Prim,
    numel: u32,
    operands: Vec<Value>,
    is_output: bool,
    is_donated: bool,
}

pub(crate) struct Graph {
    pub(crate) target: Target,
    pub(crate) dtype: DType,
    nodes: Vec<Recorded>,
}

impl Graph {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, dtype: DType::F32, nodes: Vec::new() }
    }

    pub(crate) fn push(
        &mut self,
        prim: impl Into<Prim>,
        shape: impl Into<Shape>,
        operands: &[Value],
    ) -> Value {
        let (prim, shape, operands) = (prim.into(), shape.into(), operands.to_vec());
        let numel = shape.numel() as u32;
        self.nodes.push(Recorded { prim, numel, operands, is_output: false, is_donated: false });
        Value { node: self.nodes.len() - 1, layout: Layout::contiguous(shape) }
    }

    pub(crate) fn input(&mut self, shape: impl Into<Shape>) -> Value {
        self.push(Input, shape, &[])
    }

    /// An input that the run may overwrite.
    pub(crate) fn state(&mut self, shape: impl Into<Shape>) -> Value {
        let input = self.input(shape);
        self.nodes[input.node].is_donated = true;
        input
    }

    pub(crate) fn number(&mut self, number: f32) -> Value {
        self.push(Constant::of(number.to_bits()), [0; 0], &[])
    }

    /// The other operands are broadcast to the first.
    pub(crate) fn map(&mut self, op: MapOp, operands: &[Value]) -> Value {
        let shape = operands[0].shape();
        self.push(Map(op), shape, &operands.iter().map(|it| it.expand(shape)).collect::<Vec<_>>())
    }

    /// Reduces one axis of a matrix, and keeps that axis.
    pub(crate) fn reduce(&mut self, op: ReduceOp, x: Value, axis: usize) -> Value {
        let [rows, cols] = [0, 1].map(|axis| x.shape()[axis] as u32);
        let shape = match axis {
            0 => ReduceShape { outer: 1, cols: rows, inner: cols },
            _ => ReduceShape { outer: rows, cols, inner: 1 },
        };
        let mut result = x.shape();
        result[axis] = 1;
        self.push(Reduce { op, shape }, result, &[x])
    }

    pub(crate) fn matmul(&mut self, a: Value, b: Value) -> Value {
        self.push(Matmul::PLAIN, [a.shape()[0], b.shape()[1]], &[a, b])
    }

    /// `whole` with `values` in a region of it. Without a `whole`, the rest has no contents.
    pub(crate) fn write(
        &mut self,
        whole: Option<Value>,
        shape: Shape,
        region: Layout,
        values: Value,
    ) -> Value {
        let memory = match whole {
            Some(old) => self.push(Claim { keep: region.shape != shape }, shape, &[old]),
            None => self.push(Empty, shape, &[]),
        };
        self.push(Write::REGION, shape, &[memory.view(|_| region), values])
    }

    pub(crate) fn assign(&mut self, old: Value, values: Value) {
        let new = self.write(Some(old), old.shape(), old.layout, values);
        self.output(new);
    }

    pub(crate) fn output(&mut self, value: Value) {
        self.nodes[value.node].is_output = true;
    }

    /// The nodes that the outputs need.
    pub(crate) fn trace(&self) -> Trace {
        let mut is_needed: Vec<_> = self.nodes.iter().map(|node| node.is_output).collect();
        for (at, node) in self.nodes.iter().enumerate().rev() {
            if is_needed[at] {
                node.operands.iter().for_each(|operand| is_needed[operand.node] = true);
            }
        }
        let (mut builder, mut ids) = (TraceBuilder::default(), vec![0; self.nodes.len()]);
        for (at, node) in self.nodes.iter().enumerate().filter(|&(at, _)| is_needed[at]) {
            let views = node.operands.iter().map(|it| View {
                node: ids[it.node],
                layout: &it.layout,
                is_whole: false,
            });
            let Recorded { prim, numel, is_output: output, .. } = node;
            let new = NewNode {
                prim,
                dtype: self.dtype,
                numel: *numel,
                output: *output,
                operands: &views.collect::<Vec<_>>(),
            };
            ids[at] = builder.push(new, &self.target, &Invocations::default());
            if node.is_donated {
                builder.donate(ids[at]);
            }
        }
        builder.trace().clone()
    }

    pub(crate) fn try_plan(&self) -> Result<(Trace, Plan), PlanError> {
        let trace = self.trace();
        let schedule = Arc::new(Schedule::new(&trace.nodes, &self.target));
        Plan::new(schedule, &trace, &self.target, &Choices::default(), None)
            .map(|plan| (trace, plan))
    }

    pub(crate) fn plan(&self) -> (Trace, Plan) {
        self.try_plan().unwrap()
    }
}
