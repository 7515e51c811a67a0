//! The aids to debugging of one device.

use std::sync::{Arc, Mutex};

use super::span::KeepSpans;
use super::watched::WatchList;
use crate::gpu::DeviceOptions;

pub(crate) struct Debugging {
    /// Set if its work has labels for the GPU's tools.
    labels: Option<KeepSpans>,
    pub(crate) checks_finite: bool,
    pub(crate) watched: Arc<Mutex<WatchList>>,
}

impl Debugging {
    pub(crate) fn new(options: &DeviceOptions) -> Self {
        Self {
            labels: options.labels.then(KeepSpans::new),
            checks_finite: options.check_finite,
            watched: Arc::default(),
        }
    }

    #[inline]
    pub(crate) fn has_labels(&self) -> bool {
        self.labels.is_some()
    }
}
