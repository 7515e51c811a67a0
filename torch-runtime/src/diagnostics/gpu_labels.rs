//! Names a run's work for RenderDoc and its like, in the words of the profiler and of the arena tables.

use torch_plan::{NodeId, Plan, Shape, Trace};

use super::kernels::{Detail, describe};
use super::{ScopeInfo, Site};
use crate::execute::{DebugGroup, RunLabels, StepLabels};

/// The most values that a kernel's marker lists.
const LISTED: usize = 8;

/// The labels of `plan`, whose outermost scope is `root`. `origin` tells how a node was recorded.
pub(crate) fn of_run<'a>(
    plan: &Plan,
    trace: &Trace,
    root: Option<&ScopeInfo>,
    origin: impl Fn(NodeId) -> (&'a Site, Shape),
) -> RunLabels {
    let kernels = describe(plan, trace, Detail::Kernels, |id| origin(id).0);
    let kernels = kernels.into_iter().filter_map(|range| range.kernel);
    let steps = plan.schedule.groups.iter().zip(kernels).map(|(group, kernel)| {
        let stored = group.nodes.iter().filter(|&&id| plan.schedule.slot_of[id as usize].is_some());
        let value = |&id: &NodeId| {
            let (site, shape) = origin(id);
            let variable = site.scope.and_then(|scope| scope.variable_at(site.location));
            format!("{}: {}{shape}", variable.unwrap_or(site.op), trace.node(id).dtype)
        };
        let values: Vec<_> = stored.take(LISTED).map(value).collect();
        let (file, line) = (kernel.location.file(), kernel.location.line());
        StepLabels {
            groups: groups_around(origin(group.anchor).0),
            kernel: kernel.name,
            marker: format!("{file}:{line} writes {}", values.join(", ")),
        }
    });
    RunLabels { scope: root.map(ScopeInfo::title), steps: steps.collect() }
}

/// The scopes, spans and label around an op, the outermost first.
fn groups_around(site: &Site) -> Vec<DebugGroup> {
    let open = std::iter::successors(site.span.as_deref(), |span| span.outer.as_deref());
    let mut groups: Vec<_> =
        open.map(|it| DebugGroup { name: it.name.to_string(), opened: Some(it.start) }).collect();
    groups.reverse();
    // A function that is both `#[scoped]` and `#[profiled]` opens two of one name.
    groups.dedup_by(|inner, outer| inner.name == outer.name);
    // A replay opens no scopes, but its ops remember their innermost.
    let scope = site.scope.map(ScopeInfo::title);
    let scope = scope.filter(|title| groups.iter().all(|group| group.name != *title));
    let names = scope.into_iter().chain(site.label.as_deref().map(str::to_owned));
    groups.extend(names.map(|name| DebugGroup { name, opened: None }));
    groups
}
