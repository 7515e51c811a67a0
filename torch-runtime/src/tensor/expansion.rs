//! The run-time half of the macros: the guard that is a scope, and the traits behind their errors.

use std::cell::Cell;
use std::marker::PhantomData;

use super::operand::Arg;
use super::{Escape, Scope, Temp, Tensor};
use crate::device::{Device, Override};
use crate::error::{Result, or_panic};
use crate::scope::{Call, Entry, Exit, ScopeId, ScopeInfo, with_stack};

/// The options of a scope.
#[derive(Default)]
pub struct Options {
    budget: Option<u64>,
    device: Option<Device>,
}

impl Options {
    /// No budget, on the default device.
    #[must_use]
    pub fn new() -> Self {
        Self::default()
    }

    /// `budget = BYTES`. A negative one allows nothing.
    #[must_use]
    pub fn budget<T: TryInto<u64>>(self, bytes: T) -> Self {
        Self { budget: Some(bytes.try_into().unwrap_or(0)), ..self }
    }

    /// `device = EXPR`.
    #[must_use]
    pub fn device(self, device: &Device) -> Self {
        Self { device: Some(device.clone()), ..self }
    }
}

/// An open scope. `Temp`s borrow from it, and dropping it runs what they recorded.
pub struct Guard {
    id: ScopeId,
    info: Option<&'static ScopeInfo>,
    fallible: bool,
    open: Cell<bool>,
    /// A scope may be opened by a destructor, during a panic that is not its own.
    was_panicking: bool,
    _default: Option<Override>,
    not_send: PhantomData<*const ()>,
}

impl Guard {
    /// Opens a plain scope.
    #[track_caller]
    pub fn enter(info: &'static ScopeInfo, options: Options) -> Self {
        or_panic(Self::open(info, options, false))
    }

    /// Opens a `try` scope.
    pub fn try_enter(info: &'static ScopeInfo, options: Options) -> Result<Self> {
        Self::open(info, options, true)
    }

    fn open(
        info: &'static ScopeInfo,
        Options { budget, device }: Options,
        fallible: bool,
    ) -> Result<Self> {
        let default = device.as_ref().map(Device::make_default);
        let device = device.map_or_else(Device::current, Ok)?;
        Ok(Self::new(Entry { device, info: Some(info), budget, alone: fallible }, default))
    }

    /// Opens the scope of one op on owned tensors.
    pub(super) fn for_op(device: Device) -> Self {
        Self::new(Entry { device, info: None, budget: None, alone: false }, None)
    }

    fn new(entry: Entry, default: Option<Override>) -> Self {
        Self {
            info: entry.info,
            fallible: entry.alone,
            id: with_stack(|stack| stack.enter(entry)),
            open: Cell::new(true),
            was_panicking: std::thread::panicking(),
            _default: default,
            not_send: PhantomData,
        }
    }

    /// The scope, for as long as the guard is borrowed.
    pub fn scope(&self) -> Scope<'_> {
        Scope::new(self.id)
    }

    /// The scope with any lifetime, so that one op can take operands that outlive it.
    pub(super) fn any_scope<'s>(&self) -> Scope<'s> {
        Scope::new(self.id)
    }

    /// Ends a `try` scope whose body gave `value`.
    pub fn finish<T>(&self, value: T) -> Result<T> {
        self.close(Exit::Normal).map(|()| value)
    }

    /// Runs what a `try` scope has escaped so far, before a `return` leaves it.
    pub fn check(&self) -> Result<()> {
        with_stack(|stack| stack.flush_scope(self.id))
    }

    /// Ends a `try` function whose body gave `result`. Its own error comes before the scope's.
    pub fn finish_result<T, E: From<crate::Error>>(&self, result: Result<T, E>) -> Result<T, E> {
        let outcome = self.close(Exit::Normal);
        result.and_then(|value| Ok(outcome.map(|()| value)?))
    }

    /// Ends the scope of one op.
    #[track_caller]
    pub(super) fn finish_op<T: Escape>(&self, result: T) -> T::Owned {
        or_panic(self.finish(result.escape()))
    }

    fn close(&self, how: Exit) -> Result<()> {
        if !self.open.replace(false) {
            return Ok(());
        }
        let outcome = with_stack(|stack| stack.exit(self.id, how));
        assert!(
            outcome.is_some() || std::thread::panicking(),
            "scopes must end in the reverse of the order that they began"
        );
        outcome.unwrap_or(Ok(()))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let panicking = std::thread::panicking();
        let how = if panicking && !self.was_panicking { Exit::Unwinding } else { Exit::Normal };
        let (Err(error), Some(ScopeInfo { name, file, line, .. })) = (self.close(how), self.info)
        else {
            return;
        };
        // A `try` scope that is left by `?`, `break` or the like has no result to put the error
        // in. Its escapes carry it.
        if self.fallible || panicking {
            log::error!("{error} (in {name} at {file}:{line})");
        } else {
            panic!("{error} (in {name} at {file}:{line})");
        }
    }
}

/// What `lift!`, `scope!(<…>)` and a scoped function's parameters can bring into the scope `'s`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be lifted into a scope",
    label = "expected a `Tensor`",
    note = "only tensors need lifting; use any other value as it is"
)]
pub trait Lift<'s> {
    /// The tensor, as an operand.
    #[doc(hidden)]
    fn lifted(&self) -> Arg<'_>;

    /// Brings it into `scope`.
    #[track_caller]
    fn lift(&self, scope: Scope<'s>) -> Temp<'s> {
        let _call = Call::enter("lift");
        scope.innermost(&[self.lifted()]).bring(self.lifted())
    }
}

impl Lift<'_> for Tensor {
    fn lifted(&self) -> Arg<'_> {
        Arg::Tensor(self)
    }
}

#[diagnostic::do_not_recommend]
impl<'s, 'outer: 's> Lift<'s> for Temp<'outer> {
    fn lifted(&self) -> Arg<'_> {
        Arg::Temp(*self)
    }
}

macro_rules! lift_through {
    ($($pointer:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<'s, T: Lift<'s>> Lift<'s> for $pointer {
            fn lifted(&self) -> Arg<'_> {
                T::lifted(self)
            }
        }
    )*};
}

lift_through!(&T, &mut T, Box<T>, std::rc::Rc<T>, std::sync::Arc<T>);

/// Wraps a value that a scoped function returns as a `Tensor`, so that a `Temp` there gets an error
/// that names `escape!`, not a bare "mismatched types".
pub struct Leave<T>(pub T);

impl<T> Leave<T> {
    /// The value itself.
    #[inline]
    pub fn to<Declared>(self) -> Declared
    where
        T: Escaped<Declared>,
    {
        self.0.unchanged()
    }
}

/// Holds only where both types are the same.
#[diagnostic::on_unimplemented(
    message = "a scoped function cannot return `{Self}` as `{Declared}`; a `Temp` leaves its scope only through `escape!(…)`",
    label = "if this holds a `Temp`, write `escape!(…)` around it"
)]
pub trait Escaped<Declared> {
    fn unchanged(self) -> Declared;
}

#[diagnostic::do_not_recommend]
impl<T> Escaped<T> for T {
    #[inline]
    fn unchanged(self) -> T {
        self
    }
}

/// A value of any type, for a branch that only guides inference and is never taken.
pub fn never<T>() -> T {
    unreachable!()
}

/// Gives `value`, having evaluated the second argument after it.
#[inline]
pub fn first<T>(value: T, (): ()) -> T {
    value
}
