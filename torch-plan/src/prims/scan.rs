//! Running sums, and the recurrence `y[t] = factor[t] * y[t - 1] + term[t]`.
//!
//! Long lines are cut into segments. One dispatch finds what each segment comes to, and a second scans
//! them all again from there. No workgroup waits for another, which WebGPU does not promise to allow.

use torch_shaders::{
    Binding, QuadLayout, Space, THREADS, Template, Vars, Width, register_type, wgsl,
};

use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer, ReduceShape};
use crate::lower::{Builder, Context, LARGE_WORK, Place, Step, params};

/// The neighbouring lines that a workgroup takes so as to read whole cache lines.
const ABREAST: u32 = 32;
/// A segment has this many rounds at least, to be worth the second dispatch.
const MIN_ROUNDS: u32 = 4;

/// Operands: the terms, and perhaps factors of the same shape and dtype. The scan runs along the columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scan(pub ReduceShape);

impl Primitive for Scan {
    type Structure = ();
    type Sizes = ReduceShape;

    fn describe(&self, node: &mut Describer) -> ((), ReduceShape) {
        for position in 0..node.operands() {
            node.in_memory(&[node.layout(position).merged()]);
        }
        ((), self.0)
    }

    fn class((): ()) -> Class {
        Class::EPILOGUE
    }

    fn flops(node: Instance<Self>) -> u64 {
        u64::from(node.numel()) * node.trace.node(node.id).operands.len() as u64
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let (ReduceShape { cols: len, inner, .. }, lines) = (node.sizes, node.sizes.rows());
        let most_lanes = THREADS / inner.min(ABREAST).next_power_of_two();
        let lanes = len.div_ceil(4).next_power_of_two().min(most_lanes);
        let apart = if inner > 1 { THREADS / lanes } else { 1 };
        let (blocks, rounds) = (lines.div_ceil(THREADS / lanes), len.div_ceil(4 * lanes));
        let wanted = match cx.pages() < cx.target.max_bindings {
            true => (rounds / MIN_ROUNDS).min(cx.target.profile.full_grid() / blocks).max(1),
            false => 1,
        };
        let segment = rounds.div_ceil(wanted) * 4 * lanes;
        let segments = len.div_ceil(segment);

        let last = node.trace.node(node.id).operands.len() - 1;
        let is_wide = inner == 1 && len.is_multiple_of(4) && node.numel() >= LARGE_WORK;
        let is_run = |at| node.trace.strides(node.id, at)[0].run() == QuadLayout::Contiguous;
        let loads_quads = is_wide && is_run(0) && is_run(last);
        let dtype = node.dtype().accumulator();
        let launch =
            |finishes: bool| {
                let mut builder = Builder::new(cx);
                let operands = [0, last].map(|at| builder.bind_node(node.operand(at)));
                let binding = Binding { dtype, space: Space::Pages(1) };
                let scratch = if segments > 1 { builder.bind(Place::Scratch, binding) } else { 0 };
                let vars = Vars::default()
                    .set_each(["TERMS", "FACTORS", "SCRATCH"], [operands[0], operands[1], scratch])
                    .set_each(
                        ["TERM_ADDRESS", "FACTOR_ADDRESS"],
                        [0, last].map(|at| builder.addresses(node.id, at, 0).wgsl("at")),
                    )
                    .set("T", register_type(dtype))
                    .set_each(["HAS_FACTORS", "LOADS_QUADS"], [last > 0, loads_quads])
                    .set("MEETS_EACH_ROUND", finishes || last > 0)
                    .set_each(["FINISHES", "IS_WIDE", "IS_CUT"], [finishes, is_wide, segments > 1]);
                let template = Template::new(wgsl::scan::SEGMENTS, vars)
                    .with_quads(if loads_quads { &operands } else { &[] });
                let width = if is_wide { Width::Quad } else { Width::Scalar };
                match finishes {
                    true => builder.add_program(cx.group, width),
                    false => builder.start_program(cx.group, width),
                }
                let params = params![lines, len, inner, lanes, apart, segments, segment];
                builder.finish_template(template, &params, blocks * segments)
            };
        if segments == 1 {
            return Ok(launch(true)?.in_bands(lines, THREADS / lanes, 1).into());
        }
        let scratch_bytes = 8 * u64::from(lines * segments);
        Ok(Step { launches: vec![launch(false)?, launch(true)?], scratch_bytes, trial: None })
    }
}
