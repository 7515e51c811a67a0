//! A plan as text, with a line for each rule that fired, each step, and each of its nodes.
//!
//! ```text
//! step 0: matmul 32x32x32-threads8x8x2 in 8 workgroups
//!     %3 = Matmul f32[4096] %0~ %1~
//!     %4 = Add f32[4096] %3 %2~ -> arena 0
//! ```
//! A `~` marks a strided view, and a `^` a value that is spread over its row. A launch that is `(kept)` depends only on
//! weights and constants, and is left out while those stay as they are.

use std::fmt::Write as _;

use torch_shaders::Body;

use crate::ir::{Link, NodeId, Trace};
use crate::lower::{Code, Launch, Place};
use crate::prims::Op;
use crate::{Home, Plan};

impl Plan {
    pub fn display(&self, trace: &Trace) -> String {
        let mut text = format!(
            "an arena of {} bytes, and {} of outputs\n",
            self.arena.bytes(),
            self.output_bytes
        );
        for (name, changes) in &trace.rules {
            let _ = writeln!(text, "rule {name}: {changes} changed");
        }
        for (at, (group, step)) in self.schedule.groups.iter().zip(&self.steps).enumerate() {
            let kept = |position| {
                if self.derivations.of_launch(at, position).is_some() { " (kept)" } else { "" }
            };
            let launches: Vec<_> = (0..)
                .zip(&step.launches)
                .map(|(position, it)| launch(it) + kept(position))
                .collect();
            let _ = writeln!(text, "step {at}: {}", launches.join(", then "));
            group.nodes.iter().for_each(|&id| _ = writeln!(text, "    {}", self.node(trace, id)));
        }
        text
    }

    fn node(&self, trace: &Trace, id: NodeId) -> String {
        let (node, schedule) = (trace.node(id), &self.schedule);
        let name = match node.op {
            Op::Map(op) => format!("{op:?}"),
            Op::Reduce((op, _)) => format!("{op:?}"),
            op => op.name().to_owned(),
        };
        let mut line =
            format!("%{id} = {name} {}[{}]", node.dtype, trace.geometry.extent(id).numel);
        for edge in &node.operands {
            let view = match edge.link {
                Link::Same => "",
                Link::Spread(_) => "^",
                Link::Range | Link::Partner | Link::Half { .. } | Link::Strided => "~",
            };
            let _ = write!(line, " %{}{view}", edge.node);
        }
        let _ = match schedule.slot_of[id as usize]
            .map(|slot| (slot, schedule.slots[slot as usize].home))
        {
            None => Ok(()),
            Some((_, Home::Input(at))) => write!(line, " -> input {at}"),
            Some((_, Home::Output)) => write!(line, " -> output"),
            Some((slot, Home::Arena)) => {
                write!(line, " -> arena {}", self.spot(0, Place::Slot(slot)).0.offset)
            }
        };
        if let Some(why) = schedule.why_not_in_place(id) {
            let _ = write!(line, ", not in place: {why}");
        }
        line
    }
}

fn launch(launch: &Launch) -> String {
    let kernel = match &launch.kernel {
        Code::Custom { shader, .. } => format!("{:?}", shader.name),
        Code::Generated(kernel) => match &kernel.body {
            Body::Map(parts) => format!("map of {}", parts.len()),
            Body::Draw(_) => "texels".to_owned(),
            Body::Rows(_) => "rows".to_owned(),
            Body::Matmul { tile, .. } => format!("matmul {tile}"),
            Body::Partials(_) => "partial sums".to_owned(),
            Body::Matvec(_) => "matvec".to_owned(),
            Body::Attention(attention) => format!("attention {}", attention.form),
            Body::Bundle(parts) if matches!(parts[0].kernel.body, Body::HeldRow(_)) => {
                format!("a row in registers by {} weights in packets", parts.len())
            }
            Body::Bundle(parts) => format!("{} kernels", parts.len()),
            Body::Linear(_) => "rows by a weight in packets".to_owned(),
            Body::HeldRow(_) => "a row in registers by a weight in packets".to_owned(),
            Body::CooperativeLinear(_) => "a product of few rows on matrix units".to_owned(),
            Body::Template(_) => "a kernel of its own".to_owned(),
        },
    };
    let at_most = if launch.live_grid.is_some() { "at most " } else { "" };
    format!("{kernel} in {at_most}{} workgroups", launch.workgroups)
}
