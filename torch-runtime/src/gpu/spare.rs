//! wgpu devices that are no longer in use.
//!
//! They are kept and used again, and destroyed only as the process ends: NVIDIA's Vulkan driver (seen
//! with 580) deadlocks or crashes when one device is destroyed while another thread works with another.

use std::sync::Mutex;

use crate::util::lock;

/// An open device, with what it was asked for.
pub(super) struct Opened {
    pub(super) request: Request,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
}

#[derive(Clone, PartialEq)]
pub(super) struct Request {
    pub(super) adapter: wgpu::AdapterInfo,
    pub(super) features: wgpu::Features,
    pub(super) limits: wgpu::Limits,
    /// Whether its instance passes labels on to the driver.
    pub(super) labels: bool,
}

/// Each with whether it still works.
static SPARE: Mutex<Vec<(Opened, bool)>> = Mutex::new(Vec::new());

pub(super) fn take(request: &Request) -> Option<Opened> {
    let mut spare = lock(&SPARE);
    let at = spare.iter().position(|(opened, works)| *works && opened.request == *request)?;
    Some(spare.swap_remove(at).0)
}

pub(super) fn keep(opened: Opened, works: bool) {
    lock(&SPARE).push((opened, works));
}

pub(super) fn destroy_all() {
    let (working, lost): (Vec<_>, Vec<_>) = lock(&SPARE).drain(..).partition(|(_, works)| *works);
    drop(working);
    // wgpu can panic as it drops one of these.
    if cfg!(panic = "abort") {
        std::mem::forget(lost);
    }
}
