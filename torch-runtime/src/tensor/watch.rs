//! Looks at values without waiting for them, which works where a read cannot: in `record`, a job or a capture.

use std::panic::Location;
use std::sync::Arc;

use super::guard::Guard;
use super::{Temp, Tensor};
use crate::diagnostics::Watched;
use crate::error::Fault;
use crate::execute::Delivery;
use crate::scope::{Call, with_stack};
use crate::util::lock;

/// A larger tensor is thinned out to this many elements, so that watching a frame's images stays cheap.
const MAX_ELEMENTS: usize = 1 << 20;

impl Temp<'_> {
    /// Passes this value on, and has a copy of it sent to [`Device::watched`](crate::Device::watched) under `name`. Nothing
    /// waits, and the scope is not split. It works inside [`record`](crate::Device::record) and a [`job`](crate::job), and
    /// in each replay of a [`capture`](crate::capture).
    ///
    /// ```
    /// use torch::prelude::*;
    ///
    /// let x = torch::tensor(&[-1.0f32, 2.0], [2]);
    /// let _total = scope!(<x> { escape!(x.relu().watch("hidden").sum()) });
    /// torch::synchronize(); // A game asks in a later frame instead.
    /// assert_eq!(x.device().watched()[0].values(), [0.0, 2.0]);
    /// ```
    #[track_caller]
    pub fn watch(self, name: &str) -> Self {
        let (_call, (shape, dtype)) = (Call::enter("watch"), self.describe());
        let (sample, list) = (self.thinned(), self.device().debugging().watched.clone());
        let blank = Watched {
            name: name.into(),
            location: Location::caller(),
            shape,
            sampled_shape: sample.shape(),
            dtype,
            fault: None,
            number: 0,
            bytes: Arc::default(),
        };
        sample.deliver(move |bytes, fault| {
            let watched = Watched { bytes: bytes.into(), fault, ..blank.clone() };
            lock(&list).add(watched);
        });
        self
    }

    fn thinned(self) -> Self {
        let mut layout = self.layout();
        while layout.shape.numel() > MAX_ELEMENTS {
            let longest = (0..layout.shape.len()).max_by_key(|&axis| layout.shape[axis]);
            layout = layout.step(longest.unwrap_or(0), 2);
        }
        self.relayout(layout)
    }

    /// Has `receiver` called with this value's bytes, some time after each run of it.
    pub(super) fn deliver(self, receiver: impl Fn(&[u8], Option<Fault>) + Send + Sync + 'static) {
        let bytes = (self.numel() * self.dtype().size()) as u64;
        let (value, receiver) = (self.detach().handle, Arc::new(receiver));
        with_stack(|stack| stack.deliver(value, Delivery { bytes, receiver }));
    }
}

impl Tensor {
    /// As [`Temp::watch`], for the contents as they are now.
    #[track_caller]
    pub fn watch(&self, name: &str) -> &Self {
        let (_call, guard) = (Call::enter("watch"), Guard::for_op(self.device()));
        guard.scope().lift(self).watch(name);
        self
    }
}

impl Watched {
    /// The elements in row-major order. Truth values are 0 and 1.
    pub fn values(&self) -> Vec<f64> {
        super::display::numbers(&self.bytes, self.dtype)
    }
}
