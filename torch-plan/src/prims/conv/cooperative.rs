//! Convolution of halves on matrix units, from images in any layout.
//!
//! A stride of 2 becomes a stride of 1 over four times the channels: each pixel of a 2×2 block is a *phase*, and
//! counts as a channel. Where there are few channels, four neighbours in a row are phases too, which fills a *chunk* of 16.
//! The result is cut into *strips* of columns. In a strip, the rows of all images follow each other, and a workgroup takes
//! a run of those *positions*. The input under a strip is numbered in *sites* in the same way, with longer rows.

use std::fmt;

use torch_shaders::{Binding, DType, Fragments, Space, THREADS, Template, Vars, Width, wgsl};

use super::{Conv, Instance, PadMode, Problem, axes, bind_images, bounds, parts};
use crate::error::Result;
use crate::lower::{Builder, Context, Place, Step, params};
use crate::{FastPath, Target};

/// The kernel has a copy of its code for each tap up to this many, and beyond that for each in a row.
const UNROLLED_TAPS: u32 = 25;
const MAX_TAPS: u32 = 128;

pub(super) fn suits(problem: &Problem, dtype: DType, target: &Target) -> bool {
    let &Problem { conv, groups, window, .. } = problem;
    let is_plain = |axis: usize| {
        conv.stride[axis] == 1 || (conv.stride[axis] == 2 && conv.dilation[axis] == 1)
    };
    target.has_matrix_units_for(dtype)
        && groups == 1
        && window != [1, 1]
        && is_plain(0)
        && is_plain(1)
        && problem.taps().iter().product::<u32>() <= MAX_TAPS
        && problem.taps()[1] <= UNROLLED_TAPS
        && Tiling::all(problem, target).next().is_some()
}

pub(super) fn lower(node: Instance<Conv>, problem: &Problem, cx: Context) -> Result<Step> {
    let &Problem { conv, inputs, outputs, window: [window_y, window_x], .. } = problem;
    let chunks = parts(node).map(|position| problem.chunks(axes(node, position)[1].0)).sum::<u32>();
    let mut ranked: Vec<_> = Tiling::all(problem, cx.target).collect();
    // Tilings that would leave cores idle come last, with the most workgroups first. Slices pay for their exchange only
    // while all workgroups run at once.
    let profile = cx.target.profile;
    ranked.sort_by_key(|it| {
        let workgroups = it.workgroups(problem);
        let is_wasteful =
            it.fragments.slices > 1 && workgroups * it.subgroups() > 24 * profile.cores;
        (is_wasteful, profile.shortfall(workgroups))
    });
    let (tiling, trial) = cx.choices.pick(|| problem.name(node.dtype()), &ranked);
    let Tiling { fragments, line, pitch, sites } = tiling;
    let Fragments { units, blocks, .. } = fragments;
    let (tile_blocks, taps) = (units[0] * blocks[0], problem.taps().iter().product::<u32>());

    let start = |builder: &mut Builder| {
        let weights =
            builder.bind(Place::Scratch, Binding { dtype: DType::F16, space: Space::Pages(1) });
        let vars = Vars::default()
            .set("WEIGHTS", weights)
            .set("BOUNDS", bounds(node, builder, |channels| problem.chunks(channels)))
            .set_each(["PHASES_Y", "PHASES_X"], problem.phases())
            .set_each(["TAPS_Y", "TAPS_X"], problem.taps())
            .set_each(["STRIDE_Y", "STRIDE_X"], conv.stride);
        (vars, weights)
    };

    let mut builder = Builder::new(cx);
    let (vars, weights) = start(&mut builder);
    let vars = vars
        .set("PARTS", parts(node).count())
        .set("WEIGHT", builder.bind_node(node.operand(1)))
        .set("WEIGHT_OFFSET", builder.offset_arg(node.id, 1));
    let template = Template::new(wgsl::conv::FRAGMENTS, vars).with_quads(&[weights]);
    builder.start_program(cx.group, Width::Quad);
    let scratch_bytes = tiling.weight_bytes(problem, chunks - problem.chunks(inputs));
    let quads = (scratch_bytes / 8) as u32;
    let [weight_n, weight_c, weight_y, weight_x] = axes(node, 1).map(|(_, stride)| stride);
    #[rustfmt::skip]
    let params = params![
        quads, chunks, outputs, window_y, window_x, weight_n, weight_c, weight_y, weight_x,
    ];
    let params = [&params[..], &[("blocks", tile_blocks)]].concat();
    let copy = builder.finish_template(template, &params, quads.div_ceil(THREADS))?;

    let mut builder = Builder::new(cx);
    let (width, phases) = (problem.width(), problem.phases().iter().product::<u32>());
    // Strips have few widths, which are worth a pipeline each.
    let size =
        |(name, size)| if line == pitch { format!("args.{name}") } else { format!("{size}u") };
    let divisions = [line, pitch].map(|size| match line == pitch {
        true => builder.division(size),
        false => format!("vec2(x / {size}u, x % {size}u)"),
    });
    let (rows, strips, output_tiles) =
        (problem.rows(), problem.out_size[1].div_ceil(line), tiling.output_tiles(problem));
    let (vars, weights) = start(&mut builder);
    let vars = fragments
        .vars(vars, width)
        .set("ROLLED", taps > UNROLLED_TAPS)
        .set_each(["LINE", "PITCH"], [("line", line), ("pitch", pitch)].map(size))
        .set_each(["STRIDED", "HAS_GAPS"], [phases > 1, phases * taps > window_y * window_x])
        .set("HAS_SPARE_CHANNELS", 16 * chunks > inputs * phases)
        .set_each(
            ["WINDOW_Y", "WINDOW_X", "SUBGROUP_COUNT"],
            [window_y, window_x, tiling.subgroups()],
        )
        .set("WEIGHT_TOUCHES", (tile_blocks * taps).div_ceil(2 * units[0] * units[1]))
        .set_each(["BY_LINE", "BY_PITCH"], divisions)
        .set_each(
            ["BY_ROWS", "BY_STRIPS", "BY_OUTPUT_TILES"],
            [rows, strips, output_tiles].map(|it| builder.division(it)),
        )
        .set_each(["SPACING_Y", "SPACING_X"], [0, 1].map(|axis| problem.spacing(axis)))
        .set_each(["PHASES", "CHANNELS"], [phases, 8 / phases])
        .set_each(["SITES", "FETCHES"], [sites, tiling.fetches()]);
    let (vars, mut params) = bind_images(node, problem, &mut builder, vars);
    let template = Template::new(wgsl::conv::COOPERATIVE, vars)
        .with_quads(&[weights])
        .on_matrix_units(tiling.subgroups(), tiling.workgroup_bytes())
        .finishing(fragments.items(width));
    params.extend(params![chunks, line, pitch, rows]);
    builder.channels = Some(problem.planes());
    builder.add_program(cx.group, width);
    builder.takes(FastPath::DirectConvolution.into());
    let product = builder.finish_template(template, &params, tiling.workgroups(problem))?;
    Ok(Step { launches: vec![copy.packing(), product], scratch_bytes, trial })
}

