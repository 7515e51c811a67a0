//! The handles that live inside a scope.

use std::fmt;
use std::marker::PhantomData;

use smallvec::SmallVec;
use torch_shaders::DType;

use super::operand::{Arg, Operand};
use super::{Tensor, misuse};
use crate::device::Device;
use crate::scope::{Call, Handle, ScopeId, View, ViewId, with_stack};
use crate::shape::Shape;
use torch_plan::Layout;
use torch_plan::Prim;
use torch_plan::prims;

/// Ties a handle to a scope and to its thread: covariant in `'s`, and neither `Send` nor `Sync`.
type Within<'s> = (PhantomData<&'s ()>, [*const TempWithoutEscape; 0]);

/// The compiler prints this name when a `Temp` is sent to another thread.
enum TempWithoutEscape {}

/// An intermediate value of a scope.
///
/// `'s` is the scope, so the borrow checker proves that a `Temp` does not outlive it. That makes it
/// a plain `Copy` index with nothing to free. Its ops only record; the scope runs them when it ends,
/// and keeps nothing but what `escape!` has turned into a [`Tensor`].
///
/// An op on `Temp`s of two nested scopes gives one of the inner scope.
///
/// ```
/// use torch::prelude::*;
///
/// fn swish(x: Temp) -> Temp {
///     x * x.sigmoid() // no clone, and no `?`
/// }
///
/// let x = torch::zeros([3]);
/// let y: Tensor = scope!(<x> { escape!(swish(x) + 1) });
/// assert_eq!(y.to_vec::<f32>(), [1.0; 3]);
/// ```
#[derive(Clone, Copy)]
pub struct Temp<'s> {
    pub(crate) handle: Handle,
    _within: Within<'s>,
}

/// An open scope. A helper gets one from [`Temp::scope`], to lift tensors and create values.
#[derive(Clone, Copy)]
pub struct Scope<'s> {
    pub(crate) id: ScopeId,
    _within: Within<'s>,
}

impl<'s> Temp<'s> {
    pub(crate) fn new(handle: Handle) -> Self {
        Self { handle, _within: (PhantomData, []) }
    }

    /// The scope that this belongs to.
    pub fn scope(self) -> Scope<'s> {
        Scope::new(self.handle.scope)
    }

    /// The sizes of its dimensions.
    pub fn shape(self) -> Shape {
        with_stack(|stack| stack.view(self.handle).layout.shape)
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        with_stack(|stack| stack.view(self.handle).dtype)
    }

    /// The device that it is on.
    pub fn device(self) -> Device {
        self.scope().device()
    }

    pub(crate) fn describe(self) -> (Shape, DType) {
        with_stack(|stack| {
            let view = stack.view(self.handle);
            (view.layout.shape, view.dtype)
        })
    }

    pub(crate) fn layout(self) -> Layout {
        with_stack(|stack| stack.view(self.handle).layout)
    }

    pub(crate) fn relayout(self, layout: Layout) -> Self {
        Self::new(with_stack(|stack| stack.relayout(self.handle, layout)))
    }

    /// Broadcasts it to a shape that it is known to fit.
    pub(crate) fn broadcast_to(self, shape: Shape) -> Self {
        Self::new(with_stack(|stack| {
            let layout = stack.view(self.handle).layout.expand(shape).expect("it fits");
            stack.relayout(self.handle, layout)
        }))
    }

    /// Whether it shows all of a node's memory, in order.
    pub(crate) fn is_whole(self) -> bool {
        with_stack(|stack| stack.is_whole(self.handle))
    }

    /// The same value, which is expected to stay as it is from call to call.
    pub(crate) fn as_weight(self) -> Self {
        with_stack(|stack| stack.mark_weight(self.handle));
        self
    }

    /// The same values in a node that has memory, for ops that read their operands from there.
    pub(crate) fn in_memory(self) -> Self {
        Self::new(with_stack(|stack| stack.in_memory(self.handle)))
    }
}

impl<'s> Scope<'s> {
    pub(crate) fn new(id: ScopeId) -> Self {
        Self { id, _within: (PhantomData, []) }
    }

    /// The device that it runs on.
    pub fn device(self) -> Device {
        with_stack(|stack| stack.device(self.id).clone())
    }

    /// Brings a tensor into the scope, as `lift!` does. A number becomes a 0-dimensional value.
    #[track_caller]
    pub fn lift(self, operand: impl Operand<'s>) -> Temp<'s> {
        let _call = Call::enter("lift");
        let arg = operand.arg();
        self.innermost(&[arg]).bring(arg)
    }

    /// The innermost among this scope and those of `args`.
    pub(crate) fn innermost(self, args: &[Arg]) -> Self {
        let scopes = args.iter().filter_map(|arg| match arg {
            Arg::Temp(temp) => Some(temp.handle.scope),
            _ => None,
        });
        Self::new(scopes.fold(self.id, |a, b| if b.depth > a.depth { b } else { a }))
    }

    /// Makes `arg`, which belongs to no scope further in, a value of this scope.
    #[track_caller]
    pub(crate) fn bring(self, arg: Arg) -> Temp<'s> {
        match arg {
            Arg::Temp(temp) if temp.handle.scope == self.id => Temp::new(temp.handle),
            Arg::Temp(temp) if self.is_on(&temp.device()) => {
                Temp::new(with_stack(|stack| stack.adopt(self.id, temp.handle)))
            }
            Arg::Temp(temp) => self.bring_from(&temp.device(), temp.describe()),
            Arg::Tensor(tensor @ Tensor(value, _)) if self.is_on(&value.device) => {
                tensor.use_contents();
                Temp::new(with_stack(|stack| stack.lift(self.id, value)))
            }
            Arg::Tensor(Tensor(value, _)) => {
                self.bring_from(&value.device, (value.shape, value.dtype))
            }
            Arg::Param(param) => param.leaf_in(self),
            Arg::Number(number) => self.constant(number, number.dtype(), Shape::default()),
        }
    }

    fn is_on(self, device: &Device) -> bool {
        with_stack(|stack| stack.device(self.id) == device)
    }

    /// Meets a value of another device. That is a bug, unless one of the two has failed: a program
    /// that has recovered from a loss may well still hold old tensors. Then the scope fails.
    #[track_caller]
    fn bring_from(self, other: &Device, (shape, dtype): (Shape, DType)) -> Temp<'s> {
        let own = self.device();
        let Err(error) = other.check().and_then(|()| own.check()) else {
            misuse!("a tensor on {other:?} cannot be used in a scope or op on {own:?}");
        };
        with_stack(|stack| stack.fail(self.id, error));
        self.record(prims::Constant::ZERO, dtype, shape, &[])
    }

    /// Records a primitive on values of this scope.
    pub(crate) fn record(
        self,
        prim: impl Into<Prim>,
        dtype: DType,
        shape: Shape,
        operands: &[Temp],
    ) -> Temp<'s> {
        debug_assert!(operands.iter().all(|operand| operand.handle.scope == self.id));
        // This loop is much quicker than `collect`, and every op comes through here.
        let mut views = SmallVec::<[ViewId; 8]>::new();
        for operand in operands {
            views.push(operand.handle.view);
        }
        Temp::new(with_stack(|stack| stack.push(self.id, prim.into(), dtype, shape, &views)))
    }
}

impl fmt::Debug for Temp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let View { layout, dtype, .. } = with_stack(|stack| *stack.view(self.handle));
        f.debug_struct("Temp").field("shape", &layout.shape).field("dtype", &dtype).finish()
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("depth", &self.id.depth).finish_non_exhaustive()
    }
}
