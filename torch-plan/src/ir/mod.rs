//! The intermediate representation: strided views, and the trace that a scope hands to the planner.

mod builder;
mod class;
mod compose;
mod layout;
mod reduce_shape;
mod shader;
mod strides;
mod trace;

pub(crate) use builder::Describer;
pub use builder::{NewNode, Pairing, TraceBuilder, View};
pub use class::{Class, Rows, Sharing};
pub use layout::{Axis, Layout};
pub use reduce_shape::ReduceShape;
pub use shader::{Invocation, Invocations, Shader};
pub use strides::Strides;
pub(crate) use trace::{Edge, Extent, Link};
pub use trace::{Geometry, Node, NodeId, Trace};
