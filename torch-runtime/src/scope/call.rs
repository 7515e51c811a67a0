//! The op that the user called, which names all the primitives that it is composed of.

use std::cell::Cell;
use std::panic::Location;

use crate::diagnostics::{ScopeInfo, Site, label, non_finite, span};

#[derive(Clone, Copy)]
struct Current {
    op: &'static str,
    location: &'static Location<'static>,
    number: u32,
    allows_non_finite: bool,
}

thread_local! {
    static CURRENT: Cell<Option<Current>> = const { Cell::new(None) };
    static CALLS: Cell<u32> = const { Cell::new(0) };
}

/// Marks an op as running until it is dropped. Ops that it calls in turn leave the mark alone.
pub(crate) struct Call {
    outermost: bool,
}

impl Call {
    #[inline]
    #[track_caller]
    pub(crate) fn enter(op: &'static str) -> Self {
        let outermost = CURRENT.get().is_none();
        if outermost {
            let number = CALLS.replace(CALLS.get().wrapping_add(1));
            let (location, allows_non_finite) = (Location::caller(), non_finite::is_allowed());
            CURRENT.set(Some(Current { op, location, number, allows_non_finite }));
        }
        Self { outermost }
    }

    /// Runs the user's code from inside an op, so that the ops which it calls have their own lines.
    pub(crate) fn suspended<R>(f: impl FnOnce() -> R) -> R {
        struct Resume(Option<Current>);
        impl Drop for Resume {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _resume = Resume(CURRENT.take());
        f()
    }

    #[inline]
    fn current() -> Current {
        CURRENT.get().expect("nodes are recorded inside an op")
    }

    pub(super) fn is_running() -> bool {
        CURRENT.get().is_some()
    }

    /// Where the running op was called.
    pub(super) fn location() -> &'static Location<'static> {
        Self::current().location
    }

    /// The name of the running op, for messages.
    pub(crate) fn op() -> &'static str {
        Self::current().op
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if self.outermost {
            CURRENT.set(None);
        }
    }
}

impl Site {
    #[inline]
    pub(super) fn here(scope: Option<&'static ScopeInfo>) -> Self {
        let Current { op, location, number, allows_non_finite } = Call::current();
        let (label, span) = (label::current(), span::current());
        Self { op, location, call: number, scope, label, span, backward: false, allows_non_finite }
    }
}
