//! The layout of a function's buffer: a struct with an array for each matrix or table, and then 16 bytes of zeros.

use crate::DType;

/// One array of the buffer. It starts at a multiple of 16 bytes, and is padded to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    /// How its numbers are arranged.
    pub storage: Storage,
    /// The dtype of its numbers in the function.
    pub dtype: DType,
    /// Whether it holds two halves in each word.
    pub is_halved: bool,
}

/// How a member's numbers are arranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Storage {
    /// Blocks of 4×4, as `[outputs / 4, inputs / 4, 4 inputs, 4 outputs]`, with zeros past either edge.
    Matrix { inputs: usize, outputs: usize },
    /// `len` numbers in order, which are loaded `width` at a time: 1, 2 or 4.
    Table { len: usize, width: usize },
}

impl Member {
    /// How many numbers it holds, padding included.
    pub fn padded_len(self) -> usize {
        match self.storage {
            Storage::Matrix { inputs, outputs } => 16 * inputs.div_ceil(4) * outputs.div_ceil(4),
            Storage::Table { len, .. } => len.next_multiple_of(if self.is_halved { 8 } else { 4 }),
        }
    }

    /// How many numbers one load or product gives.
    pub(super) fn width(self) -> usize {
        match self.storage {
            Storage::Matrix { outputs: width, .. } | Storage::Table { width, .. } => width,
        }
    }

    /// The WGSL type of the array.
    pub(super) fn array_type(self) -> String {
        let (element, numbers) = match (self.storage, self.is_halved) {
            (Storage::Matrix { .. }, false) => ("mat4x4f".to_owned(), 16),
            (Storage::Matrix { .. }, true) => (vector_type(DType::U32, 4), 8),
            (Storage::Table { width, .. }, false) => (vector_type(self.dtype, width), width),
            (Storage::Table { width, .. }, true) => {
                (vector_type(DType::U32, width.div_ceil(2)), width.max(2))
            }
        };
        format!("array<{element}, {}>", self.padded_len() / numbers)
    }

    /// The name of the member at `position`. It ends in no digit, since naga would rename it and Bevy then refuses it.
    pub(super) fn name(self, position: usize) -> String {
        let kind = if matches!(self.storage, Storage::Matrix { .. }) { "matrix" } else { "table" };
        format!("{kind}_{}", letters(position))
    }
}

/// `a` to `z`, and then `aa`, `ab` and so on.
pub(super) fn letters(position: usize) -> String {
    let before = if position < 26 { String::new() } else { letters(position / 26 - 1) };
    format!("{before}{}", char::from(b'a' + (position % 26) as u8))
}

/// The WGSL type of `width` numbers: a scalar, a vector, or past four an array.
pub(super) fn vector_type(dtype: DType, width: usize) -> String {
    let scalar = dtype.register();
    match width {
        1 => scalar.to_owned(),
        2..=4 => format!("vec{width}{}", &scalar[..1]),
        _ => format!("array<{scalar}, {width}>"),
    }
}
