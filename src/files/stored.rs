//! The element types of files, under each format's name for them.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};

use super::source::Bytes;
use crate::{DType, Result, Tensor, bf16, f16};

/// How many elements are read at a time to look at their values.
const SCAN_CHUNK: usize = 1 << 18;

/// Gives a range of a tensor's little-endian bytes.
type Read<'r, 'a> = &'r dyn Fn(Range<usize>) -> Result<Cow<'a, [u8]>>;

/// An element type as a file has it.
#[allow(unreachable_pub, reason = "a sealed trait names it")]
pub struct Stored {
    pub(super) safetensors: &'static str,
    /// Without the byte order.
    pub(super) numpy: Option<&'static str>,
    pub(super) bytes: usize,
    /// What it becomes on the GPU.
    pub(super) dtype: DType,
    pub(super) upload_with: fn(&[usize], Read) -> Result<Tensor>,
    /// The first finite value outside a range.
    first_outside: fn(&[u8], RangeInclusive<f64>) -> Option<f64>,
}

macro_rules! stored {
    ($($type:ty: $safetensors:literal, $numpy:expr, $number:expr;)*) => {
        /// For each dtype, the first is the one that it is saved as.
        const ALL: &[Stored] = &[$(Stored {
            safetensors: $safetensors,
            numpy: $numpy,
            bytes: size_of::<$type>(),
            dtype: <$type as crate::Element>::DTYPE,
            upload_with: |shape, read| Tensor::from_le_chunks::<$type, _>(shape, read),
            first_outside: |bytes, range| {
                let numbers = bytes.as_chunks().0.iter().copied().map($number);
                numbers.filter(|number: &f64| number.is_finite()).find(|it| !range.contains(it))
            },
        }),*];
    };
}

stored! {
    f32: "F32", Some("f4"), |bytes| f32::from_le_bytes(bytes).into();
    f16: "F16", Some("f2"), |bytes| f16::from_le_bytes(bytes).into();
    i32: "I32", Some("i4"), |bytes| i32::from_le_bytes(bytes).into();
    u32: "U32", Some("u4"), |bytes| u32::from_le_bytes(bytes).into();
    bool: "BOOL", Some("b1"), |[byte]: [u8; 1]| f64::from(byte != 0);
    bf16: "BF16", None, |bytes| bf16::from_le_bytes(bytes).into();
    f64: "F64", Some("f8"), f64::from_le_bytes;
    i8: "I8", Some("i1"), |bytes| i8::from_le_bytes(bytes).into();
    i16: "I16", Some("i2"), |bytes| i16::from_le_bytes(bytes).into();
    i64: "I64", Some("i8"), |bytes| i64::from_le_bytes(bytes) as f64;
    u8: "U8", Some("u1"), |bytes| u8::from_le_bytes(bytes).into();
    u16: "U16", Some("u2"), |bytes| u16::from_le_bytes(bytes).into();
    u64: "U64", Some("u8"), |bytes| u64::from_le_bytes(bytes) as f64;
}

impl Stored {
    pub(super) fn find(matches: impl Fn(&Self) -> bool) -> Option<&'static Self> {
        ALL.iter().find(|stored| matches(stored))
    }

    /// Uploads `bytes`, which are known to fit `shape`, a chunk at a time.
    pub(super) fn upload(&self, bytes: Bytes, shape: &[usize]) -> Result<Tensor> {
        (self.upload_with)(shape, &|range| bytes.slice(range).read())
    }

    /// The first finite value among `bytes` that would become infinite, or another integer, as `dtype`.
    pub(super) fn first_misfit(&self, bytes: Bytes, dtype: DType) -> Result<Option<f64>> {
        // A float is rounded to the largest finite one from up to half a step above it.
        let floats = |past: f64| -past.next_down()..=past.next_down();
        let range = match dtype {
            _ if dtype == self.dtype && self.bytes <= dtype.size() => return Ok(None),
            DType::F16 => floats(65_520.0),
            DType::F32 if self.bytes <= dtype.size() => return Ok(None),
            DType::F32 => floats(f64::from(f32::MAX) + 2f64.powi(103)),
            DType::I32 => i32::MIN.into()..=i32::MAX.into(),
            DType::U32 => 0.0..=u32::MAX.into(),
            _ => 0.0..=1.0,
        };
        let chunk = SCAN_CHUNK * self.bytes;
        for start in (0..bytes.len()).step_by(chunk) {
            let numbers = bytes.slice(start..start.saturating_add(chunk)).read()?;
            if let Some(value) = (self.first_outside)(&numbers, range.clone()) {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    /// The first double among `bytes` that would load as an infinity. An upload checks integers itself.
    pub(super) fn first_overflow(&self, bytes: Bytes) -> Result<Option<f64>> {
        if self.dtype.is_floating_point() { self.first_misfit(bytes, self.dtype) } else { Ok(None) }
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
