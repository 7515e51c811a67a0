//! Rotary position embedding.

use torch_macros::tensor_ops;
use torch_shaders::DType;

use crate::shape::ShapeEdits;
use crate::tensor::{Operand, Temp, misuse};

/// Which elements of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RotaryPairs {
    /// Element `i` with element `i + size / 2`, as in GPT-NeoX and Hugging Face's Llama.
    Halves,
    /// Element `2i` with element `2i + 1`, as in GPT-J and a GGUF file's Llama.
    Interleaved,
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Rotary position embedding of `[…, positions, size]`, whose first position is `start`. Element
    /// `i` turns with element `i + size / 2`, as in Llama, by `position * base^(-2i / size)`.
    pub fn rotary_embedding(self, start: usize, base: f64) -> Self {
        if self.dim() < 2 {
            misuse!("the shape {} does not end with positions and an even size", self.shape());
        }
        let pairs = self.in_pairs(RotaryPairs::Halves);
        let frequency = (pairs.positions(-1) * (-base.ln() / pairs.size(-1) as f64)).exp();
        self.turned(pairs, -2, (pairs.positions(-3) + start) * frequency)
    }

    /// Rotary position embedding of `[…, size]`, where pair `i` turns by its position times `frequencies[i]`.
    /// `positions` broadcasts to the dimensions before the last.
    pub fn rotary_embedding_at(
        self,
        positions: impl Operand<'s>,
        frequencies: impl Operand<'s>,
        layout: RotaryPairs,
    ) -> Self {
        let (positions, frequencies) =
            (self.scope().lift(positions), self.scope().lift(frequencies));
        let (pairs, mut rows) = (self.in_pairs(layout), self.shape());
        rows.remove(self.dim() - 1);
        if frequencies.shape() != [self.size(-1) / 2] || positions.layout().expand(rows).is_none() {
            misuse!(
                "positions of the shape {} and frequencies of the shape {} do not fit the shape {}",
                positions.shape(),
                frequencies.shape(),
                self.shape()
            );
        }
        let (within, frequencies) = match layout {
            RotaryPairs::Halves => (-2, frequencies),
            RotaryPairs::Interleaved => (-1, frequencies.unsqueeze(1)),
        };
        // Broadcast first, so that the angles are worked out in the kernel that uses them.
        let positions = positions.along(0, 3).expand(pairs.shape()).to_dtype(DType::F32);
        self.turned(pairs, within, positions * frequencies)
    }

    /// The last dimension as two, of which one has the size 2.
    fn in_pairs(self, layout: RotaryPairs) -> Self {
        let half = match self.shape()[..] {
            [.., size] if size % 2 == 0 => size / 2,
            _ => misuse!("the shape {} does not end with positions and an even size", self.shape()),
        };
        self.widened()
            .unflatten(-1, if layout == RotaryPairs::Halves { [2, half] } else { [half, 2] })
    }

    /// Turns `pairs`, whose two elements lie along `within`, and gives them our shape and dtype.
    fn turned(self, pairs: Self, within: i32, angle: Self) -> Self {
        let turned = pairs * angle.cos()
            + pairs.flip(within) * (pairs.positions(within) * 2 - 1) * angle.sin();
        turned.reshape(self.shape()).to_dtype(self.dtype())
    }
}
