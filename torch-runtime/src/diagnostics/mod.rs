//! What a device remembers of its runs: where their ops were recorded, where their values lay, and
//! how long their kernels took. Scopes write it, and profilers read it.

mod arena_log;
mod arenas;
mod debugging;
pub(crate) mod gpu_labels;
pub(crate) mod kernels;
pub(crate) mod label;
pub(crate) mod non_finite;
pub(crate) mod session;
mod site;
pub(crate) mod span;
mod watched;

pub(crate) use arena_log::{ArenaLog, RunMap};
pub use arenas::{Arena, ArenaSlot, Arenas, Fit, Residence};
pub(crate) use debugging::Debugging;
pub use kernels::KernelEvent;
pub use label::labelled;
pub use non_finite::allow_non_finite;
pub(crate) use site::Site;
pub use site::{ScopeInfo, Variable};
pub use watched::Watched;
