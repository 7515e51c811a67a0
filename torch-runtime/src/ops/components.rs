//! Reductions over all pairs of short vectors, as in n-body forces and nearest neighbours.
//!
//! A sum over three coordinates would end fusion, and every pair's vector would be stored. So the elementwise
//! ops before it are recorded again for each coordinate, from the points themselves:
//!
//! ```text
//! (a - b).square().sum_dim(2)       becomes   (a₀ - b₀)² + (a₁ - b₁)² + (a₂ - b₂)²
//! ((a - b) * weight).sum_dim(1)     becomes   three sums of (aᵢ - bᵢ) * weight, in one kernel
//! ```

use smallvec::SmallVec;
use torch_macros::tensor_ops;
use torch_plan::Prim;
use torch_plan::prims::Map;
use torch_shaders::{MapOp, ReduceOp};

use crate::scope::{Handle, with_stack};
use crate::tensor::Temp;

/// The longest vector that is taken apart, and the most ops that are recorded again for each component.
const MAX_COMPONENTS: usize = 4;
const MAX_OPS: u32 = 12;
/// Below this many elements, storing them costs no more than the longer kernel.
const MIN_ELEMENTS: usize = 1 << 16;

/// What the elementwise ops behind a value read.
#[derive(Default)]
struct Sources {
    ops: u32,
    /// Whether one has a value for each component of each pair, or for each pair alone.
    has_vectors: bool,
    has_scalars: bool,
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The reduction over `axis`, which stays with size 1, if it gains from being done by components.
    pub(super) fn reduce_by_components(self, op: ReduceOp, axis: usize) -> Option<Self> {
        let is_short = |axis: usize| (2..=MAX_COMPONENTS).contains(&self.size(axis));
        let short = [axis, self.dim() - 1].into_iter().find(|&it| is_short(it))?;
        let may_split = op != ReduceOp::Peak && self.dtype().is_floating_point();
        if !may_split || self.numel() < MIN_ELEMENTS || self.requires_grad() {
            return None;
        }
        let mut sources = Sources::default();
        self.find_sources(short, &mut sources);
        let gains = !sources.has_vectors && (short == axis || sources.has_scalars);
        if !gains || !(1..=MAX_OPS).contains(&sources.ops) {
            return None;
        }
        let components = (0..self.size(short)).map(|at| self.component(short, at));
        if short != axis {
            // `cat` would write them one after another, which would keep them out of one kernel.
            let each = components.map(|it| it.reduce(op, axis, true)).enumerate();
            let which = self.scope().arange(self.size(short));
            return each
                .reduce(|(_, all), (at, own)| (at, which.eq(at).where_cond(own, all)))
                .map(|(_, all)| all);
        }
        let combined = components.map(Self::widened).reduce(|a, b| match op {
            ReduceOp::Sum => a + b,
            ReduceOp::Prod => a * b,
            ReduceOp::Min => a.minimum(b),
            ReduceOp::Max | ReduceOp::Peak => a.maximum(b),
        });
        Some(combined?.to_dtype(self.dtype()))
    }

    fn elementwise_maker(self) -> Option<(Prim, SmallVec<[Handle; 4]>)> {
        with_stack(|stack| stack.maker(self.handle))
            .filter(|(prim, _)| matches!(prim, Prim::Map(_)))
    }

    fn find_sources(self, short: usize, sources: &mut Sources) {
        if let Some((_, operands)) = self.elementwise_maker().filter(|_| sources.ops <= MAX_OPS) {
            sources.ops += 1;
            return operands.iter().for_each(|&it| Self::new(it).find_sources(short, sources));
        }
        let layout = self.layout();
        let is_repeated = |axis: usize| layout.strides[axis] == 0 && layout.shape[axis] > 1;
        if !(0..self.dim()).any(|axis| axis != short && is_repeated(axis)) {
            *if is_repeated(short) { &mut sources.has_scalars } else { &mut sources.has_vectors } =
                true;
        }
    }

    /// A copy with each component's values side by side, if the innermost loop goes through those again and again.
    fn packed(self, short: usize) -> Self {
        let layout = self.layout();
        let others = || (0..self.dim()).filter(|&axis| axis != short);
        let mut axes = others().rev().filter(|&axis| layout.shape[axis] > 1);
        if axes.next().is_none_or(|axis| layout.strides[axis] <= 1)
            || !axes.any(|axis| layout.strides[axis] == 0)
        {
            return self;
        }
        let repeated = (0..self.dim()).filter(|&axis| layout.strides[axis] == 0);
        let once = self.relayout(repeated.fold(layout, |layout, axis| layout.narrow(axis, 0, 1)));
        let turned = (0..short).rev().fold(once, |it, axis| it.transpose(axis, axis + 1));
        let (copy, dtype) = (Prim::Map(Map(MapOp::Cast)), self.dtype());
        let copy =
            Self::new(with_stack(|stack| stack.push_or_reuse(copy, dtype, &[turned.handle])));
        (0..short).fold(copy, |it, axis| it.transpose(axis, axis + 1)).expand(self.shape())
    }

    /// Position `at` of the axis `short`, which stays with size 1.
    fn component(self, short: usize, at: usize) -> Self {
        let Some((prim, mut operands)) = self.elementwise_maker() else {
            return self.packed(short).narrow(short, at, 1);
        };
        operands.iter_mut().for_each(|it| *it = Self::new(*it).component(short, at).handle);
        let dtype = self.dtype();
        Self::new(with_stack(|stack| stack.push_or_reuse(prim, dtype, &operands)))
    }
}
