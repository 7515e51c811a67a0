//! Chooses an adapter and opens it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wgpu::{DeviceType, PowerPreference};

use super::spare::{self, Opened, Request};
use super::{DeviceOptions, IN_BROWSER, abilities};
use crate::error::{Error, Result};

const WHAT_TO_INSTALL: &str = if IN_BROWSER {
    "use a browser that has WebGPU, and serve the page over HTTPS or from localhost"
} else if cfg!(target_os = "linux") {
    "install your GPU's Vulkan driver or, to run on the CPU, Mesa's software one \
     (Debian and Ubuntu: `apt install mesa-vulkan-drivers libvulkan1`)"
} else {
    "install or update your GPU's driver, which must support Vulkan, Metal or DirectX 12"
};

/// Says once that a device runs on the CPU.
pub(super) fn mention_if_software(info: &wgpu::AdapterInfo) {
    // A `Once` would deadlock if the logger opened a device.
    static IS_SAID: AtomicBool = AtomicBool::new(false);
    if info.device_type == DeviceType::Cpu && !IS_SAID.swap(true, Relaxed) {
        let notice =
            format!("torch-scope: running on the CPU, with the software adapter {}", info.name);
        match log::log_enabled!(log::Level::Warn) {
            true => log::warn!(target: "torch", "{notice}"),
            false => eprintln!("{notice}"),
        }
    }
}

/// A device, its adapter, and whether it is a spare one.
pub(super) async fn open(
    options: &DeviceOptions,
    depth: usize,
) -> Result<(Opened, wgpu::Adapter, bool)> {
    let mut adapter = choose(instance(depth, false)?).await?;
    if options.labels && adapter.get_info().backend == wgpu::Backend::Vulkan {
        adapter = choose(instance(depth, true)?).await?;
    }
    let info = adapter.get_info();
    let request = Request {
        adapter: info.clone(),
        features: abilities::wanted(&adapter, options),
        limits: abilities::limits(adapter.limits(), options),
        labels: options.labels,
    };
    if let Some(opened) = spare::take(&request) {
        return Ok((opened, adapter, true));
    }
    let mut descriptor = wgpu::DeviceDescriptor {
        label: Some("torch-scope"),
        required_limits: request.limits.clone(),
        // Our pool already keeps what will be used again.
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    abilities::require(&mut descriptor, request.features);
    match adapter.request_device(&descriptor).await {
        Ok((device, queue)) => Ok((Opened { request, device, queue }, adapter, false)),
        Err(error) => {
            Err(Error::Device { reason: format!("{} cannot be opened: {error}", info.name) })
        }
    }
}

/// The instance for an opening at this `depth`. A logger that interrupts wgpu gets one of its own, since the
/// first may be half made or locked. That has no OpenGL, whose display all instances share.
///
/// Vulkan takes labels only from an instance that is made `for_labels`. Its flag would also turn off the optimiser of
/// DX12's compilers, so that instance has no other backend.
fn instance(depth: usize, for_labels: bool) -> Result<&'static wgpu::Instance> {
    // Some drivers crash when instances are made and dropped on several threads.
    static INSTANCES: [[OnceLock<wgpu::Instance>; 2]; 2] =
        [const { [const { OnceLock::new() }; 2] }; 2];
    let instances = INSTANCES.get(depth).ok_or_else(|| Error::Device {
        reason: "a logger asks for a device whenever opening one logs a message; open one \
                 before the logger is set, or have it ignore what is logged meanwhile"
            .to_owned(),
    })?;
    Ok(instances[usize::from(for_labels)].get_or_init(|| {
        // No debug layers or shader debug info unless `WGPU_VALIDATION` or `WGPU_DEBUG` ask for them.
        // Without this one flag, an indirect draw on DX12 ignores its first vertex and instance.
        let plain = wgpu::InstanceDescriptor {
            flags: wgpu::InstanceFlags::VALIDATION_INDIRECT_CALL,
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        };
        let mut descriptor = plain.with_env();
        if depth > 0 {
            descriptor.backends.remove(wgpu::Backends::GL);
        }
        if for_labels {
            descriptor.backends = wgpu::Backends::VULKAN;
            descriptor.flags.insert(wgpu::InstanceFlags::DEBUG);
        }
        wgpu::Instance::new(descriptor)
    }))
}

/// The best adapter that `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF` allow.
async fn choose(instance: &wgpu::Instance) -> Result<wgpu::Adapter> {
    if IN_BROWSER {
        let power_preference = PowerPreference::HighPerformance;
        let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        let adapter = instance.request_adapter(&options).await;
        return adapter.map_err(|_| Error::NoAdapter { reason: WHAT_TO_INSTALL.to_owned() });
    }
    let adapters = instance.enumerate_adapters(wgpu::Backends::all()).await;
    let names: Vec<String> = adapters.iter().map(|adapter| adapter.get_info().name).collect();
    let wanted = std::env::var("WGPU_ADAPTER_NAME").unwrap_or_default();
    let low_power = PowerPreference::from_env() == Some(PowerPreference::LowPower);

    let named = |adapter: &wgpu::Adapter| {
        adapter.get_info().name.to_lowercase().contains(&wanted.to_lowercase())
    };
    // One GPU may be there under several backends, and OpenGL is the last resort among them.
    let best = adapters.into_iter().filter(named).min_by_key(|adapter| {
        let info = adapter.get_info();
        let is_gl = info.backend == wgpu::Backend::Gl;
        (info.device_type == DeviceType::Cpu, is_gl, rank(info.device_type, low_power))
    });
    best.ok_or_else(|| Error::NoAdapter {
        reason: match std::env::var("WGPU_BACKEND") {
            _ if !names.is_empty() => {
                format!("WGPU_ADAPTER_NAME={wanted} matches none of {names:?}")
            }
            Ok(backend) if gl_is_left_out(&backend) => format!(
                "WGPU_BACKEND={backend} asks for OpenGL, which this build leaves out; unset it, or \
                 turn on torch-scope's feature `gles`"
            ),
            Ok(backend) => {
                format!("WGPU_BACKEND={backend} has none; unset it, or {WHAT_TO_INSTALL}")
            }
            Err(_) => WHAT_TO_INSTALL.to_owned(),
        },
    })
}

fn gl_is_left_out(backends: &str) -> bool {
    let missing =
        wgpu::Backends::from_comma_list(backends) - wgpu::Instance::enabled_backend_features();
    missing.contains(wgpu::Backends::GL)
}

/// Lower is better.
fn rank(kind: DeviceType, low_power: bool) -> u8 {
    match kind {
        DeviceType::IntegratedGpu if low_power => 0,
        DeviceType::DiscreteGpu => 1,
        DeviceType::IntegratedGpu => 2,
        DeviceType::VirtualGpu | DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    }
}

#[cfg(test)]
mod tests {
    use super::DeviceType::*;

    #[test]
    fn any_real_gpu_beats_software() {
        let best =
            |kinds: &[_], low| kinds.iter().copied().min_by_key(|&kind| super::rank(kind, low));
        assert_eq!(best(&[Cpu, IntegratedGpu, DiscreteGpu], false), Some(DiscreteGpu));
        assert_eq!(best(&[Cpu, DiscreteGpu, IntegratedGpu], true), Some(IntegratedGpu));
        assert_eq!(best(&[Cpu, VirtualGpu], true), Some(VirtualGpu));
    }
}
