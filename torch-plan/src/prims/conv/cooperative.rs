//! Convolution of halves on matrix units, from images in any layout.
//!
//! The kernel stages a *chunk* of 16 channels at a time, in [sites](super::sites). Few channels would leave a chunk
//! mostly empty, so there the phases of a site count as channels. Without a stride, four neighbours in a row are phases.

use std::cmp::Reverse;
use std::fmt;

use torch_shaders::{Binding, DType, Fragments, Space, THREADS, Template, Vars, Width, wgsl};

use super::sites::{Cut, Sites};
use super::{Conv, Instance, Problem, axes, bind_images, bind_weight, bounds, parts};
use crate::error::Result;
use crate::lower::{Builder, Context, Place, Step, params};
use crate::{FastPath, Target};

/// The kernel has a copy of its code for each tap up to this many, and beyond that for each in a row.
const UNROLLED_TAPS: u32 = 25;
const MAX_TAPS: u32 = 128;
/// The most fragments of weights that a subgroup keeps in its registers.
const HELD_FRAGMENTS: u32 = 22;

pub(super) fn suits(problem: &Problem, dtype: DType, target: &Target) -> bool {
    let &Problem { conv, groups, window, .. } = problem;
    let fits = |stage: Stage| {
        let [down, across] = stage.taps();
        down * across <= MAX_TAPS
            && across <= UNROLLED_TAPS
            && Tiling::all(stage, target).next().is_some()
    };
    target.has_matrix_units_for(dtype)
        && groups == 1
        && window != [1, 1]
        && conv.stride.iter().all(|&stride| stride <= 2)
        && Stage::of(problem).is_some_and(fits)
}

pub(super) fn lower(node: Instance<Conv>, problem: &Problem, cx: Context) -> Result<Step> {
    let &Problem { inputs, outputs, window: [window_y, window_x], .. } = problem;
    let stage = Stage::of(problem).expect("it suits");
    let chunks = parts(node).map(|position| stage.chunks(axes(node, position)[1].0)).sum::<u32>();
    let mut ranked: Vec<_> = Tiling::all(stage, cx.target).collect();
    cx.sharing.keep_fitting(&mut ranked, |it| 32 * it.subgroups());
    // The largest tile that has workgroups enough comes first. If none has, the smallest does.
    let is_short =
        |it: &Tiling| 100 * u64::from(it.workgroups(stage)) < u64::from(cx.cores() * it.least);
    ranked.sort_by_key(|it| is_short(it).then(|| Reverse(it.workgroups(stage))));
    let (tiling, trial) = cx.choices.pick(|| problem.name(node.dtype()), &ranked);
    let Fragments { units, blocks, slices } = tiling.fragments;
    let (tile_blocks, taps) = (units[0] * blocks[0], stage.taps().iter().product::<u32>());

    let start = |builder: &mut Builder| {
        let weights =
            builder.bind(Place::Scratch, Binding { dtype: DType::F16, space: Space::Pages(1) });
        let vars = Vars::default()
            .set("WEIGHTS", weights)
            .set("BOUNDS", bounds(node, builder, |channels| stage.chunks(channels)))
            .set_each(["PHASES_Y", "PHASES_X"], stage.folded())
            .set_each(["TAPS_Y", "TAPS_X"], stage.taps());
        (vars, weights)
    };

    let mut builder = Builder::new(cx);
    let (vars, weights) = start(&mut builder);
    let (vars, strides) = bind_weight(node, &mut builder, vars.set("PARTS", parts(node).count()));
    let template = Template::new(wgsl::conv::FRAGMENTS, vars).with_quads(&[weights]);
    builder.start_program(cx.group, Width::Quad);
    let scratch_bytes = tiling.weight_bytes(stage, chunks - stage.chunks(inputs));
    let quads = (scratch_bytes / 8) as u32;
    let params = params![quads, chunks, outputs, window_y, window_x];
    let params = [&params[..], &strides, &[("blocks", tile_blocks)]].concat();
    let copy = builder.finish_template(template, &params, quads.div_ceil(THREADS))?;

    let mut builder = Builder::new(cx);
    let is_turned = problem.conv.has_channels_last;
    let (width, phases) = (
        if is_turned { Width::Quad } else { problem.width() },
        stage.folded().iter().product::<u32>(),
    );
    let holds_weights = taps * blocks[0] <= HELD_FRAGMENTS
        && blocks[0] * blocks[1] <= 8
        && cx.target.takes_fragments(tiling.subgroups(), [blocks[0] * blocks[1], taps * blocks[0]]);
    // A Radeon's compiler would start the loads of every tap at once, and spill.
    let is_rolled =
        taps > UNROLLED_TAPS || (cx.target.kind_of_matrix_units.pairs_units() && !holds_weights);
    let (vars, weights) = start(&mut builder);
    let image = builder.bind_node(node.operand(0));
    let in_octets = phases == 1 && has_octets_of_channels(node);
    let vars = (tiling.fragments.vars(vars, width))
        .set("RESULTS_BY", if is_turned { "columns" } else { "rows" })
        .set("IMAGE", image)
        .set_each(["IN_OCTETS", "SKEWED"], [in_octets, !in_octets && chunks > slices])
        .set_each(
            ["MANY_ROUNDS", "HAS_IDLE_SLICES"],
            [chunks > slices, !chunks.is_multiple_of(slices)],
        )
        .set_each(["ROLLED", "HOLDS_WEIGHTS"], [is_rolled, holds_weights])
        .set_each(["FOLDED", "HAS_GAPS"], [phases > 1, phases * taps > window_y * window_x])
        .set("HAS_SPARE_CHANNELS", 16 * chunks > inputs * phases)
        .set_each(["WINDOW_Y", "WINDOW_X"], problem.window)
        .set("SUBGROUP_COUNT", tiling.subgroups())
        .set("WEIGHT_TOUCHES", (tile_blocks * taps).div_ceil(2 * units[0] * units[1]))
        .set("BY_OUTPUT_TILES", builder.division(tiling.output_tiles(problem)))
        .set_each(["PHASES", "CHANNELS", "FETCHES"], [phases, 8 / phases, tiling.fetches(stage)]);
    let (vars, cut) = stage.sites.vars(tiling.cut, stage.planes(), &mut builder, vars);
    let (vars, mut params) = bind_images(node, problem, &mut builder, vars);
    let template = Template::new(wgsl::conv::COOPERATIVE, vars)
        .on_matrix_units(tiling.subgroups(), tiling.workgroup_bytes(stage), weights)
        .with_octets(in_octets.then_some(image))
        .finishing(tiling.fragments.items(width));
    params.extend(params![chunks].into_iter().chain(cut));
    problem.tell_channels(&mut builder);
    builder.add_program(cx.group, width);
    builder.takes(FastPath::DirectConvolution.into());
    let product = builder.finish_template(template, &params, tiling.workgroups(stage))?;
    Ok(Step { launches: vec![copy.packing(), product], scratch_bytes, trial })
}

