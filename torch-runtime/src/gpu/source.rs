//! Turns a generated kernel into what wgpu compiles.

use std::borrow::Cow;

use torch_shaders::{Features, KernelSpec, MatrixUnits};
use wgpu::ShaderSource;

use super::naga::{self, AddressSpace, Module};
use super::{Gpu, IN_BROWSER, barriers};

impl Gpu {
    /// The source of `kernel`, which also goes to the log.
    pub(crate) fn shader_source(&self, kernel: &KernelSpec) -> ShaderSource<'static> {
        let wgsl = kernel.wgsl();
        log::trace!(target: "torch::wgsl", "{wgsl}");
        let units = kernel.features.matrix_units.filter(|_| kernel.body.is_cooperative());
        if units.is_some_and(MatrixUnits::is_for_tests) {
            // With these in the log, a machine that has no matrix units can still validate their kernels.
            for kind in [MatrixUnits::Tiles16, MatrixUnits::Tiles16InPairs, MatrixUnits::Tiles8] {
                let features = Features { matrix_units: Some(kind), ..kernel.features };
                log::trace!(target: "torch::wgsl", "{}", KernelSpec { features, ..kernel.clone() }.wgsl());
            }
            return ShaderSource::Wgsl(wgsl.into());
        }
        // Before version 31, wgpu does not check this limit.
        let limit = self.limits.max_compute_workgroup_storage_size;
        debug_assert!(
            IN_BROWSER || workgroup_bytes(&parse(&wgsl)) <= limit,
            "a kernel takes more than the device's {limit} bytes of workgroup memory:\n{wgsl}"
        );
        if !wgsl.contains(barriers::SUBGROUP_BARRIER) {
            return ShaderSource::Wgsl(wgsl.into());
        }
        let mut module = parse(&wgsl);
        barriers::narrow(&mut module, self.info.backend == wgpu::Backend::Metal);
        ShaderSource::Naga(Cow::Owned(module))
    }
}

fn parse(wgsl: &str) -> Module {
    naga::front::wgsl::parse_str(wgsl).unwrap_or_else(|error| {
        panic!("a generated kernel is not WGSL: {}", error.emit_to_string(wgsl))
    })
}

/// As WebGPU counts it, with each variable a multiple of 16 bytes.
fn workgroup_bytes(module: &Module) -> u32 {
    let variables = module.global_variables.iter().map(|(_, variable)| variable);
    variables
        .filter(|variable| variable.space == AddressSpace::WorkGroup)
        .map(|variable| module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16))
        .sum()
}
