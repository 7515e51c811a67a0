//! The driver's compiled code for a device's pipelines, which a later process can start from. Only Vulkan gives it.

use super::Gpu;
use crate::util::lock;

impl Gpu {
    /// What pipelines are compiled through, if the device has such a thing.
    pub(crate) fn driver_cache(&self) -> Option<wgpu::PipelineCache> {
        if let Some(cache) = &*lock(&self.driver_cache) {
            return Some(cache.clone());
        }
        let empty = self.create_driver_cache(None)?;
        Some(lock(&self.driver_cache).get_or_insert(empty).clone())
    }

    /// All that the cache holds now.
    pub(crate) fn driver_cache_data(&self) -> Option<Vec<u8>> {
        let cache = lock(&self.driver_cache).clone()?;
        self.catch(|| cache.get_data()).ok()?
    }

    /// Starts the cache again from `data`, and tells whether wgpu took it. The driver trusts those bytes, so they must
    /// be what [`Self::driver_cache_data`] gave under this [identity](Self::driver_identity).
    pub(crate) fn restore_driver_cache(&self, data: &[u8]) -> bool {
        let Some(cache) = self.create_driver_cache(Some(data)) else { return false };
        let _old = lock(&self.driver_cache).replace(cache);
        true
    }

    /// Text that differs wherever compiled code might.
    pub(crate) fn driver_identity(&self) -> String {
        let wgpu::AdapterInfo { name, vendor, device, backend, driver, driver_info, .. } =
            &self.info;
        let host = [std::env::consts::OS, std::env::consts::ARCH].join(" ");
        format!("{name} {vendor:x}:{device:x}, {backend}, {driver} {driver_info}, {host}")
    }

    fn create_driver_cache(&self, data: Option<&[u8]>) -> Option<wgpu::PipelineCache> {
        if !self.features.contains(wgpu::Features::PIPELINE_CACHE) {
            return None;
        }
        let label = Some("torch-scope");
        let descriptor = wgpu::PipelineCacheDescriptor { label, data, fallback: false };
        #[allow(unsafe_code)]
        // SAFETY: wgpu asks that any data has come from `get_data`. It comes from a kernel file whose checksum is right
        // and that names this GPU and driver, and wgpu then compares the driver's own key for its caches.
        let create = || unsafe { self.device.create_pipeline_cache(&descriptor) };
        self.compile(create).ok()
    }
}
