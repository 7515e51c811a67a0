//! The passes, in the order that they run: `merge` as a trace is built, then `dependencies`, `fuse`,
//! `combine` and `schedule` for each structure, and `order`, `repeats`, `arena` and `derived` for each geometry.
//!
//! The passes see only a node's [`Class`](crate::Class), and each takes time near linear in the trace.

mod arena;
mod combine;
mod dependencies;
mod derived;
mod fuse;
mod group;
mod merge;
mod order;
mod ranks;
mod reach;
mod repeats;
mod schedule;

pub use arena::{ArenaLayout, Lease, Spot};
pub(crate) use combine::PROLOGUE_REDUCTIONS;
pub use dependencies::NotInPlace;
pub use derived::{Derivation, Derivations};
pub use group::Group;
pub(crate) use merge::Merger;
pub(crate) use repeats::Repeats;
pub(crate) use schedule::Savings;
pub use schedule::{Home, Schedule, Slot, SlotId};
