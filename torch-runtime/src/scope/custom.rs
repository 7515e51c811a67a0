//! Records a node with several results: one node for its kernel, and right after it one for each
//! tensor that it writes.

use std::sync::Arc;

use smallvec::SmallVec;
use torch_shaders::DType;

use super::recording::{Recording, View, ViewId};
use super::stack::{Handle, ScopeId, Stack};
use crate::error::Error;
use crate::shape::Shape;
use torch_plan::prims::{Claim, Custom, Empty, ResultOf};
use torch_plan::{Invocation, Prim};

/// What is behind one binding of a user's kernel. None of them is empty.
#[derive(Clone, Copy)]
pub(crate) enum Bound {
    Read(Handle),
    /// A value whose result starts as its contents.
    Update(Handle),
    /// A result that starts with no contents.
    New(DType, Shape),
    /// A texture or a sampler, and whether the kernel may write it.
    Resource(Handle, bool),
}

impl Stack {
    /// Records a user's kernel on values of `scope`, and gives the result of each binding that has one.
    pub(crate) fn dispatch(
        &mut self,
        scope: ScopeId,
        invocation: Invocation,
        bindings: &[Bound],
    ) -> SmallVec<[Option<Handle>; 8]> {
        let call = self.recording(scope).lists.invocations.push(invocation);
        self.push_with_results(scope, Custom { call }.into(), bindings)
    }

    /// Records a primitive of the class `Opaque`, and gives the result of each binding that has one.
    pub(crate) fn push_with_results(
        &mut self,
        scope: ScopeId,
        prim: Prim,
        bindings: &[Bound],
    ) -> SmallVec<[Option<Handle>; 8]> {
        let mut operands = SmallVec::<[ViewId; 8]>::new();
        for &bound in bindings {
            let memory = match bound {
                Bound::Read(value) => {
                    let (whole, recording) = (self.whole(value), self.recording(scope));
                    // Browsers refuse one range in two writable bindings, which all of ours are.
                    match operands.iter().any(|&other| recording.same_memory(other, whole.view)) {
                        true => self.copy(whole),
                        false => whole,
                    }
                }
                Bound::Resource(input, _) => input,
                Bound::Update(value) => self.claim(value, true),
                Bound::New(dtype, shape) => self.push(scope, Empty.into(), dtype, shape, &[]),
            };
            operands.push(memory.view);
        }
        // It has no value, but gradients flow only through floats.
        let dispatch = self.push(scope, prim, DType::F32, Shape::default(), &operands);

        let result = |(bound, &view): (&Bound, &ViewId)| {
            let View { dtype, layout, .. } = *self.view(Handle { scope, view });
            (!matches!(bound, Bound::Read(_) | Bound::Resource(_, false))).then(|| {
                let result =
                    self.push(scope, ResultOf.into(), dtype, layout.shape, &[view, dispatch.view]);
                if let Bound::Resource(..) = bound {
                    self.add_effect(result);
                }
                result
            })
        };
        bindings.iter().zip(&operands).map(result).collect()
    }

    /// Fails the recording of `scope`, which reports `error` at its exit.
    pub(crate) fn fail(&mut self, scope: ScopeId, error: Error) {
        self.recording(scope).fail(error);
    }
}

impl Recording {
    fn same_memory(&self, a: ViewId, b: ViewId) -> bool {
        let [a, b] = [a, b].map(|view| self.view(view).node);
        let blocks = self.node(a).stored.as_ref().zip(self.node(b).stored.as_ref());
        a == b || blocks.is_some_and(|(a, b)| Arc::ptr_eq(a, b))
    }

    /// Whether `new` is what users' kernels have made of `old` by updating it.
    pub(super) fn is_update_of(&self, mut new: ViewId, old: ViewId) -> bool {
        let copied = |view: ViewId| {
            let pending = |view: ViewId| {
                Some(self.node(self.view(view).node)).filter(|it| it.stored.is_none())
            };
            let update =
                pending(view).filter(|it| matches!(it.prim, Prim::ResultOf(_) | Prim::Write(_)))?;
            let memory =
                pending(update.operands[0]).filter(|it| it.prim == Claim { keep: true }.into())?;
            self.is_whole(view).then(|| memory.operands[0])
        };
        while let Some(before) = copied(new) {
            if self.same_memory(before, old) {
                return true;
            }
            new = before;
        }
        false
    }
}
