//! The forward and backward passes of narrow layers in one kernel, which keeps their activations and their gradients
//! out of memory.
//!
//! A first dispatch copies the weights and biases into scratch. In the second, each workgroup takes a share of the rows
//! through the whole [program](RowProgram), and leaves its part of each sum in scratch. The third adds those parts up,
//! in a fixed order.

mod program;
mod stages;
mod text;
mod variant;

use torch_shaders::{Binding, DType, Space, THREADS, Template, Vars, Width, wgsl};

use self::program::Padded;
pub(crate) use self::program::{RowProgram, RowSum, RowValue, Source};
use self::stages::Stages;
use self::text::Text;
use self::variant::Variant;
use super::{Instance, Primitive};
use crate::error::{PlanError, Result};
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Launch, Place, Step, params};
use crate::{FastPath, FastPaths, PORTABLE_WORKGROUP_BYTES, Target};

/// Operands: the matrices and numbers that its program names, an `Empty` for each of the program's results, and one for
/// all of its sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FusedTraining {
    /// Which of the trace's row programs belongs to this node.
    pub(crate) number: u32,
}

const SCRATCH: Binding = Binding { dtype: DType::F32, space: Space::Pages(1) };

impl FusedTraining {
    /// The widest value of a program.
    pub(crate) const MAX_WIDTH: usize = 64;

    /// Whether `target` has the workgroup memory and the registers for `program`, and would compile it soon enough.
    pub(crate) fn suits(program: &RowProgram, target: &Target) -> bool {
        /// The most values that all stages compute. Each is written out for every quad of a thread.
        const MAX_WORK: usize = 256;
        program.values.len() <= MAX_WORK && {
            let stages = Stages::of(program);
            stages.all.iter().map(|stage| stage.computes.len()).sum::<usize>() <= MAX_WORK
                && !Variant::ranked(program, &stages, target).is_empty()
        }
    }
}

fn program<'a>(node: Instance<'a, FusedTraining>) -> &'a RowProgram {
    &node.trace.geometry.row_programs[node.sizes.number as usize]
}

impl Primitive for FusedTraining {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        node.rest_shaped();
        ((), *self)
    }

    fn class((): ()) -> Class {
        Class::Opaque
    }

    fn flops(node: Instance<Self>) -> u64 {
        2 * u64::from(program(node).rows) * u64::from(program(node).multiplications())
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let (program, id) = (program(node), node.id);
        let (stages, shared, rows) = (Stages::of(program), program.shared(), program.rows);
        let ranked = Variant::ranked(program, &stages, cx.target);
        if ranked.is_empty() {
            // The rule has checked the device's own target, so this is one with a fast path taken away.
            let (needed, limit) =
                (16 * 32 * u64::from(stages.quads), cx.target.workgroup_bytes().into());
            return Err(PlanError::TooLarge { needed, limit });
        }
        let name = || {
            let widths: String = stages.all.iter().map(|it| format!("x{}", it.width)).collect();
            format!("training-{rows}{widths}")
        };
        let (variant, trial) = cx.choices.pick(name, &ranked);
        let [parts, share] = variant.division(rows, cx.target);

        let copies = shared.chunks(copies_at_once(node, cx, &shared));
        let mut launches: Vec<_> =
            copies.map(|some| copy(node, cx, some)).collect::<Result<_>>()?;

        let (mut builder, scratch) = start(cx);
        let is_large = variant.workgroup_bytes(&stages) > PORTABLE_WORKGROUP_BYTES;
        builder.takes(FastPaths::of([
            (FastPath::FusedTraining, true),
            (FastPath::LargeTiles, is_large),
        ]));
        let (stages, shared, in_quads) = (&stages, &shared[..], vec![scratch]);
        let text =
            Text { builder: &mut builder, id, program, stages, variant, scratch, shared, in_quads };
        let template = text.template();
        launches.push(builder.finish_template(template, &params![rows, parts, share], parts)?);

        let (mut builder, scratch) = start(cx);
        let sums = builder.bind_node(node.operand(node.trace.node(id).operands.len() - 1));
        let vars = Vars::default().set_each(["SCRATCH", "SUMS"], [scratch, sums]);
        let template = Template::new(wgsl::training::TOTAL, vars).with_quads(&[scratch, sums]);
        let start = shared.last().map_or(0, |it| it.1.end());
        let quads = program.places_of_sums().last().map_or(0, |it| it.end());
        launches.push(builder.finish_template(
            template,
            &params![start, quads, parts],
            quads.div_ceil(8),
        )?);
        Ok(Step { launches, scratch_bytes: variant.scratch_bytes(program, cx.target), trial })
    }
}

/// A builder for one of the step's kernels, and its binding of the scratch.
fn start(cx: Context) -> (Builder, u8) {
    let mut builder = Builder::new(cx);
    builder.start_program(cx.group, Width::Quad);
    let scratch = builder.bind(Place::Scratch, SCRATCH);
    (builder, scratch)
}

/// How many of the `shared` operands one kernel has the bindings to copy.
fn copies_at_once(node: Instance<FusedTraining>, cx: Context, shared: &[(usize, Padded)]) -> usize {
    let pages = shared.iter().map(|it| node.trace.node(node.operand(it.0)).pages).max();
    ((cx.target.max_bindings - 1) / u32::from(pages.unwrap_or(1))).max(1) as usize
}

fn copy(
    node: Instance<FusedTraining>,
    cx: Context,
    matrices: &[(usize, Padded)],
) -> Result<Launch> {
    let (mut builder, scratch) = start(cx);
    let sections = matrices.iter().map(|&(operand, it)| {
        Vars::default()
            .set_each(["SCRATCH", "BINDING"], [scratch, builder.bind_node(node.operand(operand))])
            .set("ADDRESS", builder.addresses(node.id, operand, 0).wgsl("at"))
            .set_each(["START", "END", "QUADS"], [it.start, it.end(), it.pitch])
            .set_each(["HEIGHT", "WIDTH"], [it.height, it.width])
            .render(wgsl::training::MATRIX)
    });
    let vars = Vars::default().set("LAYERS", sections.collect::<String>());
    let template = Template::new(wgsl::mlp::WEIGHTS, vars).with_quads(&[scratch]);
    builder.finish_template(template, &[], matrices[matrices.len() - 1].1.end().div_ceil(THREADS))
}
