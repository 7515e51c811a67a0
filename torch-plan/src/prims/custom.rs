//! A user's kernel.

use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Context, Launch, Step};

/// A call of a user's kernel. The operands are its bindings: whole values to read, and an `Empty` or a `Claim` for each
/// that it writes. Its run-time values are its arguments. One more operand makes the call indirect: it holds the grid,
/// and the call's own is then the largest that it can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Custom {
    /// The call's position among the [`Invocations`](crate::Invocations).
    pub call: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dispatch {
    /// A position among the trace's shaders.
    shader: u32,
    grid: [u32; 3],
}

impl Primitive for Custom {
    /// The shader's id.
    type Structure = u64;
    type Sizes = Dispatch;

    fn describe(&self, node: &mut Describer) -> (u64, Dispatch) {
        let call = node.invocations.get(self.call);
        (0..node.operands()).for_each(|_| node.whole());
        node.values(call.args);
        (call.shader.id, Dispatch { shader: node.keep(call.shader), grid: call.grid })
    }

    fn class(_: u64) -> Class {
        Class::Opaque
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let Dispatch { shader, grid } = node.sizes;
        Ok(Launch::custom(cx, node.trace.shaders[shader as usize].clone(), grid).into())
    }
}