/// Whether the images are one part, in which each eight channels of a pixel are 16 aligned bytes.
fn has_octets_of_channels(node: Instance<Conv>) -> bool {
    let [batch, (channels, stride), rows, cols] = axes(node, 0);
    parts(node).count() == 1
        && (stride, channels % 8) == (1, 0)
        && node.trace.strides(node.id, 0)[0].alignment() >= 8
        && [batch, rows, cols].iter().all(|&(size, stride)| size == 1 || stride % 8 == 0)
}

/// How pixels are staged.
#[derive(Clone, Copy)]
struct Stage<'a> {
    sites: Sites<'a>,
    /// Whether phases count as channels. Otherwise each has a plane.
    is_folded: bool,
}

impl<'a> Stage<'a> {
    fn of(problem: &'a Problem) -> Option<Self> {
        let &Problem { conv, inputs, window, .. } = problem;
        let mut sites = Sites::of(problem)?;
        if (conv.stride, conv.dilation[1]) == ([1; 2], 1) && inputs <= 4 && window[1] >= 4 {
            sites.phases = [1, 4];
        }
        Some(Self { sites, is_folded: inputs <= 8 })
    }

    /// The phases that count as channels.
    fn folded(self) -> [u32; 2] {
        if self.is_folded { self.sites.phases } else { [1; 2] }
    }

    fn planes(self) -> [u32; 2] {
        if self.is_folded { [1; 2] } else { self.sites.phases }
    }

    /// The size of the window, once phases are channels.
    fn taps(self) -> [u32; 2] {
        if self.is_folded { self.sites.taps() } else { self.sites.problem.window }
    }

    fn chunks(self, inputs: u32) -> u32 {
        (inputs * self.folded().iter().product::<u32>()).div_ceil(16)
    }
}

/// How workgroups share out a convolution. Pairs are for the outputs and for the positions.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Tiling {
    fragments: Fragments,
    cut: Cut,
    /// The fewest workgroups with which this is the best choice, for 100 cores.
    least: u32,
}

