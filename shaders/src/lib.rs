//! The kernel library of torch-scope: a [`KernelSpec`] in, WGSL out.
//!
//! A kernel is a template body from [`wgsl`] around a generated, fused [`Program`]. It holds
//! no sizes: those arrive as argument words, so one pipeline serves every shape.
//!
//! This crate is internal to torch-scope and has no stable interface of its own.

mod binding;
mod body;
mod bundle;
mod dtype;
mod emit;
mod function;
mod kernel;
mod math;
mod matrix_units;
mod op;
mod program;
mod quads;
mod template;
mod texels;
pub mod wgsl;

pub use binding::{Binding, Space};
pub use body::{
    Attention, AttentionParams, Blocks, Body, Coding, CooperativeLinear, Draw, DrawParams, Form,
    Fragments, Heads, HeldRow, Linear, MapPart, MatmulParams, MatrixOperand, Matvec, OperandWork,
    Order, Packing, PaddedWindows, PartialsParams, Role, RowTraversal, RowsParams, SplitParams,
    THREADS, Team, Tile, Unit,
};
pub use bundle::Bundled;
pub use dtype::{DType, register_type};
pub use function::{Function, Lookup, Member, Scalar, Signature, Storage};
pub use kernel::{ArgSpace, Features, KernelSpec, LAST_ARGS};
pub use matrix_units::MatrixUnits;
pub use op::{MapOp, ReduceOp};
pub use program::{
    Addressing, Destination, Expr, Indexed, Instruction, Level, Program, QuadLayout, Store,
    ValueId, Width, reciprocal,
};
pub use template::{Template, Vars};
pub use texels::{Curve, TexelAccess, TexelFormat, Texels};
