//! Buffers that are not the pool's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Memory;
use crate::error::Result;

/// A buffer that counts toward `transfer_bytes` for as long as it lives.
pub(crate) struct Transfer {
    pub(crate) buffer: wgpu::Buffer,
    pub(super) memory: Arc<Memory>,
}

impl Transfer {
    pub(crate) fn new(
        memory: &Arc<Memory>,
        label: &str,
        bytes: u64,
        usage: wgpu::BufferUsages,
    ) -> Result<Self> {
        let buffer = memory.gpu.create_buffer(label, bytes, usage)?;
        memory.transfer_bytes.fetch_add(bytes, Relaxed);
        Ok(Self { buffer, memory: memory.clone() })
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.memory.transfer_bytes.fetch_sub(self.buffer.size(), Relaxed);
    }
}
