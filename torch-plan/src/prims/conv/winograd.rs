//! A 3×3 convolution by Winograd's F(2×2, 3×3), which takes 4 multiplications for each result and input, and not 9.
//!
//! Larger tiles take fewer still, but round worse, and spread a pixel that is not finite past the windows that hold it.

use std::fmt;

use torch_shaders::{Binding, DType, QuadLayout, Space, THREADS, Template, Vars, Width, wgsl};

use super::{Conv, Instance, PadMode, Problem, bind_images, bind_weight, bounds, parts};
use crate::error::Result;
use crate::lower::{Builder, Context, Place, Step, params};
use crate::{FastPath, FastPaths, PORTABLE_WORKGROUP_BYTES, Target};

/// The transformed weight is F32, and has 16 numbers for each 9.
const MAX_WEIGHT_BYTES: u64 = 24 << 20;

pub(super) fn takes(problem: &Problem, target: &Target) -> bool {
    let &Problem { conv, groups, inputs, outputs, window, .. } = problem;
    let room = MAX_WEIGHT_BYTES.min(target.page_bytes.into());
    (groups, window, conv.stride, conv.dilation) == (1, [3; 2], [1; 2], [1; 2])
        && inputs.min(outputs) >= 8
        && Patch::ALL.iter().all(|it| it.weight_bytes(problem) <= room)
}

/// Whether channels and pixels enough share each transform, and there are workgroups enough.
pub(super) fn suits(problem: &Problem, target: &Target) -> bool {
    problem.inputs.min(problem.outputs) >= 16
        && problem.results() >= 1024 * u64::from(problem.outputs)
        && 3 * Patch::ALL[0].workgroups(problem) >= target.profile.cores
}

pub(super) fn lower(node: Instance<Conv>, problem: &Problem, cx: Context) -> Result<Step> {
    let &Problem { conv, inputs, outputs, .. } = problem;
    let has_registers = cx.target.has(FastPath::ManyRegisters);
    let mut ranked = Vec::from(Patch::ALL);
    ranked.retain(|it| it.workgroup_bytes() <= cx.target.workgroup_bytes());
    ranked.sort_by_key(|it| (it.is_crowded() && !has_registers, it.time(problem, cx.target)));
    let (patch, trial) =
        cx.choices.pick(|| format!("winograd-{}", problem.name(node.dtype())), &ranked);
    let binding = Binding { dtype: DType::F32, space: Space::Pages(1) };
    let (scratch_bytes, weight_rows) = (patch.weight_bytes(problem), inputs.next_multiple_of(4));

    let mut builder = Builder::new(cx);
    let weights = builder.bind(Place::Scratch, binding);
    let (vars, strides) = bind_weight(node, &mut builder, Vars::default().set("WEIGHTS", weights));
    let template = Template::new(wgsl::conv::WINOGRAD_WEIGHTS, vars).with_quads(&[weights]);
    builder.start_program(cx.group, Width::Quad);
    let (quads, block_quads) = ((scratch_bytes / 16) as u32, patch.outputs() / 4);
    let params =
        [&params![quads, block_quads, weight_rows, inputs, outputs][..], &strides].concat();
    let transform = builder.finish_template(template, &params, quads.div_ceil(THREADS))?;

    let mut builder = Builder::new(cx);
    let weights = builder.bind(Place::Scratch, binding);
    let images: Vec<_> =
        parts(node).map(|position| builder.bind_node(node.operand(position))).collect();
    let (in_quads, width, [rows, columns]) =
        (is_in_quads(node, problem), problem.width(), grid(problem));
    let vars = Vars::default()
        .set_each(["WEIGHTS", "FIRST_IMAGE"], [weights, images[0]])
        .set("BINDINGS", images.iter().map(u8::to_string).collect::<Vec<_>>().join(" "))
        .set("BOUNDS", bounds(node, &mut builder, |_| 0))
        .set_each(
            ["BY_BLOCKS", "BY_COLUMNS", "BY_ROWS"],
            [patch.blocks(problem), columns, rows].map(|it| builder.division(it)),
        )
        .set_each(["LANES", "QUADS"], [patch.lanes, patch.quads])
        .set_each(["OUTPUTS_EACH", "ROUNDS"], [4 * patch.quads, 2 * patch.quads])
        .set_each(["IN_QUADS", "AHEAD"], [in_quads, patch.is_crowded()])
        .set_each(
            ["REFLECTS", "REPLICATES"],
            [PadMode::Reflect, PadMode::Replicate].map(|it| conv.border == it),
        )
        .set("HAS_SPARE_INPUTS", weight_rows > inputs);
    let (vars, strides) = bind_weight(node, &mut builder, vars);
    let (vars, mut params) = bind_images(node, problem, &mut builder, vars);
    let read_in_quads = [if in_quads { &images[..] } else { &[] }, &[weights]].concat();
    let template = Template::new(wgsl::conv::WINOGRAD, vars)
        .with_quads(&read_in_quads)
        .finishing(4 / width.elements());
    let spots = problem.images * rows * columns;
    params.extend(params![spots, weight_rows].into_iter().chain(strides));
    problem.tell_channels(&mut builder);
    builder.add_program(cx.group, width);
    let is_large = patch.workgroup_bytes() > PORTABLE_WORKGROUP_BYTES;
    builder.takes_tiles(FastPaths::of([
        (FastPath::DirectConvolution, true),
        (FastPath::LargeTiles, is_large),
    ]));
    let product = builder.finish_template(template, &params, patch.workgroups(problem))?;
    Ok(Step { launches: vec![transform.packing(), product], scratch_bytes, trial })
}

