//! Element types, and how a kernel computes with each.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// 16-bit float. Kernels compute in 32 bits and round each op's result.
    F16,
    /// 32-bit signed integer: the type of indices.
    I32,
    /// 32-bit unsigned integer.
    U32,
    /// A truth value. It takes four bytes, since WGSL cannot store a smaller one.
    Bool,
}

impl DType {
    /// The bytes that one element takes on the GPU.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 | Self::I32 | Self::U32 | Self::Bool => 4,
        }
    }

    /// Whether this is `F32` or `F16`.
    #[inline]
    pub const fn is_floating_point(self) -> bool {
        matches!(self, Self::F32 | Self::F16)
    }

    /// The WGSL type that holds one element in a register.
    pub(crate) const fn register(self) -> &'static str {
        match self {
            Self::F32 | Self::F16 => "f32",
            Self::I32 => "i32",
            Self::U32 | Self::Bool => "u32",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::Bool => "bool",
        })
    }
}
