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

/// What the library knows of one dtype.
struct Facts {
    name: &'static str,
    bytes: usize,
    is_float: bool,
    /// The WGSL type that holds one element in a register.
    register: &'static str,
    /// The dtype that sums and composed ops work in.
    accumulator: DType,
}

impl DType {
    #[inline]
    const fn facts(self) -> Facts {
        let (name, bytes, is_float, register, accumulator) = match self {
            Self::F32 => ("f32", 4, true, "f32", self),
            Self::F16 => ("f16", 2, true, "f32", Self::F32),
            Self::I32 => ("i32", 4, false, "i32", self),
            Self::U32 => ("u32", 4, false, "u32", self),
            Self::Bool => ("bool", 4, false, "u32", self),
        };
        Facts { name, bytes, is_float, register, accumulator }
    }

    /// The bytes that one element takes on the GPU.
    #[inline]
    pub const fn size(self) -> usize {
        self.facts().bytes
    }

    /// Whether this is `F32` or `F16`.
    #[inline]
    pub const fn is_floating_point(self) -> bool {
        self.facts().is_float
    }

    /// The dtype that this dtype's sums are made in, before they are rounded once: `F32` for `F16`.
    #[inline]
    pub const fn accumulator(self) -> Self {
        self.facts().accumulator
    }

    pub(crate) const fn register(self) -> &'static str {
        self.facts().register
    }
}

/// The WGSL type that kernels compute `dtype` in.
pub const fn register_type(dtype: DType) -> &'static str {
    dtype.register()
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.facts().name)
    }
}
