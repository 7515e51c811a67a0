//! Gives kernels a barrier that WGSL cannot spell: only a subgroup waits at it, and it orders workgroup memory.
//!
//! naga writes `subgroupBarrier()` with no memory semantics that Vulkan knows, which is invalid and orders nothing.
//! So kernels call `subgroup_barrier()`, whose body is a `workgroupBarrier()`, and that is narrowed here in naga's IR.

use super::naga::{Barrier, Module, Statement};

/// The function's name.
pub(crate) const SUBGROUP_BARRIER: &str = "subgroup_barrier";

/// Makes that function wait for its own subgroup alone.
pub(crate) fn narrow(module: &mut Module, is_for_metal: bool) {
    // For Metal, naga writes a barrier for each flag, and that of a subgroup orders workgroup memory.
    let narrowed =
        Barrier::SUB_GROUP | if is_for_metal { Barrier::empty() } else { Barrier::WORK_GROUP };
    for (_, function) in module.functions.iter_mut() {
        if function.name.as_deref() == Some(SUBGROUP_BARRIER) {
            for statement in function.body.iter_mut() {
                if let Statement::ControlBarrier(barrier) = statement {
                    *barrier = narrowed;
                }
            }
        }
    }
}
