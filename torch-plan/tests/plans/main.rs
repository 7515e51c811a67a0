//! The planner, with no GPU. `UPDATE_EXPECT=1` rewrites the snapshots.

mod graph;
mod merging;
mod order;
mod primitives;
mod random;
mod repeats;
mod rules;
mod shapes;
mod snapshots;
mod validators;
