//! What the GPU's tools show of a run, on a device that has [labels](crate::DeviceOptions::labels).

use crate::util::Instant;

pub(crate) struct RunLabels {
    /// The outermost scope, if the user wrote it.
    pub(crate) scope: Option<String>,
    pub(crate) steps: Vec<StepLabels>,
}

pub(crate) struct StepLabels {
    /// The outermost first.
    pub(crate) groups: Vec<DebugGroup>,
    /// The name of the group around each of its dispatches.
    pub(crate) kernel: String,
    /// Its line, and the values that it stores.
    pub(crate) marker: String,
}

/// A scope, a span or a label. Neighbouring steps share those that are equal.
#[derive(Clone, PartialEq)]
pub(crate) struct DebugGroup {
    pub(crate) name: String,
    /// This tells two calls of one function apart.
    pub(crate) opened: Option<Instant>,
}

impl RunLabels {
    /// The label of a compute pass that this run begins. If the pass `is_shared`, later runs go on in it.
    pub(super) fn pass(&self, is_shared: bool) -> String {
        match self.scope.as_ref().filter(|_| !is_shared) {
            Some(scope) => format!("torch-scope: {scope}"),
            None => "torch-scope".to_owned(),
        }
    }
}

impl StepLabels {
    /// The label of its render pass, which has no other work to share groups with.
    pub(super) fn render_pass(&self) -> String {
        let names = self.groups.iter().map(|group| &*group.name).chain([&*self.kernel]);
        format!("torch-scope: {}", names.collect::<Vec<_>>().join(" > "))
    }
}
