//! What each primitive does to one row.

use torch_shaders::DType::{self, Bool, F32, U32};
use torch_shaders::{Lookup, MapOp, ReduceOp, Scalar, Storage};

use super::lines::Lines;
use super::{Lowering, Node, Operand, Refusal, Result};
use crate::graph::elements_after;
use crate::prims::{Cat, Map, Matmul, Pad, PadMode, Reduce, Scan, Standardise, Write, Writing};
use crate::{Axis, Layout, MAX_RANK, Prim, ReduceShape};

fn unsupported() -> Refusal {
    Refusal::Other("it has no code for a shader's function".to_owned())
}

impl Lowering<'_> {
    fn resized(&self, pitch: usize, step: usize, from: usize, to: usize) -> Result<usize> {
        self.rows.resized(pitch, step, from, to).ok_or(Refusal::Mixes)
    }

    /// The pitch of a node, from that of its first operand that depends on an input.
    pub(super) fn pitch_of(&self, id: usize) -> Result<usize> {
        let Node { prim, shape, operands, .. } = &self.nodes[id];
        let position = operands.iter().position(|it| self.varies(it)).expect("an operand varies");
        let (own, pitch) =
            (operands[position].layout.shape, self.pitch_of_view(&operands[position])?);
        let along =
            |axis: usize| self.resized(pitch, elements_after(own, axis), own[axis], shape[axis]);
        match *prim {
            Prim::Reduce(Reduce { shape: ReduceShape { cols, inner, .. }, .. }) => {
                self.resized(pitch, inner as usize, cols as usize, 1)
            }
            Prim::Cat(Cat { axis }) => along(axis.into()),
            Prim::Pad(pad) => pad.sides().try_fold(pitch, |pitch, (axis, _)| {
                self.resized(pitch, elements_after(*shape, axis), own[axis], shape[axis])
            }),
            Prim::Matmul(Matmul::PLAIN) => along(own.len() - 1 - position),
            Prim::Write(_) if self.rows.0 > 1 => match self.addresses(&operands[0], pitch)? {
                (0, _) => Err(Refusal::Mixes),
                (stride, _) => Ok(stride),
            },
            _ => Ok(pitch),
        }
    }

    pub(super) fn first_row_of(&mut self, id: usize, pitch: usize) -> Result<Vec<Scalar>> {
        let node @ Node { prim, dtype, shape, operands, .. } = &self.nodes[id];
        match *prim {
            Prim::Map(Map(op)) => {
                let rows: Vec<_> =
                    operands.iter().map(|it| self.read(it, pitch)).collect::<Result<_>>()?;
                Ok(self.function.apply(
                    op,
                    *dtype,
                    &rows.iter().map(|it| &it[..]).collect::<Vec<_>>(),
                ))
            }
            // A shader has nowhere to report a fault.
            Prim::Check(_) | Prim::Claim(_) => self.read(&operands[0], pitch),
            Prim::Empty(_) => Ok(vec![Scalar::literal(*dtype, 0); shape.numel() / self.rows.0]),
            Prim::Reduce(Reduce { op, shape: ReduceShape { cols, inner, .. } }) => {
                let lines = self.lines(&operands[0], pitch, inner as usize, [cols as usize, 1])?;
                Ok(lines.reduced(&mut self.function, op, *dtype).scalars)
            }
            Prim::Cat(Cat { axis }) => {
                let (axis, step) = (usize::from(axis), elements_after(*shape, axis.into()));
                let part = |it: &Operand| {
                    self.lines(it, pitch, step, [it.layout.shape[axis], shape[axis]])
                };
                let joined = Lines::joined(&operands.iter().map(part).collect::<Result<Vec<_>>>()?);
                Ok(joined.scalars)
            }
            Prim::Standardise(standardise) => self.standardised(&operands[0], standardise, pitch),
            Prim::Scan(Scan(lines)) => self.scanned(node, lines, pitch),
            Prim::Pad(pad) => self.padded(node, pad, pitch),
            Prim::Matmul(Matmul::PLAIN) if shape.len() < MAX_RANK => {
                let exact = self.product(node, pitch)?;
                Ok(self.function.apply(MapOp::Cast, *dtype, &[&exact]))
            }
            Prim::Gather(gather) => self.gathered(node, gather.axis, pitch),
            Prim::Write(Write { writing: Writing::Region, .. }) => self.written(node, pitch),
            Prim::Input(_) | Prim::Iota(_) => Err(self.differs_by_row(id)),
            _ => Err(unsupported()),
        }
    }

    /// An operand along an axis of `len` positions that are `step` apart. The result, of this `pitch`, has `result_len`.
    fn lines(
        &mut self,
        operand: &Operand,
        pitch: usize,
        step: usize,
        [len, result_len]: [usize; 2],
    ) -> Result<Lines> {
        let own = self.resized(pitch, step, result_len, len)?;
        Ok(Lines {
            scalars: self.read(operand, own)?,
            len,
            step: self.rows.step_in_a_row(own, step),
        })
    }

    fn standardised(
        &mut self,
        operand: &Operand,
        prim: Standardise,
        pitch: usize,
    ) -> Result<Vec<Scalar>> {
        let len = prim.shape.cols as usize;
        let x = self.lines(operand, pitch, prim.shape.inner as usize, [len; 2])?;
        let function = &mut self.function;
        let mean = |function: &mut _, of: &Lines| {
            of.reduced(function, ReduceOp::Sum, F32).apply_with(function, MapOp::Div, len as f32)
        };
        let mut x = x.apply(function, MapOp::Cast, F32, &[]);
        if prim.centred {
            let centre = mean(function, &x).repeated(len);
            x = x.apply(function, MapOp::Sub, F32, &[&centre]);
        }
        let squares = x.apply(function, MapOp::Mul, F32, &[&x]);
        let variance =
            mean(function, &squares).apply_with(function, MapOp::Add, f32::from_bits(prim.eps));
        let factor = variance.apply(function, MapOp::Rsqrt, F32, &[]).repeated(len);
        Ok(x.apply(function, MapOp::Mul, F32, &[&factor]).scalars)
    }

    fn scanned(&mut self, node: &Node, shape: ReduceShape, pitch: usize) -> Result<Vec<Scalar>> {
        let (len, exact) = (shape.cols as usize, node.dtype.accumulator());
        let lines = |it| self.lines(it, pitch, shape.inner as usize, [len; 2]);
        let operands: Vec<_> = node.operands.iter().map(lines).collect::<Result<_>>()?;
        let (function, mut sums) = (&mut self.function, Vec::<Lines>::new());
        for at in 0..len {
            let term = operands[0].narrow(at, 1).apply(function, MapOp::Cast, exact, &[]);
            sums.push(match (sums.last(), operands.get(1).map(|it| it.narrow(at, 1))) {
                (None, _) => term,
                (Some(last), None) => last.apply(function, MapOp::Add, exact, &[&term]),
                // A factor of 0 starts the line anew, even after an infinity.
                (Some(last), Some(factor)) => {
                    let kept = last.apply(function, MapOp::Mul, exact, &[&factor]);
                    let sum = kept.apply(function, MapOp::Add, exact, &[&term]);
                    let goes_on = factor.apply(function, MapOp::Cast, Bool, &[]);
                    goes_on.apply(function, MapOp::Where, exact, &[&sum, &term])
                }
            });
        }
        Ok(Lines::joined(&sums).apply(function, MapOp::Cast, node.dtype, &[]).scalars)
    }

    fn padded(&mut self, node: &Node, pad: Pad, pitch: usize) -> Result<Vec<Scalar>> {
        let (own, sides) = (node.operands[0].layout.shape, pad.sides().collect::<Vec<_>>());
        // The last axis is padded first, so each axis has the step that it has in the result.
        let step = |axis| elements_after(node.shape, axis);
        let mut pitch = sides.iter().rev().try_fold(pitch, |pitch, &(axis, _)| {
            self.resized(pitch, step(axis), node.shape[axis], own[axis])
        })?;
        let mut scalars = self.read(&node.operands[0], pitch)?;
        let filling = node.operands.get(1).map_or(scalars[0], |it| self.shared(it.node, &[0])[0]);
        for (axis, [before, _]) in sides {
            let len = own[axis] as isize;
            let source = |at: usize| {
                let at = at as isize - before as isize;
                let inside = match pad.mode {
                    PadMode::Zeros | PadMode::Number => at,
                    PadMode::Replicate => at.clamp(0, len - 1),
                    PadMode::Reflect => len - 1 - (at.abs() - (len - 1)).abs(),
                    PadMode::Circular => at.rem_euclid(len),
                };
                (0..len).contains(&inside).then_some(inside as usize)
            };
            let lines =
                Lines { scalars, len: own[axis], step: self.rows.step_in_a_row(pitch, step(axis)) };
            scalars = lines
                .picked(&(0..node.shape[axis]).map(source).collect::<Vec<_>>(), filling)
                .scalars;
            pitch = self.resized(pitch, step(axis), own[axis], node.shape[axis])?;
        }
        Ok(scalars)
    }

    /// In `F32`.
    fn product(&mut self, node: &Node, pitch: usize) -> Result<Vec<Scalar>> {
        let (left, right, rank) = (node.operands[0], node.operands[1], node.shape.len());
        let (m, n, k) = (node.shape[rank - 2], node.shape[rank - 1], left.layout.shape[rank - 1]);
        let matrix = |it: Operand| it.layout.only(rank - 2..rank);
        let is_weight =
            |it: &Operand| !self.varies(it) && it.layout.only(0..rank - 2).distinct() == 1;
        let (vectors, step, source) = if self.varies(&left) && is_weight(&right) {
            (left, 1, Operand { layout: matrix(right), ..right })
        } else if self.varies(&right) && is_weight(&left) {
            (right, n, Operand { layout: matrix(left).transpose(0, 1), ..left })
        } else {
            let factors = [
                Operand { layout: left.layout.insert(rank, n), ..left },
                Operand { layout: right.layout.insert(rank - 2, m), ..right },
            ];
            let [a, b] = factors.map(|it| self.lines(&it, pitch, n, [k, 1]));
            let terms = a?.apply(&mut self.function, MapOp::Mul, F32, &[&b?]);
            return Ok(terms.reduced(&mut self.function, ReduceOp::Sum, F32).scalars);
        };
        let outputs = source.layout.shape[1];
        let lines = self.lines(&vectors, pitch, step, [k, outputs])?;
        let member = self.member(source, Storage::Matrix { inputs: k, outputs }, true);
        Ok(lines.each(|vector| self.function.product(member, vector)))
    }

    fn gathered(&mut self, node: &Node, axis: Axis, pitch: usize) -> Result<Vec<Scalar>> {
        let (table, indices) = (node.operands[0], self.read(&node.operands[1], pitch)?);
        let indices = self.function.apply(MapOp::Cast, U32, &[&indices]);
        let (stride, firsts) = self.addresses(&table, pitch)?;
        if stride == 0 && axis.size > 0 && !self.varies(&table) {
            return Ok(self.looked_up(table.node, axis, &firsts, &indices));
        }
        // The row has a table of its own, which is in registers.
        let all = |dtype: DType, bits| vec![Scalar::literal(dtype, bits); indices.len()];
        let mut picked = all(node.dtype, 0);
        for at in 0..axis.size {
            let offset = table.layout.offset.wrapping_add(axis.stride.wrapping_mul(at));
            let own =
                self.read(&Operand { layout: Layout { offset, ..table.layout }, ..table }, pitch)?;
            let is_picked = self.function.apply(MapOp::Eq, Bool, &[&indices, &all(U32, at)]);
            picked = self.function.apply(MapOp::Where, node.dtype, &[&is_picked, &own, &picked]);
            self.check_length()?;
        }
        Ok(picked)
    }

    /// For each index, the element of a shared table that is so many steps along `axis` from its address in `firsts`.
    fn looked_up(
        &mut self,
        table: usize,
        axis: Axis,
        firsts: &[u32],
        indices: &[Scalar],
    ) -> Vec<Scalar> {
        let is_one_load = |width: usize, (firsts, indices): (&[u32], &[Scalar])| {
            firsts[0].is_multiple_of(width as u32)
                && firsts.iter().copied().eq(firsts[0]..firsts[0] + width as u32)
                && indices.iter().all(|&index| index == indices[0])
        };
        let loads = |width| firsts.chunks(width).zip(indices.chunks(width));
        let suits = |&width: &usize| {
            axis.stride.is_multiple_of(width as u32)
                && loads(width).all(|it| is_one_load(width, it))
        };
        let (width, len) =
            ([4, 2].into_iter().find(suits).unwrap_or(1), self.nodes[table].shape.numel());
        let source = Operand { node: table, layout: Layout::contiguous([len].into()) };
        let member = self.member(source, Storage::Table { len, width }, true);
        let step = (axis.stride.cast_signed() / width as i32).cast_unsigned();
        let load = |(firsts, indices): (&[u32], &[Scalar])| {
            let (index, first) = (indices[0], firsts[0] / width as u32);
            self.function.look_up(Lookup { member, index, count: axis.size, first, step })
        };
        loads(width).flat_map(load).collect()
    }

    fn written(&mut self, node: &Node, pitch: usize) -> Result<Vec<Scalar>> {
        let region = node.operands[0];
        let own = self.rows.pitch_of_view(&region.layout, pitch).ok_or(Refusal::Mixes)?;
        let mut scalars =
            self.read(&Operand { layout: Layout::contiguous(node.shape), ..region }, pitch)?;
        let values = self.read(&node.operands[1], own)?;
        let values = self.function.apply(MapOp::Cast, node.dtype, &[&values]);
        for (address, value) in self.addresses(&region, own)?.1.into_iter().zip(values) {
            scalars[self.rows.position(address, pitch).ok_or(Refusal::Mixes)?] = value;
        }
        Ok(scalars)
    }
}
