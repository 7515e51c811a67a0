//! Lowers a user's kernel: its operands are its bindings, in order.

use super::{Code, Context, Launch, Place, Step};

pub(super) fn lower(cx: Context, grid: [u32; 3]) -> Step {
    let node = cx.group.anchor;
    let places = cx.trace.node(node).operands.iter().map(|edge| {
        Place::Slot(cx.schedule.slot_of[edge.node as usize].expect("what is bound has a slot"))
    });
    Step::from(Launch {
        kernel: Code::Custom { shader: cx.trace.invocation(node).shader.clone(), node, grid },
        places: places.collect(),
        workgroups: grid.into_iter().fold(1, u32::saturating_mul),
        args: Vec::new(),
        patches: Vec::new(),
    })
}
