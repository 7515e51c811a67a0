//! Convolution in threads, from pixels that are staged in [sites](super::sites). It takes any window, and a product's
//! share of the work for each load.

use std::fmt;

use torch_shaders::{DType, Template, Vars, Width, wgsl};

use super::sites::{Cut, Sites};
use super::{Conv, Instance, Interleave, Problem, bind_images, bind_weight};
use crate::error::Result;
use crate::lower::{Builder, Context, Step};
use crate::{FastPath, FastPaths, PORTABLE_WORKGROUP_BYTES, Target};

/// The most pixels that a thread has on their way from storage, and the most quads of weights.
const PIXEL_FETCHES: u32 = 24;
const WEIGHT_FETCHES: u32 = 6;
/// With more multiply-adds than this for one input, the window's rows are a loop.
const UNROLLED_PRODUCTS: u32 = 1024;

pub(super) fn takes(problem: &Problem, target: &Target) -> bool {
    problem.parts == 1
        && problem.window != [1, 1]
        && problem.conv.stride.iter().all(|&stride| stride <= 8)
        && Sites::of(problem).is_some_and(|sites| Tiling::all(sites, target).next().is_some())
}

/// Whether it is likely to be the quickest way. A product is better with many channels and few pixels, since it fetches
/// whole quads and can split its sums among workgroups.
pub(super) fn suits(problem: &Problem, dtype: DType, target: &Target) -> bool {
    let &Problem { conv, groups, inputs, outputs, window: [rows, cols], .. } = problem;
    match problem.results() {
        ..0x1_0000 => false,
        _ if groups > 1 => inputs.min(outputs) >= 16 && conv.stride == [1; 2],
        // Interleaved results are stored one by one, which takes two atomics for a half that shares its word.
        _ if conv.interleave != Interleave::NONE => {
            inputs >= 16
                && outputs >= 16
                && (dtype != DType::F16 || target.has(FastPath::NativeHalves))
        }
        0x1_0000..0x8_0000 => false,
        _ if rows * cols > 25 => true,
        // So few outputs share too little of a product's work in gathering windows.
        _ if conv.stride == [1; 2] && inputs >= 16 && (16..=32).contains(&outputs) => true,
        results if conv.stride == [1; 2] => inputs <= 4 && outputs >= 16 && results >= 1 << 22,
        results => inputs >= 16 && results >= 1 << 22,
    }
}

pub(super) fn lower(node: Instance<Conv>, problem: &Problem, cx: Context) -> Result<Step> {
    let sites = Sites::of(problem).expect("it takes the convolution");
    let mut ranked: Vec<_> = Tiling::all(sites, cx.target).collect();
    let is_lean = !cx.target.has(FastPath::ManyRegisters);
    ranked.sort_by_cached_key(|it| (is_lean && it.items() > 8, it.cycles(sites, cx.target) as u64));
    let (tiling, trial) =
        cx.choices.pick(|| format!("staged-{}", problem.name(node.dtype())), &ranked);
    let Tiling { channels, quads, units, slices, chunk, cut } = tiling;
    let (width, taps) = (problem.width(), problem.window.iter().product::<u32>());
    let is_rolled =
        !cx.target.has(FastPath::UnrolledLoops) || 4 * tiling.items() * taps > UNROLLED_PRODUCTS;
    let (owned, blocks) = (tiling.items() / slices, problem.outputs.div_ceil(tiling.size()[0]));
    let most = if width == Width::Quad { 4 } else { 1 };
    let together = (1..=most).rfind(|&count| owned.is_multiple_of(count)).unwrap_or(1);

    let mut builder = Builder::new(cx);
    let vars = Vars::default()
        .set("IMAGE", builder.bind_node(node.operand(0)))
        .set_each(["THREADS", "SLICES", "CHUNK"], [tiling.threads(), slices, chunk])
        .set_each(["UNITS_M", "UNITS_N"], units)
        .set_each(["CHANNELS", "CHANNEL_QUADS", "QUADS"], [channels, channels.div_ceil(4), quads])
        .set_each(["KERNEL_Y", "KERNEL_X"], problem.window)
        .set_each(["FETCHES", "WEIGHT_FETCHES"], tiling.fetches(sites))
        .set("WEIGHT_QUADS", tiling.weight_quads(problem))
        .set_each(["PAIRS", "OWNED"], [tiling.items() / 2, owned])
        .set_each(
            ["TOGETHER", "ROUNDS", "EACH"],
            [together, owned / together, 4 / width.elements()],
        )
        .set_each(["SLICED", "ROLLED"], [slices > 1, is_rolled])
        .set_each(
            ["BY_BLOCKS", "BY_GROUPS"],
            [blocks, problem.groups].map(|it| builder.division(it)),
        );
    let (vars, strides) = bind_weight(node, &mut builder, vars);
    let (vars, cut) = sites.vars(cut, sites.phases, &mut builder, vars);
    let (vars, mut params) = bind_images(node, problem, &mut builder, vars);
    params.extend(strides.into_iter().chain(cut));
    let template =
        Template::new(wgsl::conv::STAGED, vars).finishing(together * 4 / width.elements());
    problem.tell_channels(&mut builder);
    builder.add_program(cx.group, width);
    let is_large = tiling.workgroup_bytes(sites) > PORTABLE_WORKGROUP_BYTES;
    builder.takes_tiles(FastPaths::of([
        (FastPath::DirectConvolution, true),
        (FastPath::LargeTiles, is_large),
    ]));
    Ok(Step {
        trial,
        ..builder.finish_template(template, &params, tiling.workgroups(sites))?.into()
    })
}