/// The rows and the columns of spots in an image. A spot is two rows of eight results.
fn grid(problem: &Problem) -> [u32; 2] {
    [problem.out_size[0].div_ceil(2), problem.out_size[1].div_ceil(8)]
}

/// Whether each spot's eight middle columns are aligned quads, which lie wholly inside a row or wholly in its zeros.
fn is_in_quads(node: Instance<Conv>, problem: &Problem) -> bool {
    let &Problem { conv, size: [_, width], out_size: [_, out_width], .. } = problem;
    let dtype = |position: usize| node.trace.node(node.operand(position)).dtype;
    conv.padding[1] == 1
        && (conv.border == PadMode::Zeros || (width.is_multiple_of(8) && out_width <= width))
        && parts(node).zip(conv.growth).all(|(position, [_, growth])| {
            let run = node.trace.strides(node.id, position)[0].run();
            (run, dtype(position)) == (QuadLayout::Contiguous, dtype(0)) && growth <= 1
        })
}

/// How the threads of a term share out a block of outputs: each of the `lanes` has some `quads` of them.
#[derive(Clone, Copy)]
struct Patch {
    lanes: u32,
    quads: u32,
    /// What a workgroup takes of a busy core's time, in any unit. The figures are fitted to timings.
    cost: u32,
}

impl Patch {
    const ALL: [Self; 4] = [
        Self { lanes: 2, quads: 4, cost: 100 },
        Self { lanes: 4, quads: 4, cost: 186 },
        Self { lanes: 2, quads: 3, cost: 80 },
        Self { lanes: 2, quads: 2, cost: 66 },
    ];

    /// Whether a core holds few of its threads. They then fetch the next stage while they sum this one.
    fn is_crowded(self) -> bool {
        self.quads > 2
    }

    /// An estimate. A core's first workgroup has no other to hide its waits behind.
    fn time(self, problem: &Problem, target: &Target) -> u64 {
        u64::from(self.cost)
            * (2 * u64::from(self.workgroups(problem).div_ceil(target.profile.cores)) + 1)
    }

    fn outputs(self) -> u32 {
        4 * self.lanes * self.quads
    }

    fn workgroup_bytes(self) -> u32 {
        8192 + 256 * self.outputs()
    }

    fn blocks(self, problem: &Problem) -> u32 {
        problem.outputs.div_ceil(self.outputs())
    }

    fn workgroups(self, problem: &Problem) -> u32 {
        let [rows, columns] = grid(problem);
        (problem.images * rows * columns).div_ceil(8) * self.blocks(problem)
    }

    fn weight_bytes(self, problem: &Problem) -> u64 {
        64 * u64::from(self.outputs() * self.blocks(problem))
            * u64::from(problem.inputs.next_multiple_of(4))
    }
}

impl fmt::Display for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "outputs{}", self.outputs())
    }
}
