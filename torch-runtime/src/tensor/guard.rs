//! The guard that is a scope: it opens one, and runs it when it is dropped.

use std::cell::Cell;
use std::marker::PhantomData;

use super::expansion::ByteCount;
use super::{Escape, Scope};
use crate::device::{Device, Override};
use crate::diagnostics::ScopeInfo;
use crate::diagnostics::span::Inside;
use crate::error::{Result, or_panic};
use crate::replay::Limit;
use crate::scope::{Entry, Exit, ScopeId, with_stack};

/// The options of a scope.
#[derive(Default)]
pub struct Options {
    budget: Option<Limit>,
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
    pub fn budget(self, bytes: impl ByteCount) -> Self {
        Self { budget: Some(Limit::Budget(bytes.bytes())), ..self }
    }

    /// `fit = BYTES`.
    #[must_use]
    pub fn fit(self, bytes: impl ByteCount) -> Self {
        Self { budget: Some(Limit::Fit(bytes.bytes())), ..self }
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
    /// Set if it is a debug group.
    _group: Option<Inside>,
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
    pub(crate) fn for_op(device: Device) -> Self {
        Self::new(Entry { device, info: None, budget: None, alone: false }, None)
    }

    /// Opens the scope around the function of a job or a capture, which the scopes in that join.
    pub(crate) fn for_job(device: Device) -> Self {
        Self::new(Entry { device, info: None, budget: None, alone: true }, None)
    }

    fn new(entry: Entry, default: Option<Override>) -> Self {
        Self {
            info: entry.info,
            _group: entry.info.filter(|_| entry.device.debugging().has_labels()).map(Inside::scope),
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
    pub(crate) fn any_scope<'s>(&self) -> Scope<'s> {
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
    pub fn finish_result<T, E>(
        &self,
        convert: fn(crate::Error) -> E,
        result: Result<T, E>,
    ) -> Result<T, E> {
        let outcome = self.close(Exit::Normal).map_err(convert);
        result.and_then(|value| outcome.map(|()| value))
    }

    /// Ends the scope of one op.
    #[track_caller]
    pub(crate) fn finish_op<T: Escape>(&self, result: T) -> T::Owned {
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
            panic!("{error}\n(in {name} at {file}:{line})");
        }
    }
}
