//! The graph as plain data: strided layouts, and the trace that a scope hands to the planner.

mod custom;
mod frame;
mod layout;
mod trace;

pub(crate) use custom::{Invocation, Invocations, Shader};
pub(crate) use frame::Frame;
pub(crate) use layout::{Layout, Walk};
pub(crate) use trace::{
    Axis, Edge, Extent, Geometry, Link, Node, NodeId, Op, Sizes, Sliding, Trace, Words, Writing,
};
