//! Convolution with little work for each result: a thread for a few results, and no staging.

use std::fmt;

use torch_shaders::{QuadLayout, Template, Vars, Width, wgsl};

use super::{
    Conv, Instance, PadMode, Problem, axes, bind_images, bind_weight, bounds, is_in_parts, parts,
};
use crate::error::Result;
use crate::lower::{Builder, Context, Step, params};
use crate::{FastPath, Target};

const THREADS: u32 = 128;
/// The kernel has a copy of its code for each tap in a row.
const MAX_COLUMNS: u32 = 32;
/// With more taps than this, or more multiply-adds for one input of each part, the window's rows are a loop.
const UNROLLED_TAPS: u32 = 25;
const UNROLLED_PRODUCTS: u32 = 400;

pub(super) fn takes(problem: &Problem) -> bool {
    let reach = |axis: usize| {
        4 * u64::from(problem.conv.stride[axis])
            + u64::from(problem.conv.dilation[axis]) * u64::from(problem.window[axis])
    };
    problem.window[1] <= MAX_COLUMNS
        && problem.window[0] <= 1024
        && reach(0).max(reach(1)) < 1 << 31
}

pub(super) fn lower(node: Instance<Conv>, problem: &Problem, cx: Context) -> Result<Step> {
    let &Problem { conv, groups, inputs, outputs, window: [rows, cols], out_size, .. } = problem;
    let [.., weight_y, weight_x] = axes(node, 1).map(|(_, stride)| stride);
    let lead = conv.padding[1].wrapping_neg() % 4;
    let quads = (lead + 3 * conv.stride[1] + (cols - 1) * conv.dilation[1]) / 4 + 1;
    let has_quads = node.trace.strides(node.id, 0)[0].run() == QuadLayout::Contiguous
        && conv.border == PadMode::Zeros
        && !is_in_parts(node)
        && quads <= 2 * cols;
    let mut ranked: Vec<_> = Patch::all(problem).collect();
    ranked.sort_by_cached_key(|it| {
        it.nanoseconds(problem, has_quads.then_some(quads), cx.target) as u64
    });
    let (patch, trial) =
        cx.choices.pick(|| format!("small-{}", problem.name(node.dtype())), &ranked);
    let Patch { channels, width, slices } = patch;
    let in_quads = has_quads && width == Width::Quad;

    let mut builder = Builder::new(cx);
    let is_rolled = !cx.target.has(FastPath::UnrolledLoops)
        || rows * cols > UNROLLED_TAPS
        || parts(node).count() as u32 * rows * cols * channels * width.elements()
            > UNROLLED_PRODUCTS;
    // The addresses of a dense window differ by constants.
    let weight_steps = match (weight_y == cols || rows == 1) && (weight_x == 1 || cols == 1) {
        true => [format!("{cols}u"), "1u".to_owned()],
        false => ["args.weight_y", "args.weight_x"].map(str::to_owned),
    };
    let divisors =
        [out_size[1].div_ceil(width.elements()), out_size[0], outputs.div_ceil(channels), groups];
    let image = builder.bind_node(node.operand(0));
    let vars = Vars::default()
        .set("IMAGE", image)
        .set_each(["WEIGHT_Y", "WEIGHT_X"], weight_steps)
        .set_each(
            ["BY_COLUMNS", "BY_ROWS", "BY_BLOCKS", "BY_GROUPS"],
            divisors.map(|it| builder.division(it)),
        )
        .set_each(["THREADS", "CHANNELS", "PIXELS"], [THREADS, channels, width.elements()])
        .set_each(["SLICES", "OTHER_SLICES"], [slices, slices - 1])
        .set("ITEM", width.float_type())
        .set_each(["KERNEL_Y", "KERNEL_X"], problem.window)
        .set_each(["STRIDE_Y", "STRIDE_X"], conv.stride)
        .set_each(["DILATION_Y", "DILATION_X"], conv.dilation)
        .set_each(["LEAD", "QUADS"], [lead, quads])
        .set_each(
            ["SLICED", "IN_QUADS", "ROLLED", "ONE_INPUT"],
            [slices > 1, in_quads, is_rolled, inputs == 1],
        )
        .set("GROUPS_FIRST", is_depthwise_on_channels_last(node, problem))
        .set("BOUNDS", bounds(node, &mut builder, |_| 0));
    let (vars, strides) = bind_weight(node, &mut builder, vars);
    let (vars, mut params) = bind_images(node, problem, &mut builder, vars);
    let template = Template::new(wgsl::conv::SMALL, vars)
        .with_quads(&[image][..usize::from(in_quads)])
        .finishing(channels);
    let patches = patch.count(problem);
    params.extend(params![patches].into_iter().chain(strides));
    problem.tell_channels(&mut builder);
    builder.add_program(cx.group, width);
    builder.takes_tiles(FastPath::DirectConvolution.into());
    let workgroups = patches.div_ceil(THREADS / slices);
    Ok(Step { trial, ..builder.finish_template(template, &params, workgroups)?.into() })
}

/// Neighbouring threads then take neighbouring channels, so that their loads are neighbours too.
fn is_depthwise_on_channels_last(node: Instance<Conv>, problem: &Problem) -> bool {
    problem.inputs == 1 && problem.groups >= 8 && axes(node, 0)[1].1 == 1
}

/// What `slices` threads compute together: some output channels, for one pixel or a quad.
#[derive(Clone, Copy)]
struct Patch {
    channels: u32,
    width: Width,
    slices: u32,
}

impl Patch {
    fn all(problem: &Problem) -> impl Iterator<Item = Self> {
        let &Problem { inputs, outputs, .. } = problem;
        let is_wide = problem.width() == Width::Quad;
        let widths = is_wide.then_some(Width::Quad).into_iter().chain([Width::Scalar]);
        let counts = [8, 4, 2, 1].into_iter().filter(move |most| most / 2 < outputs);
        let patches = counts.flat_map(move |most| {
            let channels = outputs.div_ceil(outputs.div_ceil(most));
            widths
                .clone()
                .flat_map(move |width| [1, 4, 8].map(|slices| Self { channels, width, slices }))
        });
        patches.filter(move |it| {
            let most = if it.slices > 1 { 16 } else { 32 };
            it.slices <= inputs && it.channels * it.width.elements() <= most
        })
    }

    fn count(self, problem: &Problem) -> u32 {
        let &Problem { images, groups, outputs, out_size: [height, width], .. } = problem;
        images
            * groups
            * outputs.div_ceil(self.channels)
            * height
            * width.div_ceil(self.width.elements())
    }

    /// An estimate of the time. `quads` is how many of those cover a row of a window, if it can be read so.
    fn nanoseconds(self, problem: &Problem, quads: Option<u32>, target: &Target) -> f32 {
        let ([rows, cols], pixels) = (problem.window, self.width.elements());
        let loads = match quads {
            Some(quads) if pixels > 1 => 3 * quads,
            _ => (cols + 3 * problem.conv.stride[1].min(cols)).min(cols * pixels) * pixels.min(2),
        };
        let each = rows * (4 * loads + cols * self.channels * (2 + pixels));
        let rounds = problem.inputs.div_ceil(self.slices) as f32;
        let instructions =
            100.0 + rounds * each as f32 + (20 * self.channels * (1 + pixels)) as f32;
        let subgroups = self.count(problem) as f32 * self.slices as f32 / 32.0;
        (3.0 * instructions + 250.0 * rounds)
            .hypot(0.2 * instructions * subgroups / target.profile.cores as f32)
    }
}

impl fmt::Display for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "channels{}-pixels{}-slices{}", self.channels, self.width.elements(), self.slices)
    }
}
