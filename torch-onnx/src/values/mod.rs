//! The values of a graph while it is lowered, with the library's ops as their methods.
//!
//! Each method checks what the library would panic over, and gets its result's shape from the library's
//! shape rules. If its operands are small and known, it computes the result on the host. Otherwise it adds a
//! [`Step`], which a later run records. The first fault is kept by the [`Builder`], and the methods after it
//! do nothing, so that an op reads as its formula does.

mod array;
mod cached;
mod constant;
mod containers;
mod elementwise;
mod indexing;
mod magnitude;
mod overflow;
pub(crate) mod patterns;
mod products;
mod reductions;
mod views;

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

pub(crate) use array::Array;
pub(crate) use constant::{Constant, Operand, UploadError, filled, upload};
pub(crate) use containers::Sequence;
pub(crate) use magnitude::Magnitude;
pub(crate) use products::{Causal, Sight};
pub(crate) use reductions::Reduction;
use torch::__private::shapes;
use torch::{Scope, Shape, Temp};

use crate::ElementType;
use crate::element::Number;
use crate::file::checked_shape;

/// Constants up to this many elements are kept on the host, and ops on them are done there.
pub(crate) const HOST_ELEMENTS: usize = 4096;
/// The most values that one run may have, with its loops unrolled.
pub(crate) const MAX_VALUES: usize = 1 << 20;

/// A position among the slots.
pub(crate) type Id = usize;

#[derive(Clone)]
pub(crate) struct Slot {
    pub(crate) ty: ElementType,
    pub(crate) shape: Shape,
    pub(crate) source: Source,
    /// How many of its elements are not zero, if that has been read.
    nonzeros: Option<usize>,
}

#[derive(Clone)]
pub(crate) enum Source {
    /// An input, or a result of an earlier stage.
    Given,
    Constant(Arc<Constant>),
    Step(Step),
    /// These two are no tensors, and their slots' types and shapes mean nothing.
    Sequence(Sequence),
    Absent,
}

/// Records one of the library's ops.
pub(crate) type Record = Arc<dyn for<'s> Fn(Scope<'s>, &[Temp<'s>]) -> Temp<'s> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Step {
    pub(crate) kind: Kind,
    pub(crate) operands: Vec<Id>,
    pub(crate) record: Record,
    /// The node that it is part of.
    pub(crate) label: Arc<str>,
}

/// What a step does, as far as patterns and the choice of precision need to know.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Add,
    Sub,
    Mul,
    Div,
    Remainder,
    Sqrt,
    Atan,
    Erf,
    Tanh,
    Sigmoid,
    IsNan,
    Where,
    Less,
    Cast,
    /// A file's own cast to halves.
    Round,
    Transpose,
    Expand,
    Reshape,
    /// Each element of its float operands reaches its result unchanged, or averaged with others.
    Move,
    /// Takes some of the elements of its first operand.
    Pick,
    /// An activation whose result is no larger than its operand.
    Gate,
    /// A norm over `count` elements, before its weights.
    Standardise {
        count: usize,
    },
    Matmul,
    /// A product with a quantised weight, none of whose values is past `largest`.
    Linear {
        largest: f64,
    },
    /// A convolution that sums up to `depth` terms.
    Conv {
        depth: usize,
    },
    Attention,
    /// Integer sums. The value `rounded` has them as floats, for less work.
    Sums {
        rounded: Id,
    },
    /// These two are over the last dimension, which stays.
    RowMean,
    RowSoftmax,
    /// Of a [`Constant::Packed`].
    Unpack,
    /// The start of a cache's buffer, once its operand, if it has one, has been written from `start` on.
    Cached {
        buffer: usize,
        axis: usize,
        start: usize,
    },
    Other,
}

impl Kind {
    /// Whether the step works on floats of either width, and gives that width.
    pub(crate) fn moves(self) -> bool {
        matches!(self, Self::Transpose | Self::Expand | Self::Reshape | Self::Move | Self::Pick)
    }
}

/// Adds the values of one node.
pub(crate) struct Builder {
    slots: RefCell<Vec<Slot>>,
    fault: OnceCell<String>,
    label: Arc<str>,
}

#[derive(Clone, Copy)]
pub(crate) struct Value<'b> {
    pub(crate) builder: &'b Builder,
    pub(crate) id: Id,
}