impl Problem {
    fn phases(&self) -> [u32; 2] {
        let is_dense = (self.conv.stride, self.conv.dilation[1]) == ([1; 2], 1);
        match is_dense && self.inputs <= 4 && self.window[1] >= 4 {
            true => [1, 4],
            false => [0, 1].map(|axis| self.conv.stride[axis].min(self.window[axis])),
        }
    }

    /// The size of the window, once phases are channels.
    fn taps(&self) -> [u32; 2] {
        [0, 1].map(|axis| self.window[axis].div_ceil(self.phases()[axis]))
    }

    /// The distance in sites between two taps.
    fn spacing(&self, axis: usize) -> u32 {
        self.conv.dilation[axis] * self.phases()[axis].div_ceil(self.conv.stride[axis])
    }

    /// The distance in sites from a window's first tap to its last.
    fn reach(&self, axis: usize) -> u32 {
        (self.taps()[axis] - 1) * self.spacing(axis)
    }

    /// The sites in a column or a row of one image. The zeros before the next image also pad the end of this image.
    fn span(&self, axis: usize) -> u32 {
        let (stride, padding) = (self.conv.stride[axis], self.conv.padding[axis]);
        let whole = self.out_size[axis] + self.reach(axis);
        if self.conv.border != PadMode::Zeros {
            return whole;
        }
        let after = whole.saturating_sub((self.size[axis] + padding).div_ceil(stride));
        let before = (padding + stride).saturating_sub(self.phases()[axis].max(stride)) / stride;
        whole - before.min(after).min(self.reach(axis))
    }

    fn rows(&self) -> u32 {
        self.span(0)
    }

    fn chunks(&self, inputs: u32) -> u32 {
        (inputs * self.phases().iter().product::<u32>()).div_ceil(16)
    }
}

