//! All that differs between the versions of wgpu.

use super::Gpu;
use crate::error::Result;

#[cfg(all(feature = "wgpu-29", feature = "wgpu-31"))]
compile_error!(
    "the features `wgpu-29` and `wgpu-31` each replace wgpu 30, so only one can be on; \
     `cargo tree --edges features --invert torch-scope` shows who asks for them"
);

/// A submission that can be waited for, if wgpu gave it a number.
pub(crate) type Submission = Option<wgpu::SubmissionIndex>;

pub(super) fn submit(queue: &wgpu::Queue, commands: Option<wgpu::CommandBuffer>) -> Submission {
    let index = queue.submit(commands);
    #[cfg(not(all(feature = "wgpu-31", not(feature = "wgpu-29"))))]
    let index = Some(index);
    index
}

/// The contents of a buffer that is mapped for reading, or why there are none.
pub(crate) fn mapped(gpu: &Gpu, buffer: &wgpu::Buffer) -> Result<wgpu::BufferView> {
    // Version 29 panics if the buffer went with its device.
    #[cfg(feature = "wgpu-29")]
    return gpu.check_for_loss().map(|()| buffer.get_mapped_range(..));
    #[cfg(not(feature = "wgpu-29"))]
    buffer.get_mapped_range(..).map_err(|error| gpu.fail(format!("a read failed: {error}")))
}

/// wgpu 31 renames the method that tells this.
pub(crate) fn is_srgb(format: wgpu::TextureFormat) -> bool {
    format != format.remove_srgb_suffix()
}

/// Whether a browser has yet to be asked to map a buffer. wgpu 29 cannot tell, and neither is it needed natively.
pub(crate) fn is_known_unmapped(_buffer: &wgpu::Buffer) -> bool {
    #[cfg(all(target_family = "wasm", not(feature = "wgpu-29")))]
    if let Some(buffer) = _buffer.as_webgpu() {
        return wasm_bindgen::JsValue::from(buffer.map_state()) == "unmapped";
    }
    false
}
