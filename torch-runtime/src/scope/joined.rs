//! Owned results that keep their gradients, for a library whose `Tensor` API may be called inside a scope.
//!
//! An inner scope takes its nodes with it when it ends. So this records into the scope that is already open, and each
//! result remembers its view. While that scope is open, lifting the result gives the view back.

use super::stack::{Handle, ScopeId, Stack, is_open, with_stack};
use super::value::Value;
use crate::device::Device;
use crate::tensor::{Escape, Scope, Temp, Tensor};

/// Runs `record` in the innermost scope, and escapes its results without cutting their gradients. `None` if a scope
/// on `device` would not join one that the user wrote.
#[track_caller]
pub fn in_open_scope(
    device: &Device,
    record: impl for<'s> FnOnce(Scope<'s>) -> Vec<Temp<'s>>,
) -> Option<Vec<Tensor>> {
    let (scope, recording) = with_stack(|stack| stack.scope_to_join(device))?;
    let mut results = Vec::new();
    for temp in record(Scope::new(scope)) {
        let tensor = temp.escape();
        tensor.0.joined.get_or_init(|| (recording, temp.handle));
        results.push(tensor);
    }
    Some(results)
}

impl Stack {
    /// The view that `value` was escaped from by [`in_open_scope`], if `scope` can still use it.
    pub(super) fn rejoined(&self, scope: ScopeId, value: &Value) -> Option<Handle> {
        let &(recording, handle) = value.joined.get()?;
        let is_here = self.recordings[self.position(scope)].id == recording;
        (is_here && is_open(&self.scopes, handle.scope)).then_some(Handle { scope, ..handle })
    }
}
