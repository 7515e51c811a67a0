//! Just enough ops to write traces by hand.

use std::sync::Arc;

use torch_plan::prims::{
    Cat, Claim, Constant, Conv, Draw, Empty, Input, Map, Matmul, Pad, PadMode, Reduce, Resize,
    Sampling, Write,
};
use torch_plan::{
    Choices, Invocations, Layout, NewNode, NodeId, Plan, PlanError, Prim, ReduceShape, Schedule,
    Shape, Shaped, Target, Trace, TraceBuilder, View,
};
use torch_shaders::{DType, MapOp, ReduceOp, TexelAccess, TexelFormat, Texels};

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
    dtype: DType,
    shape: Shape,
    operands: Vec<Value>,
    is_output: bool,
    is_donated: bool,
}

pub(crate) struct Graph {
    pub(crate) target: Target,
    /// That of the nodes that are added from now on.
    pub(crate) dtype: DType,
    pub(crate) invocations: Invocations,
    nodes: Vec<Recorded>,
}

/// The recorded node behind each node of a trace.
struct Origins<'a>(Vec<&'a Recorded>);

impl Shaped for Origins<'_> {
    fn prim(&self, id: NodeId) -> Prim {
        self.0[id as usize].prim
    }

    fn shape(&self, id: NodeId) -> Shape {
        self.0[id as usize].shape
    }

    fn layout(&self, id: NodeId, position: usize) -> Layout {
        self.0[id as usize].operands[position].layout
    }
}

impl Graph {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, dtype: DType::F32, invocations: Invocations::default(), nodes: Vec::new() }
    }

    /// Adds nodes of another dtype.
    pub(crate) fn in_dtype<R>(&mut self, dtype: DType, add: impl FnOnce(&mut Self) -> R) -> R {
        let own = std::mem::replace(&mut self.dtype, dtype);
        let result = add(self);
        self.dtype = own;
        result
    }

    /// The name of each node's primitive.
    pub(crate) fn prims(&self) -> impl Iterator<Item = String> {
        self.nodes
            .iter()
            .map(|node| format!("{:?}", node.prim).split('(').next().unwrap().to_owned())
    }

    pub(crate) fn push(
        &mut self,
        prim: impl Into<Prim>,
        shape: impl Into<Shape>,
        operands: &[Value],
    ) -> Value {
        let (prim, shape, operands) = (prim.into(), shape.into(), operands.to_vec());
        self.nodes.push(Recorded {
            prim,
            dtype: self.dtype,
            shape,
            operands,
            is_output: false,
            is_donated: false,
        });
        Value { node: self.nodes.len() - 1, layout: Layout::contiguous(shape) }
    }

    pub(crate) fn input(&mut self, shape: impl Into<Shape>) -> Value {
        self.push(Input::PLAIN, shape, &[])
    }

    pub(crate) fn weight(&mut self, shape: impl Into<Shape>) -> Value {
        self.push(Input { is_weight: true, ..Input::PLAIN }, shape, &[])
    }

    /// A texture of this height and width, as `[height, width, channels]`.
    pub(crate) fn texture(
        &mut self,
        format: TexelFormat,
        access: TexelAccess,
        [height, width]: [usize; 2],
    ) -> Value {
        let texels = Some(Texels { format, access, curve: None, is_layered: false });
        self.push(Input { texels, ..Input::PLAIN }, [height, width, format.channels()], &[])
    }

    /// Writes `[height, width, channels]` to a new texture.
    pub(crate) fn draw(&mut self, image: Value, format: TexelFormat, access: TexelAccess) -> Value {
        let [height, width, channels] = image.shape()[..] else { panic!("it is no image") };
        let [r, g, b, a] =
            [0, 1, 2, 3].map(|at| image.view(|it| it.narrow(2, at % channels, 1).remove(2)));
        let (target, texels) = (
            self.texture(format, access, [height, width]),
            Texels { format, access, curve: None, is_layered: false },
        );
        let draw =
            Draw { texels, origin: [0; 2], size: [width as u32, height as u32], is_flipped: false };
        self.push(draw, [height, width], &[target, r, g, b, a])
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

    /// A 3×3 convolution.
    pub(crate) fn conv(
        &mut self,
        x: Value,
        outputs: usize,
        stride: usize,
        padding: usize,
    ) -> Value {
        let [batch, inputs, height, width] = x.shape()[..] else { panic!("it takes images") };
        let [height, width] = [height, width].map(|size| (size + 2 * padding - 3) / stride + 1);
        let weight = self.weight([outputs, inputs, 3, 3]);
        let conv = Conv::new([stride as u32; 2], [[padding as u32; 2]; 2], [1; 2]);
        self.push(conv, [batch, outputs, height, width], &[x, weight])
    }

    /// Adds a pixel all around.
    pub(crate) fn pad(&mut self, x: Value, mode: PadMode) -> Value {
        let (mut shape, filling) = (x.shape(), self.number(0.0));
        shape[2..].iter_mut().for_each(|size| *size += 2);
        let operands =
            if let PadMode::Zeros | PadMode::Number = mode { &[x, filling][..] } else { &[x] };
        self.push(Pad { mode, last: 3, counts: [[1; 2], [1; 2], [0; 2], [0; 2]] }, shape, operands)
    }

    /// Doubles each side of some images.
    pub(crate) fn upsample(&mut self, x: Value, sampling: Sampling) -> Value {
        let mut shape = x.shape();
        shape[2..].iter_mut().for_each(|size| *size *= 2);
        let to = [shape[2] as u32, shape[3] as u32];
        self.push(
            Resize {
                sampling,
                is_adjoint: false,
                step: [0.5f32.to_bits(); 2],
                to,
                skipped: [[0; 2]; 2],
            },
            shape,
            &[x],
        )
    }

    pub(crate) fn cat(&mut self, parts: &[Value], axis: usize) -> Value {
        let mut shape = parts[0].shape();
        shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
        self.push(Cat { axis: axis as u8 }, shape, parts)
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

    /// The nodes that the outputs need, rewritten.
    pub(crate) fn trace(&self) -> Trace {
        let mut is_needed: Vec<_> = self.nodes.iter().map(|node| node.is_output).collect();
        for (at, node) in self.nodes.iter().enumerate().rev() {
            if is_needed[at] {
                node.operands.iter().for_each(|operand| is_needed[operand.node] = true);
            }
        }
        let (mut builder, mut ids) = (TraceBuilder::default(), vec![0; self.nodes.len()]);
        let mut origins = Origins(Vec::new());
        for (at, node) in self.nodes.iter().enumerate().filter(|&(at, _)| is_needed[at]) {
            let views = node.operands.iter().map(|it| View {
                node: ids[it.node],
                layout: &it.layout,
                is_whole: false,
                pairing: None,
            });
            let Recorded { prim, dtype, shape, is_output: output, .. } = node;
            let new = NewNode {
                prim,
                dtype: *dtype,
                numel: shape.numel() as u32,
                output: *output,
                operands: &views.collect::<Vec<_>>(),
            };
            ids[at] = builder.push(new, &self.target, &self.invocations);
            origins.0.extend((ids[at] as usize == origins.0.len()).then_some(node));
            if node.is_donated {
                builder.donate(ids[at]);
            }
        }
        let (trace, choices) = (builder.trace(), Choices::default());
        let rewritten =
            torch_plan::rewrite(trace, &origins, &self.invocations, &self.target, &choices);
        rewritten.map_or_else(|| builder.trace().clone(), |it| it.trace)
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
