//! Lowers independent small products, which share a dispatch where their kernels can.

use torch_shaders::{ArgSpace, Body, Bundled, KernelSpec, LAST_ARGS};

use super::{Code, Context, Launch, RunTimeArgs, Step};
use crate::error::Result;
use crate::{FastPath, FastPaths, PORTABLE_WORKGROUP_BYTES, Target};

/// Each of the group's parts is a product with its epilogue.
pub(crate) fn lower(cx: Context, rows: u32) -> Result<Step> {
    // FXC's compile time grows with the length of a kernel.
    let can_share = cx.target.has(FastPath::UnrolledLoops) && !cx.target.emulates_matrix_units;
    let results = cx.group.parts().iter().map(|part| cx.trace.geometry.extent(part.anchor).numel);
    let cx = Context { joint_columns: can_share.then(|| results.sum::<u32>() / rows), ..cx };
    let steps =
        cx.group.parts().iter().map(|group| cx.trace.lower(group.anchor, Context { group, ..cx }));
    let steps = steps.collect::<Result<Vec<_>>>()?;
    let scratch_bytes = steps.iter().map(|step| step.scratch_bytes).max().unwrap_or(0);
    let trial = steps[0].trial.clone();
    let launches: Vec<_> = steps.into_iter().flat_map(|step| step.launches).collect();
    let shared = if can_share && scratch_bytes == 0 { as_one(&launches, cx.target) } else { None };
    Ok(Step { launches: shared.map_or(launches, |one| vec![one]), scratch_bytes, trial })
}

fn as_one(launches: &[Launch], target: &Target) -> Option<Launch> {
    let (mut parts, mut bindings) = (Vec::new(), Vec::new());
    let (mut args, mut run_time_args) = (Vec::new(), Vec::new());
    let mut places = smallvec::SmallVec::new();
    for launch in launches {
        let Code::Generated(kernel) = &launch.kernel else { return None };
        let shared = launch.places.iter().zip(&kernel.bindings).map(|(place, &binding)| {
            places.iter().position(|known| known == place).unwrap_or_else(|| {
                places.push(*place);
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
    let is_possible = parts.iter().all(|it| it.kernel.body.threads() == threads);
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
        places,
        workgroups: launches.iter().map(|launch| launch.workgroups).sum(),
        fast_paths: fast_paths.with(FastPaths::of(own)),
        is_packing: false,
        args,
        run_time_args,
    })
}