impl Slot {
    /// What the first slot holds. It stands for the result of any method that has failed.
    pub(crate) fn stand_in() -> Self {
        Self {
            ty: ElementType::F32,
            shape: Shape::default(),
            source: Source::Given,
            nonzeros: None,
        }
    }

    /// Whether it is a step's result, and no mere form of a weight or of a cache's buffer.
    pub(crate) fn is_computed(&self) -> bool {
        match &self.source {
            Source::Step(Step { kind: Kind::Cached { .. }, operands, .. }) => !operands.is_empty(),
            Source::Step(step) => step.kind != Kind::Unpack,
            _ => false,
        }
    }

    pub(crate) fn host(&self) -> Option<&Array> {
        match &self.source {
            Source::Constant(constant) => match &**constant {
                Constant::Host(array, _) => Some(array),
                _ => None,
            },
            _ => None,
        }
    }
}

impl Builder {
    pub(crate) fn new(slots: Vec<Slot>, label: Arc<str>) -> Self {
        Self { slots: slots.into(), fault: OnceCell::new(), label }
    }

    pub(crate) fn into_slots(self) -> Vec<Slot> {
        self.slots.into_inner()
    }

    /// The first fault so far.
    pub(crate) fn check(&self) -> Result<(), String> {
        self.fault.get().map_or(Ok(()), |fault| Err(fault.clone()))
    }

    pub(crate) fn fail(&self, reason: String) -> Value<'_> {
        self.fault.get_or_init(|| reason);
        self.value(0)
    }

    pub(crate) fn value(&self, id: Id) -> Value<'_> {
        Value { builder: self, id }
    }

    /// The position that the next value will have.
    pub(crate) fn next_id(&self) -> Id {
        self.slots.borrow().len()
    }

    /// A tensor that a run is given.
    pub(crate) fn given(&self, ty: ElementType, sizes: &[usize]) -> Value<'_> {
        self.add(ty, sizes, |_| Source::Given)
    }

    fn add(
        &self,
        ty: ElementType,
        sizes: &[usize],
        source: impl FnOnce(Shape) -> Source,
    ) -> Value<'_> {
        let id = self.next_id();
        let shape = match checked_shape(sizes) {
            _ if self.fault.get().is_some() => return self.value(0),
            _ if id > MAX_VALUES => {
                return self.fail(format!("the model is past the limit of {MAX_VALUES} values"));
            }
            Err(reason) => return self.fail(reason),
            Ok(shape) => shape,
        };
        // So no op of the library has to give an empty result.
        let empty = || Constant::host(Array { ty, shape, numbers: Vec::new() });
        let source =
            if shape.numel() == 0 { Source::Constant(empty().into()) } else { source(shape) };
        self.slots.borrow_mut().push(Slot { ty, shape, source, nonzeros: None });
        self.value(id)
    }

    /// Adds a step, whose result is known to have this type and shape.
    pub(crate) fn step(
        &self,
        kind: Kind,
        (ty, sizes): (ElementType, &[usize]),
        operands: &[Value],
        record: impl for<'s> Fn(Scope<'s>, &[Temp<'s>]) -> Temp<'s> + Send + Sync + 'static,
    ) -> Value<'_> {
        let (operands, label) = (operands.iter().map(|it| it.id).collect(), self.label.clone());
        self.add(ty, sizes, |_| {
            Source::Step(Step { kind, operands, record: Arc::new(record), label })
        })
    }

    /// Computes a result on the host, if it is small and its operands are all there.
    fn fold(
        &self,
        (ty, sizes): (ElementType, &[usize]),
        operands: &[Value],
        element: impl Fn(&[&Array], Shape) -> Number,
    ) -> Option<Value<'_>> {
        let shape = checked_shape(sizes).ok().filter(|it| it.numel() <= HOST_ELEMENTS)?;
        self.check().ok()?;
        let slots = self.slots.borrow();
        let arrays: Vec<_> =
            operands.iter().map(|it| slots[it.id].host()).collect::<Option<_>>()?;
        let array = Array::from_fn(ty, shape, |at| element(&arrays, at));
        drop(slots);
        Some(self.constant(Constant::host(array).into()))
    }

    pub(crate) fn constant(&self, constant: Arc<Constant>) -> Value<'_> {
        let (ty, shape) = constant.describe();
        if let Constant::Packed { words, .. } = &*constant {
            let words =
                self.add(ElementType::U32, &words.shape(), |_| Source::Constant(constant.clone()));
            return words.unpack(ty, &shape);
        }
        self.add(ty, &shape, |_| Source::Constant(constant))
    }

    /// A constant with these elements, in row-major order.
    pub(crate) fn array<N: Into<Number>>(
        &self,
        ty: ElementType,
        sizes: &[usize],
        numbers: impl IntoIterator<Item = N>,
    ) -> Value<'_> {
        self.add(ty, sizes, |shape| {
            let numbers: Vec<_> = numbers.into_iter().map(|it| it.into().to(ty)).collect();
            debug_assert_eq!(numbers.len(), shape.numel());
            Source::Constant(Constant::host(Array { ty, shape, numbers }).into())
        })
    }

    pub(crate) fn full(
        &self,
        ty: ElementType,
        sizes: &[usize],
        number: impl Into<Number>,
    ) -> Value<'_> {
        self.array(ty, &[], [number]).expand(sizes)
    }

    /// The integers from 0 up to but not including `count`.
    pub(crate) fn iota(&self, count: usize) -> Value<'_> {
        let result = (ElementType::I64, &[count][..]);
        self.fold(result, &[], |_, at| at[0].into()).unwrap_or_else(|| {
            self.step(Kind::Other, result, &[], move |scope, _| scope.arange(count))
        })
    }
}