/// How workgroups share out a convolution. Pairs are for the outputs and for the positions.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Tiling {
    fragments: Fragments,
    /// The positions in a strip's row, and the sites in it. No fragment runs past the end of a row unless the two are
    /// equal.
    line: u32,
    pitch: u32,
    /// How many sites a workgroup stages.
    sites: u32,
}

impl Tiling {
    fn all(problem: &Problem, target: &Target) -> impl Iterator<Item = Self> {
        /// The subgroups of a slice, the most fragments of each, and the slices. Those that are quickest on most shapes are
        /// first.
        const SHAPES: [([u32; 2], [u32; 2], u32); 6] = [
            ([2, 2], [2, 4], 1),
            ([2, 2], [2, 8], 1),
            ([1, 4], [1, 4], 1),
            ([2, 1], [1, 2], 2),
            ([2, 2], [1, 2], 1),
            ([2, 1], [1, 4], 4),
        ];
        let (all_blocks, chunks) = (problem.outputs.div_ceil(16), problem.chunks(problem.inputs));
        let shapes = SHAPES.into_iter().filter(move |&(units, _, slices)| {
            (units[0] == 1) == (all_blocks == 1) && (slices == 1 || 2 * slices <= chunks)
        });
        shapes.filter_map(move |(units, [most, across], slices)| {
            let down = all_blocks.div_ceil(all_blocks.div_ceil(units[0] * most) * units[0]);
            let fragments = Fragments { units, blocks: [down, across], slices };
            let positions = 16 * units[1] * across;
            let reach = [0, 1].map(|axis| problem.reach(axis));
            let whole = problem.span(1).next_multiple_of(problem.width().elements());
            let strips = (4..=positions.ilog2()).map(|bits| (1 << bits, (1 << bits) + reach[1]));
            let cuts = strips.chain([(whole, whole)]).filter_map(|(line, pitch)| {
                let own =
                    if line == pitch { positions + reach[1] } else { positions / line * pitch };
                let sites = reach[0].checked_mul(pitch)?.checked_add(own)?;
                (sites <= 1024).then(|| Self {
                    fragments,
                    line,
                    pitch,
                    sites: sites.next_multiple_of(8),
                })
            });
            let phases: u32 = problem.phases().iter().product();
            cuts.filter(|it| {
                it.workgroup_bytes() <= target.workgroup_bytes() && it.fetches() * phases <= 32
            })
            .min_by_key(|it| {
                u64::from(it.workgroups(problem)) * u64::from(it.sites + 2 * positions)
            })
            .filter(|it| {
                it.weight_bytes(problem, Conv::MAX_PARTS as u32 - 1) <= target.page_bytes.into()
            })
        })
    }

    fn subgroups(self) -> u32 {
        self.fragments.units[0] * self.fragments.units[1] * self.fragments.slices
    }

    fn fetches(self) -> u32 {
        (self.sites * self.fragments.slices).div_ceil(16 * self.subgroups())
    }

    fn workgroup_bytes(self) -> u32 {
        48 * self.sites * self.fragments.slices + 1024 * self.subgroups()
    }

    /// The outputs and the positions of a workgroup.
    fn size(self) -> [u32; 2] {
        [0, 1].map(|axis| 16 * self.fragments.units[axis] * self.fragments.blocks[axis])
    }

    fn output_tiles(self, problem: &Problem) -> u32 {
        problem.outputs.div_ceil(self.size()[0])
    }

    fn workgroups(self, problem: &Problem) -> u32 {
        let positions = u64::from(problem.images * problem.rows()) * u64::from(self.line);
        let down = positions.div_ceil(self.size()[1].into()) as u32;
        self.output_tiles(problem) * problem.out_size[1].div_ceil(self.line) * down
    }

    /// The size of the weight's copy. Each part of an image after the first may take a chunk more.
    fn weight_bytes(self, problem: &Problem, more_chunks: u32) -> u64 {
        let blocks = self.output_tiles(problem) * self.size()[0] / 16;
        let [down, across] = problem.taps();
        let chunks = problem.chunks(problem.inputs) + more_chunks;
        512 * u64::from(blocks) * u64::from(chunks) * u64::from(down * across)
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Fragments { units: [down, across], blocks: [rows, cols], slices } = self.fragments;
        write!(f, "subgroups{down}x{across}-fragments{rows}x{cols}")?;
        if slices > 1 { write!(f, "-slices{slices}") } else { Ok(()) }
    }
}
