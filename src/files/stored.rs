//! The element types of files, under each format's name for them.

use crate::{DType, Result, Tensor, bf16, f16};

/// An element type as a file has it.
pub(super) struct Stored {
    pub(super) safetensors: &'static str,
    /// Without the byte order.
    pub(super) numpy: Option<&'static str>,
    pub(super) bytes: usize,
    /// What it becomes on the GPU.
    pub(super) dtype: DType,
    pub(super) upload: fn(&[u8], &[usize]) -> Result<Tensor>,
}

macro_rules! stored {
    ($($type:ty: $safetensors:literal, $numpy:expr;)*) => {
        /// For each dtype, the first is the one that it is saved as.
        const ALL: &[Stored] = &[$(Stored {
            safetensors: $safetensors,
            numpy: $numpy,
            bytes: size_of::<$type>(),
            dtype: <$type as crate::Element>::DTYPE,
            upload: |bytes, shape| Tensor::from_le_bytes::<$type>(bytes, shape),
        }),*];
    };
}

stored! {
    f32: "F32", Some("f4");
    f16: "F16", Some("f2");
    i32: "I32", Some("i4");
    u32: "U32", Some("u4");
    bool: "BOOL", Some("b1");
    bf16: "BF16", None;
    f64: "F64", Some("f8");
    i8: "I8", Some("i1");
    i16: "I16", Some("i2");
    i64: "I64", Some("i8");
    u8: "U8", Some("u1");
    u16: "U16", Some("u2");
    u64: "U64", Some("u8");
}

impl Stored {
    pub(super) fn find(matches: impl Fn(&Self) -> bool) -> Option<&'static Self> {
        ALL.iter().find(|stored| matches(stored))
    }

    pub(super) fn of(tensor: &Tensor) -> &'static Self {
        Self::find(|stored| stored.dtype == tensor.dtype()).expect("every dtype can be saved")
    }
}

/// Reads a tensor as the little-endian bytes of [`Stored::of`]. Blocks.
pub(super) fn download(tensor: &Tensor) -> Result<Vec<u8>> {
    Ok(match tensor.dtype() {
        DType::F32 => tensor.try_to_vec()?.into_iter().flat_map(f32::to_le_bytes).collect(),
        DType::F16 => tensor.try_to_vec()?.into_iter().flat_map(f16::to_le_bytes).collect(),
        DType::I32 => tensor.try_to_vec()?.into_iter().flat_map(i32::to_le_bytes).collect(),
        DType::U32 => tensor.try_to_vec()?.into_iter().flat_map(u32::to_le_bytes).collect(),
        _ => tensor.try_to_vec::<u8>()?,
    })
}