/// How workgroups share out a convolution. Pairs are for the outputs and for the positions.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Tiling {
    /// The outputs of a thread, and its quads of positions.
    channels: u32,
    quads: u32,
    /// The sets of 32 threads in a slice.
    units: [u32; 2],
    /// The sets of units that share out a chunk's inputs.
    slices: u32,
    /// The inputs that are staged at once.
    chunk: u32,
    cut: Cut,
}

impl Tiling {
    fn all(sites: Sites, target: &Target) -> impl Iterator<Item = Self> {
        /// The most outputs of a thread and its quads, the units of a slice, and the slices.
        const SHAPES: [([u32; 2], [u32; 2], u32); 10] = [
            ([16, 1], [4, 1], 1),
            ([16, 1], [2, 2], 1),
            ([16, 1], [1, 4], 1),
            ([16, 1], [1, 1], 4),
            ([8, 1], [4, 1], 1),
            ([8, 1], [4, 1], 2),
            ([8, 1], [2, 1], 2),
            ([8, 1], [2, 1], 4),
            ([4, 2], [1, 4], 1),
            ([4, 2], [1, 2], 2),
        ];
        let problem = sites.problem;
        let shapes = SHAPES.into_iter().filter(|&([most, _], units, slices)| {
            (most == 4) == (problem.outputs <= 4)
                && (most == 4 || most * units[0] < 2 * problem.outputs)
                && slices <= problem.inputs
        });
        shapes.filter_map(move |([most, quads], units, slices)| {
            let channels = if most == 4 { problem.outputs } else { most };
            let positions = 128 * quads * units[1];
            let staged = |&cut: &Cut| {
                u64::from(sites.runs(cut, positions)) * u64::from(cut.sites + 8 * positions)
            };
            let cut = sites.cuts(positions, 4).min_by_key(staged)?;
            let chunks = [16, 8, 4, 2, 1].into_iter();
            let chunks = chunks.filter(|&chunk| chunk >= slices && chunk < 2 * problem.inputs);
            // The largest chunk that leaves room for three workgroups on a core, or else the smallest.
            let with = |chunk| Self { channels, quads, units, slices, chunk, cut };
            let fits = |it: &Self, bytes: u32| {
                let [pixels, weights] = it.fetches(sites);
                it.workgroup_bytes(sites) <= bytes
                    && pixels * it.chunk <= PIXEL_FETCHES
                    && weights <= WEIGHT_FETCHES
            };
            let mut all = chunks.map(with);
            (all.clone().find(|it| fits(it, PORTABLE_WORKGROUP_BYTES)))
                .or_else(|| all.next_back().filter(|it| fits(it, target.workgroup_bytes())))
        })
    }

    /// The quads of sums that a thread holds.
    fn items(self) -> u32 {
        self.channels * self.quads
    }

    fn threads(self) -> u32 {
        32 * self.units[0] * self.units[1] * self.slices
    }

    /// The outputs and the positions of a workgroup.
    fn size(self) -> [u32; 2] {
        [self.channels * self.units[0], 128 * self.quads * self.units[1]]
    }

    fn slots(self, sites: Sites) -> u32 {
        self.cut.sites * sites.phases.iter().product::<u32>()
    }

    /// The pixels of each input that a thread fetches, and its quads of a chunk's weights.
    fn fetches(self, sites: Sites) -> [u32; 2] {
        let taps: u32 = sites.problem.window.iter().product();
        [self.slots(sites), self.chunk * taps * self.size()[0].div_ceil(4)]
            .map(|all| all.div_ceil(self.threads()))
    }

    /// The memory for the weights, through which slices also exchange their sums.
    fn weight_quads(self, problem: &Problem) -> u32 {
        let taps: u32 = problem.window.iter().product();
        let exchange = if self.slices > 1 { 2 * self.threads() } else { 0 };
        exchange.max(self.chunk * taps * (self.size()[0].div_ceil(4) | 1))
    }

    fn workgroup_bytes(self, sites: Sites) -> u32 {
        4 * self.chunk * self.slots(sites) + 16 * self.weight_quads(sites.problem)
    }

    fn workgroups(self, sites: Sites) -> u32 {
        let &Problem { groups, outputs, .. } = sites.problem;
        groups * outputs.div_ceil(self.size()[0]) * sites.runs(self.cut, self.size()[1])
    }

    /// An estimate of the time of the busiest core.
    fn cycles(self, sites: Sites, target: &Target) -> f32 {
        let &Problem { inputs, window, .. } = sites.problem;
        let ([pixels, weights], chunks) = (self.fetches(sites), inputs.div_ceil(self.chunk));
        let each_tap = 4 * self.items() + 2 * self.channels.div_ceil(4) + 3 * self.quads;
        let instructions = 400
            + chunks * (40 + 12 * pixels * self.chunk + 45 * weights)
            + inputs.div_ceil(self.slices) * window[0] * window[1] * each_tap
            + 120 * self.items() / self.slices;
        let subgroups = self.workgroups(sites).div_ceil(target.profile.cores) * self.threads() / 32;
        // With twice the sums, a core holds fewer threads to hide each other's waits.
        let crowding = if self.items() > 8 && self.slices > 1 { 1.3 } else { 1.0 };
        instructions as f32 * (subgroups as f32 / 4.0 + 0.7) * crowding
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { channels, quads, units: [down, across], slices, .. } = *self;
        write!(f, "channels{channels}-quads{quads}-units{down}x{across}-slices{slices}")
    }
}
