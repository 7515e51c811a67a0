//! Lowers independent small products and convolutions, which share a dispatch where their kernels can.

use std::cmp::Reverse;

use torch_shaders::{ArgSpace, Body, Bundled, KernelSpec, LAST_ARGS, Space};

use super::{Code, Context, Launch, Place, RunTimeArgs, Step};
use crate::error::Result;
use crate::ir::Class;
use crate::{ALIGNMENT, Choices, FastPath, FastPaths, Group, PORTABLE_WORKGROUP_BYTES, Target};

/// How much of its dispatch a kernel has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Share {
    Whole,
    /// It is one of some products of one input, which have this many columns in all. Its workgroups need as many
    /// threads as the others', once that number is known.
    Columns {
        columns: u32,
        threads: Option<u32>,
    },
    /// It has these cores, and likewise needs as many threads.
    Cores {
        cores: u32,
        threads: Option<u32>,
    },
}

impl Share {
    pub(crate) fn columns(self) -> Option<u32> {
        if let Self::Columns { columns, .. } = self { Some(columns) } else { None }
    }

    /// Keeps the variants whose workgroups are of the size that the dispatch has, if there are any.
    pub(crate) fn keep_fitting<T>(self, variants: &mut Vec<T>, threads_of: impl Fn(&T) -> u32) {
        if let Self::Cores { threads: Some(threads), .. }
        | Self::Columns { threads: Some(threads), .. } = self
            && variants.iter().any(|it| threads_of(it) == threads)
        {
            variants.retain(|it| threads_of(it) == threads);
        }
    }
}

/// Each of the group's parts is a product of the same input, with its epilogue. The last may be their prologue instead.
pub(crate) fn products(cx: Context, rows: u32) -> Result<Step> {
    let is_product =
        |part: &Group| matches!(cx.trace.node(part.anchor).class(), Class::Epilogue { .. });
    let (products, prologue) =
        cx.group.parts().split_at(cx.group.parts().partition_point(is_product));
    let with_prologue =
        |part: &Group| prologue.first().map_or_else(|| part.clone(), |it| part.with_parts_of(it));
    let groups: Vec<_> = products.iter().map(with_prologue).collect();
    if cx.target.can_share_dispatches() {
        let results = groups.iter().map(|part| cx.trace.geometry.extent(part.anchor).numel);
        let (columns, mut threads, mut steps) = (results.sum::<u32>() / rows, None, Vec::new());
        for group in &groups {
            let sharing = Share::Columns { columns, threads };
            let step = cx.trace.lower(group.anchor, Context { group, sharing, ..cx })?;
            threads = threads.or(step.launches.last().and_then(threads_of));
            steps.push(step);
        }
        let step = in_turn(steps, cx.target);
        if let Some(one) = as_one(&step.launches, cx.target) {
            return Ok(Step { launches: vec![one], ..step });
        }
    }
    apart(&groups, cx)
}

/// Each of the group's parts is a convolution with its epilogue. Either all of them pack their weights, or none does.
pub(crate) fn branches(cx: Context) -> Result<Step> {
    let flops = |part: &&Group| cx.trace.flops(part.anchor);
    let mut parts: Vec<_> = cx.group.parts().iter().collect();
    // The longest workgroups start first.
    parts.sort_by_key(|part| Reverse(flops(part)));
    let (all, cores) = (parts.iter().map(flops).sum::<u64>(), cx.target.profile.cores);
    // A timing of the dispatch would say little of one part.
    let (untuned, mut threads, mut steps) = (Choices::default(), None, Vec::new());
    for group in parts {
        let cores = (u64::from(cores) * flops(&group)).div_ceil(all) as u32;
        let sharing = Share::Cores { cores, threads };
        let step =
            cx.trace.lower(group.anchor, Context { group, sharing, choices: &untuned, ..cx })?;
        threads = threads.or(step.launches.last().and_then(threads_of));
        steps.push(step);
    }
    let (mut together, apart) = (in_turn(steps, cx.target), apart(cx.group.parts(), cx)?);
    let first = together.launches.len() - cx.group.parts().len();
    let Some(one) = as_one(&together.launches[first..], cx.target) else { return Ok(apart) };
    // A product alone may split its long sums, which fills the GPU better than a few neighbours do.
    if apart.launches.len() > together.launches.len() && one.workgroups < cores * 3 / 4 {
        return Ok(apart);
    }
    together.launches.splice(first.., [one]);
    Ok(together)
}

fn threads_of(launch: &Launch) -> Option<u32> {
    if let Code::Generated(kernel) = &launch.kernel { Some(kernel.body.threads()) } else { None }
}