impl Tiling {
    fn all(stage: Stage, target: &Target) -> impl Iterator<Item = Self> {
        /// From large to small: the subgroups of a slice, the most fragments of each, the slices, and [`Tiling::least`].
        /// That is for a plain window, for one with planes, and for one of a single row. A stride stages four times the
        /// pixels for each result, so it needs more outputs to share them.
        type Shape = ([u32; 2], [u32; 2], u32, [u32; 3]);
        const SHAPES: [Shape; 15] = [
            ([4, 2], [2, 4], 1, [NEVER, 150, NEVER]),
            ([4, 1], [2, 4], 1, [NEVER, 90, NEVER]),
            ([8, 1], [1, 4], 1, [NEVER, 72, NEVER]),
            ([2, 4], [1, 4], 1, [1500, 72, 72]),
            ([2, 2], [2, 4], 1, [150, NEVER, 600]),
            ([2, 1], [2, 4], 2, [150, NEVER, NEVER]),
            ([4, 1], [1, 4], 1, [120; 3]),
            ([2, 1], [2, 4], 4, [60, NEVER, NEVER]),
            ([4, 1], [1, 4], 2, [76, 72, 76]),
            ([4, 1], [1, 2], 2, [0; 3]),
            ([2, 2], [1, 4], 1, [150, 150, NEVER]),
            ([2, 2], [1, 2], 1, [120; 3]),
            ([2, 1], [1, 2], 2, [0; 3]),
            ([1, 4], [1, 4], 1, [72; 3]),
            ([1, 4], [1, 1], 1, [0; 3]),
        ];
        const NEVER: u32 = 1 << 20;
        let problem = stage.sites.problem;
        let (all_blocks, chunks) = (problem.outputs.div_ceil(16), stage.chunks(problem.inputs));
        // A slice that has no chunk left skips its products, which half of a pair cannot.
        let may_slice = !target.kind_of_matrix_units.pairs_units();
        let shapes = SHAPES.into_iter().filter(move |&(units, [most, _], slices, _)| {
            (units[0] == 1) == (all_blocks == 1)
                && units[0] <= all_blocks.next_power_of_two()
                && (units[1] < 4 || all_blocks <= 2)
                && (slices == 1 || (may_slice && 2 * slices <= chunks))
                && (most == 1 || units[0] < all_blocks)
        });
        shapes.filter_map(move |(units, [most, across], slices, least)| {
            let is_row = problem.window[0] == 1;
            let least = least[if stage.planes() != [1; 2] { 1 } else { 2 * usize::from(is_row) }];
            let down = all_blocks.div_ceil(all_blocks.div_ceil(units[0] * most) * units[0]);
            let fragments = Fragments { units, blocks: [down, across], slices };
            let positions = 16 * units[1] * across;
            // With this many sites in a plane, the slots of two planes lie in different banks.
            let spread =
                |cut: Cut| Self { fragments, cut: Cut { sites: cut.sites | 4, ..cut }, least };
            let fits = |it: &Self| {
                it.workgroup_bytes(stage) <= target.workgroup_bytes()
                    && it.fetches(stage) <= 8
                    // What a thread fetches for one slot counts as a factor.
                    && target.takes_fragments(it.subgroups(), [down * across, down + 3 + it.fetches(stage)])
            };
            let staged = |it: &Self| {
                u64::from(it.workgroups(stage)) * u64::from(it.slots(stage) + 2 * positions)
            };
            (stage.sites.cuts(positions, 1).map(spread).filter(fits).min_by_key(staged)).filter(
                |it| it.weight_bytes(stage, Conv::MAX_PARTS as u32 - 1) <= target.page_bytes.into(),
            )
        })
    }

    fn subgroups(self) -> u32 {
        self.fragments.units[0] * self.fragments.units[1] * self.fragments.slices
    }

    fn slots(self, stage: Stage) -> u32 {
        self.cut.sites * stage.planes().iter().product::<u32>()
    }

    fn fetches(self, stage: Stage) -> u32 {
        (self.slots(stage) * self.fragments.slices).div_ceil(16 * self.subgroups())
    }

    fn workgroup_bytes(self, stage: Stage) -> u32 {
        48 * self.slots(stage) * self.fragments.slices + 1024 * self.subgroups()
    }

    /// The outputs and the positions of a workgroup.
    fn size(self) -> [u32; 2] {
        [0, 1].map(|axis| 16 * self.fragments.units[axis] * self.fragments.blocks[axis])
    }

    fn output_tiles(self, problem: &Problem) -> u32 {
        problem.outputs.div_ceil(self.size()[0])
    }

    fn workgroups(self, stage: Stage) -> u32 {
        self.output_tiles(stage.sites.problem) * stage.sites.runs(self.cut, self.size()[1])
    }

    /// The size of the weight's copy. Each part of an image after the first may take a chunk more.
    fn weight_bytes(self, stage: Stage, more_chunks: u32) -> u64 {
        let problem = stage.sites.problem;
        let blocks = self.output_tiles(problem) * self.size()[0] / 16;
        let [down, across] = stage.taps();
        let chunks = stage.chunks(problem.inputs) + more_chunks;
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