impl<'b> Value<'b> {
    fn slot<R>(self, look: impl FnOnce(&Slot) -> R) -> R {
        look(&self.builder.slots.borrow()[self.id])
    }

    pub(crate) fn ty(self) -> ElementType {
        self.slot(|slot| slot.ty)
    }

    pub(crate) fn shape(self) -> Shape {
        self.slot(|slot| slot.shape)
    }

    pub(crate) fn rank(self) -> usize {
        self.shape().len()
    }

    pub(crate) fn numel(self) -> usize {
        self.shape().numel()
    }

    pub(crate) fn size(self, axis: usize) -> usize {
        self.shape().get(axis).copied().unwrap_or_else(|| {
            self.fail(format!("the shape {} has no dimension {axis}", self.shape()));
            1
        })
    }

    /// Its sizes, if it has just that many.
    pub(crate) fn sizes<const N: usize>(self) -> Result<[usize; N], String> {
        let shape = self.shape();
        shape[..].try_into().map_err(|_| format!("it takes {N} dimensions, not the shape {shape}"))
    }

    /// `axis` as a position among its dimensions, where -1 is the last.
    pub(crate) fn axis(self, axis: i64) -> Result<usize, String> {
        Ok(shapes::axis(&self.shape(), axis)?)
    }

    /// Its elements, if they are known on the host.
    pub(crate) fn host(self) -> Option<Array> {
        self.slot(|slot| slot.host().cloned())
    }

    pub(crate) fn is_on_host(self) -> bool {
        self.slot(|slot| slot.host().is_some())
    }

    /// How many of its elements are not zero, if an earlier node has read that.
    pub(crate) fn nonzeros(self) -> Option<usize> {
        self.slot(|slot| slot.nonzeros)
    }

    pub(crate) fn note_nonzeros(self, count: usize) {
        self.builder.slots.borrow_mut()[self.id].nonzeros = Some(count);
    }

    fn fail(self, reason: impl Into<String>) -> Self {
        self.builder.fail(reason.into())
    }

    fn kind(self) -> Option<Kind> {
        self.slot(|slot| if let Source::Step(step) = &slot.source { Some(step.kind) } else { None })
    }

    /// The first operand of the step that gives it, if that is of this kind.
    fn operand_of(self, kind: Kind) -> Option<Self> {
        self.slot(|slot| match &slot.source {
            Source::Step(step) if step.kind == kind => Some(self.builder.value(step.operands[0])),
            _ => None,
        })
    }

    /// A step on this value alone, which keeps its type.
    pub(crate) fn then(
        self,
        kind: Kind,
        sizes: &[usize],
        record: impl for<'s> Fn(Temp<'s>) -> Temp<'s> + Send + Sync + 'static,
    ) -> Self {
        self.builder.step(kind, (self.ty(), sizes), &[self], move |_, x| record(x[0]))
    }

    /// A number of its own type.
    pub(crate) fn like(self, number: impl Into<Number>) -> Self {
        self.builder.array(self.ty(), &[], [number])
    }
}
