//! The aids to debugging that a device was opened with.

use super::span::KeepSpans;
use crate::gpu::DeviceOptions;

pub(crate) struct Debugging {
    /// Set if its work has labels for the GPU's tools.
    labels: Option<KeepSpans>,
    pub(crate) checks_finite: bool,
}

impl Debugging {
    pub(crate) fn new(options: &DeviceOptions) -> Self {
        Self { labels: options.labels.then(KeepSpans::new), checks_finite: options.check_finite }
    }

    #[inline]
    pub(crate) fn has_labels(&self) -> bool {
        self.labels.is_some()
    }
}
