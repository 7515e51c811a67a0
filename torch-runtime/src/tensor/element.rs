//! The Rust types that go into and come out of tensors.

use std::any::type_name;

use half::{bf16, f16};
use torch_shaders::DType;

use crate::error::{Error, Result};

/// A Rust type that tensors are made from and read into.
///
/// | Rust type | becomes | is read from |
/// |---|---|---|
/// | `f32`, `f64` | `F32` | `F32`, `F16` |
/// | `f16` | `F16` | `F16` |
/// | `bf16` | `F32` | |
/// | `i32` | `I32` | `I32`, `Bool` |
/// | `i64` | `I32`, if it fits | `I32`, `U32`, `Bool` |
/// | `i8`, `i16`, `u8`, `u16` | `I32` | `I32` and `U32`, if it fits; `Bool` |
/// | `u32` | `U32` | `U32`, `Bool` |
/// | `u64` | `U32`, if it fits | `U32`, `Bool` |
/// | `usize` | `I32`, if it fits | `I32`, unless it is negative; `U32`, `Bool` |
/// | `bool` | `Bool` | `Bool` |
pub trait Element: sealed::Convert + Copy + Send + Sync + 'static {
    /// The dtype of a tensor made from it.
    const DTYPE: DType;
}

mod sealed {
    use super::{DType, Result};

    pub trait Convert: bytemuck::NoUninit + bytemuck::CheckedBitPattern {
        /// Whether its bytes are already those of its dtype.
        const VERBATIM: bool;
        /// The dtypes that it is read from.
        const READS: &[DType];
        /// The integers that it holds, if `READS` has others.
        const RANGE: Option<(i64, i64)>;

        /// The stored word for one element's little-endian bytes.
        fn word(bytes: &[u8]) -> Result<u32>;
        /// Converts a value of one of `READS`, all of which an `f64` holds exactly.
        fn from_exact(value: f64) -> Self;
    }
}

fn narrow<T: TryFrom<i128>>(value: i128) -> Result<T> {
    T::try_from(value).map_err(|_| Error::OutOfRange { value, target: "32 bits" })
}

macro_rules! elements {
    ($($type:ty as $bits:ty: $dtype:ident, $verbatim:literal, [$($reads:ident),*], $word:expr, $from_exact:expr $(, within: $range:expr)?;)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        impl sealed::Convert for $type {
            const VERBATIM: bool = $verbatim;
            const READS: &[DType] = &[$(DType::$reads),*];
            const RANGE: Option<(i64, i64)> = [$(Some($range),)? None][0];

            fn word(bytes: &[u8]) -> Result<u32> {
                let word: fn($bits) -> Result<u32> = $word;
                word(bytemuck::pod_read_unaligned(bytes))
            }

            #[inline]
            fn from_exact(value: f64) -> Self {
                let from_exact: fn(f64) -> Self = $from_exact;
                from_exact(value)
            }
        }
    )*};
}

elements! {
    f32 as u32: F32, true, [F32, F16], Ok, |x| x as f32;
    f64 as f64: F32, false, [F32, F16], |x| Ok((x as f32).to_bits()), |x| x;
    f16 as u16: F16, true, [F16], |x| Ok(x.into()), f16::from_f64;
    bf16 as bf16: F32, false, [], |x| Ok(x.to_f32().to_bits()), bf16::from_f64;
    i8 as i8: I32, false, [I32, U32, Bool], |x| Ok(x as u32), |x| x as i8, within: (-128, 127);
    i16 as i16: I32, false, [I32, U32, Bool], |x| Ok(x as u32), |x| x as i16, within: (-32_768, 32_767);
    i32 as u32: I32, true, [I32, Bool], Ok, |x| x as i32;
    i64 as i64: I32, false, [I32, U32, Bool], |x| narrow(x.into()).map(i32::cast_unsigned), |x| x as i64;
    u8 as u8: I32, false, [I32, U32, Bool], |x| Ok(x.into()), |x| x as u8, within: (0, 255);
    u16 as u16: I32, false, [I32, U32, Bool], |x| Ok(x.into()), |x| x as u16, within: (0, 65_535);
    u32 as u32: U32, true, [U32, Bool], Ok, |x| x as u32;
    u64 as u64: U32, false, [U32, Bool], |x| narrow(x.into()), |x| x as u64;
    usize as usize: I32, false, [I32, U32, Bool], |x| narrow(x as i128).map(i32::cast_unsigned), |x| x as usize, within: (0, i64::MAX);
    bool as u8: Bool, false, [Bool], |x| Ok((x != 0).into()), |x| x != 0.0;
}

/// Converts stored elements of `dtype`, which is one of `T::READS`.
pub(crate) fn decode<T: Element>(bytes: &[u8], dtype: DType) -> Result<Vec<T>> {
    fn stored<S: bytemuck::Pod>(bytes: &[u8]) -> impl Iterator<Item = S> {
        bytes.chunks_exact(size_of::<S>()).map(bytemuck::pod_read_unaligned)
    }
    fn each<S: bytemuck::Pod + Into<f64>, T: Element>(bytes: &[u8]) -> Vec<T> {
        stored::<S>(bytes).map(|value| T::from_exact(value.into())).collect()
    }
    if T::VERBATIM && dtype == T::DTYPE {
        let elements = bytes.chunks_exact(size_of::<T>());
        return Ok(elements.map(bytemuck::checked::pod_read_unaligned).collect());
    }
    if let Some((least, most)) = T::RANGE {
        let widen =
            |word: i32| if dtype == DType::I32 { word.into() } else { (word as u32).into() };
        if let Some(value) = stored(bytes).map(widen).find(|it: &i64| !(least..=most).contains(it))
        {
            return Err(Error::OutOfRange { value: value.into(), target: type_name::<T>() });
        }
    }
    Ok(match dtype {
        DType::F32 => each::<f32, T>(bytes),
        DType::F16 => each::<f16, T>(bytes),
        DType::I32 => each::<i32, T>(bytes),
        _ => each::<u32, T>(bytes),
    })
}
