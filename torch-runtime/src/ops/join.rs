//! Ops that build a larger value out of smaller ones.

use smallvec::SmallVec;
use torch_macros::tensor_ops;
use torch_shaders::DType;

use self::sealed::Joining;
use super::{axis, fitted};
use crate::scope::{Call, with_stack};
use crate::shape::{Int, Ints, Shape, ShapeEdits, shapes};
use crate::tensor::guard::Guard;
use crate::tensor::operand::{Arg, promote};
use crate::tensor::{Scope, Temp, Tensor, misuse};
use torch_plan::Layout;
use torch_plan::prims;

/// What [`cat`], [`stack`] and [`einsum`](super::einsum()) take: `Temp`s, which give a `Temp`, or
/// `Tensor`s, which give a `Tensor`.
///
/// A list that is written out in a scope's body may mix them, as `cat(&[x, &self.history], 0)` does. In a helper, lift
/// the others first, with `x.scope().lift(&self.history)`.
pub trait Joinable: sealed::Part {}

pub(super) mod sealed {
    pub trait Part: Sized {
        type Joined;

        #[track_caller]
        fn join(parts: &[Self], how: Joining) -> Self::Joined;
    }

    #[derive(Clone, Copy)]
    pub enum Joining<'a> {
        Cat(i64),
        Stack(i64),
        Einsum(&'a str),
        /// The grid of the part at this position.
        Grid(usize),
    }
}

impl Joinable for Temp<'_> {}
impl<'s> sealed::Part for Temp<'s> {
    type Joined = Self;

    fn join(parts: &[Self], how: Joining) -> Self {
        let args: SmallVec<[Arg; 8]> = parts.iter().map(|&part| part.into()).collect();
        parts[0].scope().innermost(&args).joined(&args, how)
    }
}

macro_rules! joinable_tensors {
    ($($part:ty),*) => {$(
        impl Joinable for $part {}
        impl sealed::Part for $part {
            type Joined = Tensor;

            fn join(parts: &[Self], how: Joining) -> Tensor {
                let guard = Guard::for_op(parts[0].device());
                let args: SmallVec<[Arg; 8]> = parts.iter().map(|part| Arg::Tensor(part)).collect();
                guard.finish_op(guard.scope().joined(&args, how))
            }
        }
    )*};
}

joinable_tensors!(Tensor, &Tensor);

#[track_caller]
pub(super) fn join<T: Joinable>(parts: &[T], how: Joining) -> T::Joined {
    if parts.is_empty() {
        misuse!("it needs at least one tensor");
    }
    T::join(parts, how)
}

/// Joins tensors end to end along `dim`. Their other sizes must be equal.
#[track_caller]
#[must_use]
pub fn cat<T: Joinable>(parts: &[T], dim: impl Int) -> T::Joined {
    let _call = Call::enter("cat");
    join(parts, Joining::Cat(dim.get()))
}

/// Joins tensors of one shape along a new dimension `dim`.
#[track_caller]
#[must_use]
pub fn stack<T: Joinable>(parts: &[T], dim: impl Int) -> T::Joined {
    let _call = Call::enter("stack");
    join(parts, Joining::Stack(dim.get()))
}

/// The coordinates of a grid with a dimension for each of the vectors: each result repeats its own vector along the others. This is
/// PyTorch's `indexing="ij"`. In a scope the results are views, and take no memory.
///
/// ```
/// let [y, x] = torch::meshgrid(&[torch::arange(2), torch::arange(3)]);
/// assert_eq!(y.to_vec::<i32>(), [0, 0, 0, 1, 1, 1]);
/// assert_eq!(x.to_vec::<i32>(), [0, 1, 2, 0, 1, 2]);
/// ```
#[track_caller]
#[must_use]
pub fn meshgrid<T: Joinable, const N: usize>(vectors: &[T; N]) -> [T::Joined; N] {
    let _call = Call::enter("meshgrid");
    let mut grids = [const { None }; N];
    for (position, grid) in grids.iter_mut().enumerate() {
        *grid = Some(join(vectors, Joining::Grid(position)));
    }
    grids.map(|grid| grid.expect("each has been made"))
}

