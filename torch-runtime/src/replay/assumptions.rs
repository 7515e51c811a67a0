//! What a capture has taken from the host, and would get wrong if that changed: a mode, whether a
//! parameter learns, a plain tensor's contents, a kernel's source.

use std::any::Any;
use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::gpu::is_capturing;

/// One thing that has to be as it was for a replay to do what the plain call would.
pub(crate) struct Assumption {
    /// Says what has changed, if anything has.
    check: Box<dyn Fn() -> Option<String> + Send + Sync>,
    /// Whether it matters only to a capture that computes gradients.
    is_for_gradients: bool,
}

impl Assumption {
    pub(crate) fn new(check: impl Fn() -> Option<String> + Send + Sync + 'static) -> Self {
        Self { check: Box::new(check), is_for_gradients: false }
    }

    pub(crate) fn for_gradients(self) -> Self {
        Self { is_for_gradients: true, ..self }
    }

    pub(crate) fn broken(&self) -> Option<String> {
        (self.check)()
    }
}

#[derive(Default)]
struct Collected {
    assumptions: Vec<Assumption>,
    /// What the function has used, by its address. One that it has set is kept here, so that
    /// nothing else gets that address.
    used: FxHashMap<usize, Option<Box<dyn Any>>>,
}

thread_local! {
    static COLLECTED: RefCell<Collected> = RefCell::default();
}

/// Notes that this thread's capture, if it is in one, has read what lies at `address`. The assumption
/// must keep that alive.
#[inline]
pub(crate) fn assume(address: usize, make: impl FnOnce() -> Assumption) {
    if is_capturing() && !COLLECTED.with_borrow(|it| it.used.contains_key(&address)) {
        let assumption = make();
        COLLECTED.with_borrow_mut(|it| {
            it.used.insert(address, None);
            it.assumptions.push(assumption);
        });
    }
}

/// Notes that this thread's capture, if it is in one, has set `owner`'s value, which lies at `address`.
pub(crate) fn decide(address: usize, owner: impl Any) {
    if is_capturing() {
        drop(COLLECTED.with_borrow_mut(|it| it.used.insert(address, Some(Box::new(owner)))));
    }
}

/// Whether the capture's own function has set what lies at `address`.
pub(crate) fn is_decided(address: usize) -> bool {
    COLLECTED.with_borrow(|it| it.used.get(&address).is_some_and(Option::is_some))
}

/// Ends the collection, and gives those that matter to a capture that `has_gradients` or has none.
pub(crate) fn take(has_gradients: bool) -> Vec<Assumption> {
    let mut assumptions = COLLECTED.take().assumptions;
    assumptions.retain(|it| has_gradients || !it.is_for_gradients);
    assumptions
}
