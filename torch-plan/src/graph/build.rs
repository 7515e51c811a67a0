//! The few ops that rules and selection write their replacements in.

use smallvec::SmallVec;
use torch_shaders::{DType, MapOp, ReduceOp};

use super::{Graph, Value, elements_after, shapes};
use crate::Shape;
use crate::ir::{Layout, ReduceShape};
use crate::prims::{Cat, Constant, Iota, Map, Matmul, PadMode, Reduce};

impl Graph<'_> {
    pub(crate) fn dtype(&self, value: Value) -> DType {
        self.node(value.node).dtype
    }

    pub(crate) fn constant(&mut self, bits: u32, dtype: DType) -> Value {
        self.push(Constant::of(bits), dtype, Shape::default(), &[])
    }

    pub(crate) fn float(&mut self, number: f32) -> Value {
        self.constant(number.to_bits(), DType::F32)
    }

    /// Each element's position along `axis` of `shape`.
    pub(crate) fn positions(&mut self, shape: Shape, axis: usize, dtype: DType) -> Value {
        let mut line = shape;
        line.fill(1);
        line[axis] = shape[axis];
        self.push(Iota, dtype, line, &[]).expand(shape)
    }

    /// From positions along an axis that has `before` positions of padding, to those of the `size` before padding.
    /// Where the padding is a number, some lie outside.
    pub(crate) fn unpadded(&mut self, at: Value, mode: PadMode, before: u32, size: u32) -> Value {
        let at = self.map_with(MapOp::Sub, at, before);
        match mode {
            PadMode::Zeros | PadMode::Number => at,
            PadMode::Circular => self.map_with(MapOp::Remainder, at, size),
            PadMode::Reflect => {
                let past_start = self.map(MapOp::Abs, &[at]);
                let past_end = self.map_with(MapOp::Sub, past_start, size - 1);
                let from_end = self.map(MapOp::Abs, &[past_end]);
                let last = self.constant(size - 1, DType::I32);
                self.map(MapOp::Sub, &[last, from_end])
            }
            PadMode::Replicate => {
                let past_start = self.map_with(MapOp::Maximum, at, 0);
                self.map_with(MapOp::Minimum, past_start, size - 1)
            }
        }
    }

    /// An elementwise function that gives `dtype`. Its operands are broadcast.
    pub(crate) fn map_to(&mut self, op: MapOp, dtype: DType, operands: &[Value]) -> Value {
        let both = |a: Shape, b: Shape| shapes::broadcast(&a, &b).expect("the operands broadcast");
        let shape = operands.iter().map(|it| it.shape()).fold(Shape::default(), both);
        let operands: SmallVec<[_; 3]> = operands.iter().map(|it| it.expand(shape)).collect();
        self.push(Map(op), dtype, shape, &operands)
    }

    /// An elementwise function that gives `Bool` if it compares, and otherwise its last operand's dtype. Halves give
    /// `F32`.
    pub(crate) fn map(&mut self, op: MapOp, operands: &[Value]) -> Value {
        let dtype = match op {
            MapOp::Eq | MapOp::Ne | MapOp::Lt | MapOp::Le => DType::Bool,
            _ => self.dtype(operands[operands.len() - 1]),
        };
        self.map_to(op, if dtype == DType::F16 { DType::F32 } else { dtype }, operands)
    }

    /// A function of a value and a number of its dtype.
    pub(crate) fn map_with(&mut self, op: MapOp, value: Value, number: impl Into<f64>) -> Value {
        let number = match self.dtype(value) {
            DType::F32 | DType::F16 => self.float(number.into() as f32),
            dtype => self.constant(number.into() as i64 as u32, dtype),
        };
        self.map(op, &[value, number])
    }

    /// A contiguous copy in `dtype`.
    pub(crate) fn cast(&mut self, value: Value, dtype: DType) -> Value {
        self.map_to(MapOp::Cast, dtype, &[value])
    }

    pub(crate) fn copy(&mut self, value: Value) -> Value {
        self.cast(value, self.dtype(value))
    }

    /// `value` in a node that has memory: a copy, if its own node is virtual.
    pub(crate) fn in_memory(&mut self, value: Value) -> Value {
        if self.prim(value.node).is_virtual() { self.copy(value) } else { value }
    }

    /// `value` under another shape, copied if strides cannot express that.
    pub(crate) fn reshape(&mut self, value: Value, shape: impl Into<Shape>) -> Value {
        let shape = shape.into();
        value.reshape(shape).unwrap_or_else(|| self.copy(value).view(|_| Layout::contiguous(shape)))
    }

    /// A reduction in `F32` over `axis`, which stays with size 1.
    pub(crate) fn reduce(&mut self, op: ReduceOp, value: Value, axis: usize) -> Value {
        let mut shape = value.shape();
        let (cols, inner) = (std::mem::replace(&mut shape[axis], 1), elements_after(shape, axis));
        let [outer, cols, inner] = [shape.numel() / inner, cols, inner].map(|size| size as u32);
        self.push(
            Reduce { op, shape: ReduceShape { outer, cols, inner } },
            DType::F32,
            shape,
            &[value],
        )
    }

    /// The products of matrices that have one batch shape, in `F32`.
    pub(crate) fn matmul(&mut self, left: Value, right: Value) -> Value {
        let shape = shapes::matmul(&left.shape(), &right.shape())
            .expect("the matrices fit each other")
            .result;
        self.push(Matmul::PLAIN, DType::F32, shape, &[left, right])
    }

    pub(crate) fn cat(&mut self, parts: &[Value], axis: usize, dtype: DType) -> Value {
        self.push(
            Cat { axis: axis as u8 },
            dtype,
            Cat::shape(parts.iter().map(|it| it.shape()), axis),
            parts,
        )
    }

    /// Combines some values of one shape as a reduction in `dtype` would: in `F32` for halves, and rounded once.
    pub(crate) fn combine(&mut self, op: ReduceOp, values: &[Value], dtype: DType) -> Value {
        let op = match op {
            ReduceOp::Sum => MapOp::Add,
            ReduceOp::Prod => MapOp::Mul,
            ReduceOp::Min => MapOp::Minimum,
            ReduceOp::Max | ReduceOp::Peak => MapOp::Maximum,
        };
        let wide = if dtype == DType::F16 { DType::F32 } else { dtype };
        values[1..].iter().fold(values[0], |all, &next| self.map_to(op, wide, &[all, next]))
    }
}