impl<'s> Scope<'s> {
    #[track_caller]
    fn joined(self, args: &[Arg], how: Joining) -> Temp<'s> {
        match how {
            Joining::Cat(dim) => self.join(args, dim, false),
            Joining::Stack(dim) => self.join(args, dim, true),
            Joining::Einsum(equation) => self.einsum(equation, args),
            Joining::Grid(position) => self.grid(args, position),
        }
    }

    #[track_caller]
    fn grid(self, vectors: &[Arg], position: usize) -> Temp<'s> {
        let (mut shape, mut line) = (Shape::default(), Shape::default());
        for vector in vectors {
            let (own, _) = vector.describe();
            if own.len() > 1 {
                misuse!("it takes vectors, not the shape {own}");
            }
            shape.push(own.numel());
            line.push(1);
        }
        line[position] = shape[position];
        self.bring(vectors[position]).reshape(line).expand(shape)
    }

    #[track_caller]
    fn join(self, args: &[Arg], dim: i64, stacked: bool) -> Temp<'s> {
        let dtype = promote(args);
        let mut parts = SmallVec::<[Temp; 8]>::new();
        for &arg in args {
            let part = self.bring(arg).to_dtype(dtype);
            parts.push(if stacked { part.unsqueeze(dim) } else { part });
        }
        // As in PyTorch, an empty vector joins with anything.
        let first =
            parts.iter().map(|part| part.shape()).find(|shape| *shape != [0]).unwrap_or([0].into());
        let empty: SmallVec<[Temp; 2]> =
            parts.iter().copied().filter(|it| it.numel() == 0).collect();
        parts.retain(|part| part.shape() != [0]);
        let axis = axis(dim, first);
        let shape = if parts.is_empty() {
            first
        } else {
            fitted(shapes::cat(parts.iter().map(|part| part.shape()), axis))
        };
        parts.retain(|part| part.numel() > 0);
        let joined = match parts[..] {
            [] => self.record(prims::Constant::ZERO, dtype, shape, &[]),
            [only] => only,
            _ => self.record(prims::Cat { axis: axis as u8 }, dtype, shape, &parts),
        };
        empty.into_iter().fold(joined, Temp::beside_empty)
    }

    /// A value whose regions hold these pieces of this scope. What they do not cover is unwritten.
    pub(crate) fn assemble(
        self,
        dtype: DType,
        shape: Shape,
        pieces: impl Iterator<Item = (Layout, Temp<'s>)>,
    ) -> Temp<'s> {
        let mut whole = None;
        for (region, piece) in pieces.filter(|(_, piece)| piece.numel() > 0) {
            whole = Some(whole.map_or_else(
                || {
                    let memory = self.record(prims::Empty, dtype, shape, &[]);
                    Temp::new(with_stack(|stack| {
                        stack.write_into(memory.handle, region, piece.handle)
                    }))
                },
                |whole: Temp| whole.written(region, piece),
            ));
        }
        whole.unwrap_or_else(|| self.record(prims::Constant::ZERO, dtype, shape, &[]))
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Tiles the tensor `counts` times along each dimension. Extra counts add leading dimensions.
    pub fn repeat(self, counts: impl Ints) -> Self {
        let counts = counts.list();
        if counts.len() < self.dim() || counts.iter().any(|&count| count < 0) {
            misuse!(
                "{:?} is not a count for each dimension of the shape {}",
                &counts[..],
                self.shape()
            );
        }
        let mut tiled = (self.dim()..counts.len()).fold(self, |tiled, _| tiled.unsqueeze(0));
        for (axis, &count) in counts.iter().enumerate().filter(|&(_, &count)| count != 1) {
            tiled =
                tiled.relayout(tiled.layout().insert(axis, count as usize)).flatten(axis, axis + 1);
        }
        tiled
    }

    /// Repeats each position of `dim` `count` times in a row.
    pub fn repeat_interleave(self, count: usize, dim: impl Int) -> Self {
        let axis = axis(dim, self.shape());
        self.relayout(self.layout().insert(axis + 1, count)).flatten(axis, axis + 1)
    }

    /// A copy with `values`, of this scope, in `region`. What they replace must have no gradient.
    pub(crate) fn written(self, region: Layout, values: Self) -> Self {
        match values.numel() {
            0 => self.beside_empty(values),
            _ => Self::new(with_stack(|stack| stack.write(self.handle, region, values.handle))),
        }
    }
}
