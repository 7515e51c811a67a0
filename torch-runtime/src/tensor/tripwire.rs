//! Tells a capture that a plain tensor which it holds has been assigned to.

use std::panic::Location;
use std::sync::{Arc, OnceLock};

use super::Tensor;
use crate::gpu::is_capturing;
use crate::replay::assumptions::{Assumption, assume};

/// Where the tensor was assigned to, once it has been.
type Assigned = Arc<OnceLock<&'static Location<'static>>>;

/// Part of each handle of a tensor. Clones that share their data are assigned to separately, so each
/// has a tripwire of its own.
#[derive(Default)]
pub(crate) struct Tripwire(OnceLock<Assigned>);

impl Tensor {
    /// Notes that this thread's capture, if it is in one, holds the contents as they are now.
    #[inline]
    pub(crate) fn use_contents(&self) {
        if is_capturing() && self.0.outcome().is_some_and(|it| it.is_ok_and(|it| !it.is_stand_in()))
        {
            self.1.start();
        }
    }
}

impl Tripwire {
    fn start(&self) {
        let assigned = self.0.get_or_init(Assigned::default).clone();
        assume(Arc::as_ptr(&assigned) as usize, || {
            Assumption::new(move || {
                assigned.get().map(|location| {
                    format!(
                        "a tensor that it uses was assigned to at {location} since it was captured; \
                         make that an input, or keep it in a `Param::buffer`"
                    )
                })
            })
        });
    }

    /// Notes that the contents have changed. Inside a capture, its own runs make the change.
    #[track_caller]
    pub(crate) fn assigned(&mut self) {
        if let Some(assigned) = self.0.take().filter(|_| !is_capturing()) {
            let _ = assigned.set(Location::caller());
        }
    }
}

/// A capture's function that clones a tensor uses it: a plain call would clone what it holds by then.
impl Clone for Tensor {
    fn clone(&self) -> Self {
        self.use_contents();
        Self::of(self.0.clone())
    }
}
