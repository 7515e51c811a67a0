//! Which compiler turns kernels into the GPU's code.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wgpu::{Backend, Features};

use super::offer::Offer;

/// What compiles a device's kernels, from [`Device::shader_compiler`](crate::Device::shader_compiler).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ShaderCompiler {
    /// The driver's own, on Vulkan, Metal and OpenGL.
    Driver,
    /// The browser's.
    Browser,
    /// Microsoft's current compiler for DX12, which a game has to ship.
    Dxc,
    /// The old compiler that Windows comes with. It is slow, and has no subgroups or halves.
    Fxc,
    /// One of those two. An engine's device that has no subgroups does not tell which, unless its
    /// adapter is given too or its descriptor was raised. Kernels are chosen as for FXC.
    FxcOrDxc,
}

impl ShaderCompiler {
    /// wgpu does not say which one DX12 uses, but only with DXC does it offer subgroups.
    pub(super) fn of(device: &wgpu::Device, offer: Option<Offer>) -> Self {
        let offered = offer.map_or_else(|| device.features(), |offer| offer.features);
        let compiler = match device.adapter_info().backend {
            Backend::BrowserWebGpu => Self::Browser,
            Backend::Dx12 if offered.contains(Features::SUBGROUP) => Self::Dxc,
            Backend::Dx12 if offer.is_some() => Self::Fxc,
            Backend::Dx12 => Self::FxcOrDxc,
            _ => Self::Driver,
        };
        // A `Once` would deadlock if the logger opened a device.
        static IS_SAID: AtomicBool = AtomicBool::new(false);
        if compiler.may_be_fxc() && !IS_SAID.swap(true, Relaxed) {
            log::warn!(
                target: "torch",
                "torch-scope: kernels are compiled by {compiler}, and FXC is slow and has no \
                 subgroups or halves; ship dxcompiler.dll beside the program"
            );
        }
        compiler
    }

    pub(crate) fn may_be_fxc(self) -> bool {
        matches!(self, Self::Fxc | Self::FxcOrDxc)
    }
}

impl fmt::Display for ShaderCompiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Driver => "the driver's",
            Self::Browser => "the browser's",
            Self::Dxc => "DXC",
            Self::Fxc => "FXC",
            Self::FxcOrDxc => "FXC or DXC",
        })
    }
}
