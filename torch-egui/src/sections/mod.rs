//! The parts of the panel, a file for each.

mod arenas;
pub(crate) mod faults;
mod gpu_time;
pub(crate) mod late_compiles;
mod memory;
mod picture;
mod tensors;
mod watches;

pub(crate) use self::arenas::Arenas;
pub(crate) use self::gpu_time::GpuTime;
pub(crate) use self::memory::Memory;
pub(crate) use self::tensors::Tensors;
pub(crate) use self::watches::Watches;
