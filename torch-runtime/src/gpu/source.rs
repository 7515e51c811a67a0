//! Turns a generated kernel into what wgpu compiles.

use std::borrow::Cow;

use torch_shaders::{Features, KernelSpec, MatrixUnits};
use wgpu::ShaderSource;

use super::naga::{self, AddressSpace, Module};
use super::{Gpu, IN_BROWSER, barriers};

/// A generated kernel's text.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct KernelSource {
    pub(crate) wgsl: String,
    /// Whether its calls of `subgroup_barrier` are to wait for one subgroup alone.
    pub(crate) narrows_barriers: bool,
}

impl Gpu {
    pub(crate) fn kernel_source(&self, kernel: &KernelSpec) -> KernelSource {
        let wgsl = kernel.wgsl();
        let units = kernel.features.matrix_units.filter(|_| kernel.body.is_cooperative());
        if units.is_some_and(MatrixUnits::is_for_tests) {
            // With these in the log, a machine that has no matrix units can still validate their kernels.
            for kind in [MatrixUnits::Tiles16, MatrixUnits::Tiles16InPairs, MatrixUnits::Tiles8] {
                let features = Features { matrix_units: Some(kind), ..kernel.features };
                log::trace!(target: "torch::wgsl", "{}", KernelSpec { features, ..kernel.clone() }.wgsl());
            }
            return KernelSource { wgsl, narrows_barriers: false };
        }
        // Before version 31, wgpu does not check this limit.
        let limit = self.limits.max_compute_workgroup_storage_size;
        debug_assert!(
            IN_BROWSER
                || workgroup_bytes(&parse(&wgsl).unwrap_or_else(|why| panic!("{why}"))) <= limit,
            "a kernel takes more than the device's {limit} bytes of workgroup memory:\n{wgsl}"
        );
        KernelSource { narrows_barriers: wgsl.contains(barriers::SUBGROUP_BARRIER), wgsl }
    }

    /// `source` as wgpu takes it. It also goes to the log.
    pub(crate) fn shader_source<'a>(
        &self,
        KernelSource { wgsl, narrows_barriers }: &'a KernelSource,
    ) -> Result<ShaderSource<'a>, String> {
        log::trace!(target: "torch::wgsl", "{wgsl}");
        if !narrows_barriers {
            return Ok(ShaderSource::Wgsl(wgsl.into()));
        }
        let mut module = parse(wgsl)?;
        barriers::narrow(&mut module, self.info.backend == wgpu::Backend::Metal);
        Ok(ShaderSource::Naga(Cow::Owned(module)))
    }
}

fn parse(wgsl: &str) -> Result<Module, String> {
    naga::front::wgsl::parse_str(wgsl)
        .map_err(|error| format!("a generated kernel is not WGSL: {}", error.emit_to_string(wgsl)))
}

/// As WebGPU counts it, with each variable a multiple of 16 bytes.
fn workgroup_bytes(module: &Module) -> u32 {
    let variables = module.global_variables.iter().map(|(_, variable)| variable);
    variables
        .filter(|variable| variable.space == AddressSpace::WorkGroup)
        .map(|variable| module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16))
        .sum()
}
