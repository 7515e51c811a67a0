//! What a device remembers of its runs: where their ops were recorded, where their values lay, what
//! was read, and how long their kernels took. Scopes write it, and profilers read it.

mod arena_log;
mod arenas;
pub(crate) mod kernels;
mod reads;
pub(crate) mod session;
mod site;
pub(crate) mod span;

pub(crate) use arena_log::{ArenaLog, RunMap};
pub use arenas::{Arena, ArenaSlot, Arenas, Residence};
pub use kernels::KernelEvent;
pub(crate) use reads::{EscapeSite, ExpectedReads};
pub(crate) use site::Site;
pub use site::{ScopeInfo, Variable};