/// Some parts of the group, one after another.
fn apart(parts: &[Group], cx: Context) -> Result<Step> {
    let lower = |group: &Group| cx.trace.lower(group.anchor, Context { group, ..cx });
    Ok(in_turn(parts.iter().map(lower).collect::<Result<_>>()?, cx.target))
}

/// Several steps as one. Their packed weights lie side by side, and one launch packs them all, so that they can be kept.
fn in_turn(steps: Vec<Step>, target: &Target) -> Step {
    let (mut packings, mut launches, mut scratch_bytes) = (Vec::new(), Vec::new(), 0);
    let trial = steps[0].trial.clone();
    for mut step in steps {
        if step.launches[0].is_packing {
            let bytes = step.scratch_bytes.next_multiple_of(ALIGNMENT);
            let own = Place::PartOfScratch { offset: scratch_bytes as u32, bytes: bytes as u32 };
            let places = step.launches.iter_mut().flat_map(|launch| &mut launch.places);
            places.filter(|place| **place == Place::Scratch).for_each(|place| *place = own);
            packings.push(Launch { is_packing: false, ..step.launches.remove(0) });
            scratch_bytes += bytes;
        } else {
            scratch_bytes = scratch_bytes.max(step.scratch_bytes);
        }
        launches.extend(step.launches);
    }
    let packings = as_one(&packings, target).map_or(packings, |one| vec![one.packing()]);
    Step { launches: [packings, launches].concat(), scratch_bytes, trial }
}

fn as_one(launches: &[Launch], target: &Target) -> Option<Launch> {
    launches.first()?;
    let (mut parts, mut bindings) = (Vec::new(), Vec::new());
    let (mut args, mut run_time_args) = (Vec::new(), Vec::new());
    // The place of each binding. Only a prologue's vector has none, and all the kernels share that.
    let mut places = Vec::new();
    for launch in launches {
        let Code::Generated(kernel) = &launch.kernel else { return None };
        let mut own = launch.places.iter().copied();
        let shared = kernel.bindings.iter().map(|&binding| {
            let place = if let Space::Workgroup(_) = binding.space { None } else { own.next() };
            places.iter().position(|&known| known == place).unwrap_or_else(|| {
                places.push(place);
                bindings.push(binding);
                places.len() - 1
            }) as u8
        });
        parts.push(Bundled { kernel: KernelSpec::clone(kernel), bindings: shared.collect() });
        args.push(launch.workgroups);
        let moved = launch
            .run_time_args
            .iter()
            .map(|it| RunTimeArgs { arg: it.arg + args.len() as u16, ..*it });
        run_time_args.extend(moved);
        args.extend(&launch.args[..launch.args.len() - LAST_ARGS.len()]);
    }
    args.extend([0; LAST_ARGS.len()]);

    let (threads, mut features) = (parts[0].kernel.body.threads(), parts[0].kernel.features);
    features.reciprocals = parts.iter().any(|it| it.kernel.features.reciprocals);
    let pages: u32 = bindings.iter().map(|it| it.pages()).sum();
    // A prologue's workgroup memory is known to fit only beside that of one kernel.
    let has_room =
        |body: &Body| !places.contains(&None) || body.has_memory_like(&parts[0].kernel.body);
    let mut bodies = parts.iter().map(|it| &it.kernel.body);
    let is_possible =
        bodies.all(|it| it.threads() == threads && has_room(it)) && pages <= target.max_bindings;
    let body = Body::Bundle(parts);
    let immediate =
        target.has(FastPath::Immediates) && args.len() * 4 <= target.max_immediate_bytes as usize;
    let fast_paths = launches.iter().fold(FastPaths::NONE, |all, it| all.with(it.fast_paths));
    let own = [
        (FastPath::LargeTiles, body.tile_bytes() > PORTABLE_WORKGROUP_BYTES),
        (FastPath::UnrolledLoops, true),
    ];
    (is_possible && body.tile_bytes() <= target.workgroup_bytes()).then(|| Launch {
        kernel: Code::Generated(std::sync::Arc::new(KernelSpec {
            body,
            programs: Vec::new(),
            bindings,
            arg_words: args.len() as u16,
            arg_space: if immediate { ArgSpace::Immediate } else { ArgSpace::Uniform },
            features,
        })),
        places: places.into_iter().flatten().collect(),
        workgroups: launches.iter().map(|launch| launch.workgroups).sum(),
        fast_paths: fast_paths.with(FastPaths::of(own)),
        is_packing: false,
        live_grid: None,
        bands: None,
        args,
        run_time_args,
    })
}
