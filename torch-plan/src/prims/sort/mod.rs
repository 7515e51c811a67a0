//! The passes of a stable merge sort. Each is a node, so that the arena holds what lies between them.
//!
//! The passes hand on two matrices of words: keys whose rising order is the one that is wanted, and the position that
//! each came from. Rows are padded to whole quads, with keys and positions that come last.

use torch_shaders::{THREADS, Template, Vars, Width, register_type, wgsl};

use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Step, params};

/// Operands: the elements, or the keys and positions of an earlier pass. Then memory for its positions and,
/// unless it is the last pass, for its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sort {
    pass: Pass,
    pub(crate) rows: u32,
    /// The length of the rows that the pass reads, and of those that it writes.
    len: u32,
    pub pitch: u32,
    /// In the first pass: whether the order is descending.
    first: Option<bool>,
    pub is_last: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pass {
    /// Sorts each `span` elements in workgroup memory, and writes the first `keep` of them.
    Spans { span: u32, keep: u32 },
    /// Merges neighbouring runs of this length.
    Merge { run: u32 },
}

/// As many keys and positions as fill 16 KiB of workgroup memory.
const TILE: u32 = 8 * THREADS;

impl Sort {
    /// The passes that put the first `count` of each row's `len` elements in order. No size is 0.
    pub fn passes([rows, len, count]: [u32; 3], descending: bool) -> impl Iterator<Item = Self> {
        let count = count.next_multiple_of(4);
        let spans = move |len: u32, first| {
            let span = len.min(TILE).next_power_of_two().max(4);
            let is_last = len <= span;
            // Where few are wanted, only the best of each span go on, as in a tournament.
            let (keep, pitch) = match is_last || 4 * count <= span {
                true => (count, count * len.div_ceil(span)),
                false => (span, len.next_multiple_of(4)),
            };
            Self { pass: Pass::Spans { span, keep }, rows, len, pitch, first, is_last }
        };
        std::iter::successors(Some(spans(len, Some(descending))), move |before| {
            let (len, first) = (before.pitch, None);
            let run = match before.pass {
                _ if before.is_last => return None,
                Pass::Spans { span, keep } if keep < span => return Some(spans(len, first)),
                Pass::Spans { span, .. } => span,
                Pass::Merge { run } => 2 * run,
            };
            let is_last = len - run <= run;
            let pitch = if is_last { count } else { len };
            Some(Self { pass: Pass::Merge { run }, rows, len, pitch, first, is_last })
        })
    }
}

impl Primitive for Sort {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        (0..node.operands()).for_each(|_| node.whole());
        ((), *self)
    }

    fn class((): ()) -> Class {
        Class::Opaque
    }

    /// A comparison counts as one operation.
    fn flops(node: Instance<Self>) -> u64 {
        let Self { pass, rows, len, pitch, .. } = node.sizes;
        let (elements, each) = match pass {
            Pass::Spans { span, .. } => (len, span.ilog2() * (span.ilog2() + 1) / 4),
            Pass::Merge { run } => (pitch, 1 + run.ilog2() / 4),
        };
        u64::from(rows) * u64::from(elements) * u64::from(each)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let Self { pass, rows, len, pitch, first, is_last } = node.sizes;
        let mut builder = Builder::new(cx);
        let operands = node.trace.node(node.id).operands.iter();
        let bound: Vec<_> = operands.map(|edge| builder.bind_node(edge.node)).collect();
        let (inputs, results) = bound.split_at(if first.is_some() { 1 } else { 2 });
        let vars = Vars::default()
            .set_each(["KEYS", "POSITIONS"], [inputs[0], inputs[inputs.len() - 1]])
            .set_each(["NEW_POSITIONS", "NEW_KEYS"], [results[0], results[results.len() - 1]])
            .set_each(["IS_FIRST", "GIVES_KEYS"], [first.is_some(), !is_last]);
        builder.start_program(cx.group, Width::Scalar);
        let launch = match pass {
            Pass::Spans { span, keep } => {
                let vars = vars
                    .set("T", register_type(node.trace.node(node.operand(0)).dtype))
                    .set("THREADS", TILE / 16)
                    .set("IS_TIGHT", cx.target.workgroup_bytes() < 8 * TILE);
                let template = Template::new(wgsl::sort::SPANS, vars)
                    .with_quads(results)
                    .with_quads(if first.is_some() { &[] } else { inputs });
                let flip = if first == Some(true) { u32::MAX } else { 0 };
                let workgroups = (rows * len.div_ceil(span)).div_ceil(TILE / span);
                let params = params![rows, len, pitch, span, keep, flip];
                builder.finish_template(template, &params, workgroups)
            }
            Pass::Merge { run } => builder.finish_template(
                Template::new(wgsl::sort::MERGE, vars).with_quads(results),
                &params![rows, len, pitch, run],
                (rows * (pitch / 4)).div_ceil(THREADS),
            ),
        };
        Ok(launch?.into())
    }
}
