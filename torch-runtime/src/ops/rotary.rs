//! Rotary position embedding.

use torch_macros::tensor_ops;
use torch_shaders::DType;

use super::axis;
use super::kept::Kept;
use super::rotary_scaling::RotaryScaling;
use crate::scope::Call;
use crate::shape::{Int, Shape, ShapeEdits};
use crate::tensor::operand::{Arg, Scalar};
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

impl RotaryPairs {
    /// `shape` with its last dimension as two, and which of those goes through a pair.
    #[track_caller]
    fn split(self, mut shape: Shape) -> (Shape, i32) {
        let half = match shape[..] {
            [.., size] if size % 2 == 0 && shape.len() < crate::MAX_RANK => size / 2,
            _ => misuse!(
                "the shape {shape} does not end with an even size, or has too many dimensions"
            ),
        };
        let (sizes, within) = match self {
            Self::Halves => ([2, half], -2),
            Self::Interleaved => ([half, 2], -1),
        };
        shape.remove(shape.len() - 1);
        sizes.into_iter().for_each(|size| shape.push(size));
        (shape, within)
    }

    /// The frequency of each pair, in a shape that broadcasts to one that is [`split`](Self::split).
    #[track_caller]
    fn for_each_element(self, frequencies: Temp<'_>) -> Temp<'_> {
        if self == Self::Halves { frequencies } else { frequencies.unsqueeze(1) }
    }

    /// `factors`, whose last dimension is a head, times a number or one for each pair.
    #[track_caller]
    fn magnified<'s>(self, factors: Temp<'s>, magnitude: Arg) -> Temp<'s> {
        let magnitude = factors.scope().innermost(&[magnitude]).bring_as(magnitude, DType::F32);
        let (shape, (split, _)) = (factors.shape(), self.split(factors.shape()));
        match magnitude.shape()[..] {
            [] => factors * magnitude,
            [half] if 2 * half == factors.size(-1) => {
                (factors.reshape(split) * self.for_each_element(magnitude)).reshape(shape)
            }
            _ => misuse!(
                "magnitudes of the shape {} do not fit the shape {shape}",
                magnitude.shape()
            ),
        }
    }
}

/// How [`Temp::rotary_embedding`] turns a head. A bare `f64` is [`Rotary::base`] with [`RotaryPairs::Halves`].
///
/// ```
/// use torch::{Rotary, RotaryPairs};
///
/// let x = torch::tensor(&[1.0f32, 0.0], [1, 2]);
/// let quarter = torch::tensor(&[std::f32::consts::FRAC_PI_2], [1]);
/// let turned = x.rotary_embedding(1, Rotary::frequencies(&quarter, RotaryPairs::Interleaved));
/// assert_eq!(turned.round().to_vec::<f32>(), [0.0, 1.0]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Rotary<'a> {
    angles: Angles<'a>,
    pairs: RotaryPairs,
    position_dim: i64,
    /// What each pair is multiplied by. A table has this in it.
    magnitude: Option<Kept<'a>>,
}

#[derive(Clone, Debug)]
enum Angles<'a> {
    Base(f64),
    Scaled(f64, RotaryScaling),
    Frequencies(Kept<'a>),
    /// What each element is multiplied by, and what its partner is, as `[2, rows, size]`.
    Table(Temp<'a>),
}

impl<'a> Rotary<'a> {
    fn new(angles: Angles<'a>, pairs: RotaryPairs) -> Self {
        Self { angles, pairs, position_dim: -2, magnitude: None }
    }

    /// Pair `i` turns by its position times `base^(-2i / size)`.
    pub fn base(base: f64, pairs: RotaryPairs) -> Self {
        Self::new(Angles::Base(base), pairs)
    }

    /// As [`base`](Self::base), with the frequencies and the magnitude of a model whose context was extended.
    pub fn scaled(base: f64, scaling: RotaryScaling, pairs: RotaryPairs) -> Self {
        let magnitude = scaling.magnitude();
        Self::new(Angles::Scaled(base, scaling), pairs).magnitude(magnitude)
    }

    /// Pair `i` turns by its position times `frequencies[i]`.
    pub fn frequencies(frequencies: impl Operand<'a>, pairs: RotaryPairs) -> Self {
        Self::new(Angles::Frequencies(Kept::new(frequencies)), pairs)
    }

    /// Works out the sines and cosines once, for the queries and keys of every layer to share. The table has a row
    /// for each of the vector `positions`, and the positions that the op is then given name those rows.
    #[track_caller]
    pub fn table(positions: Temp<'a>, frequencies: impl Operand<'a>, pairs: RotaryPairs) -> Self {
        let _call = Call::enter("Rotary::table");
        let frequencies = positions.scope().lift(frequencies);
        let (&[rows], &[half]) = (&positions.shape()[..], &frequencies.shape()[..]) else {
            misuse!(
                "it takes two vectors, not the shapes {} and {}",
                positions.shape(),
                frequencies.shape()
            )
        };
        let shape = Shape::from([2, rows, 2 * half]);
        let (split, within) = pairs.split(shape);
        let positions = positions.along(0, 3).expand(split).to_dtype(DType::F32);
        let angles = positions * pairs.for_each_element(frequencies);
        let sines = signed_sines(angles, within);
        let table = angles.positions(0).eq(0).where_cond(angles.cos(), sines);
        Self::new(Angles::Table(table.reshape(shape)), pairs)
    }

    /// Multiplies the result by a number, or by a vector with one for each pair, as YaRN does.
    /// With a [`table`](Self::table), that is done once, to the table.
    #[track_caller]
    pub fn magnitude(self, magnitude: impl Operand<'a>) -> Self {
        let _call = Call::enter("Rotary::magnitude");
        match self.angles {
            Angles::Table(table) => {
                let table = self.pairs.magnified(table, magnitude.arg());
                Self { angles: Angles::Table(table), ..self }
            }
            _ => Self { magnitude: Some(Kept::new(magnitude)), ..self },
        }
    }

    /// The dimension that counts positions, where the op is given only the first. It is -2 by default, as in
    /// `[…, heads, tokens, size]`.
    pub fn position_dim(self, dim: impl Int) -> Self {
        Self { position_dim: dim.get(), ..self }
    }
}

impl From<f64> for Rotary<'_> {
    fn from(base: f64) -> Self {
        Self::base(base, RotaryPairs::Halves)
    }
}

impl From<&Self> for Rotary<'_> {
    fn from(rotary: &Self) -> Self {
        rotary.clone()
    }
}

/// What each element's partner is multiplied by: the sine, negated for the first of a pair.
#[track_caller]
fn signed_sines(angles: Temp<'_>, within: i32) -> Temp<'_> {
    angles.sin() * (angles.positions(within) * 2 - 1)
}

/// The positions that [`Temp::rotary_embedding`] was given.
#[derive(Clone, Copy)]
enum Positions<'s> {
    /// They count up from `first` along `axis`.
    From { first: i64, axis: usize },
    /// They broadcast to the dimensions before the last.
    Each(Temp<'s>),
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Rotary position embedding of `[…, size]`: each pair of elements turns by an angle that grows with its position.
    ///
    /// `positions` is a whole number, the first position of `[…, positions, size]`, or a tensor that broadcasts to the
    /// dimensions before the last. `rotary` is a base such as `10_000.0`, which turns element `i` with element
    /// `i + size / 2` as Llama does, or a [`Rotary`].
    pub fn rotary_embedding(
        self,
        positions: impl Operand<'s>,
        rotary: impl Into<Rotary<'s>>,
    ) -> Self {
        let (Rotary { angles, pairs, position_dim, magnitude }, shape) =
            (rotary.into(), self.shape());
        let (split, within) = pairs.split(shape);
        let positions = self.rotary_positions(positions.arg(), position_dim);
        let [mut cosines, mut sines] = match angles {
            Angles::Table(table) => self.rows_of_table(table, positions),
            Angles::Base(base) => {
                let all = self.reshape(split);
                let pair = all.positions(if within == -1 { -2 } else { -1 });
                let frequencies = (pair * (-base.ln() / (self.size(-1) / 2) as f64)).exp();
                self.factors(all.spread_positions(positions) * frequencies, within)
            }
            Angles::Scaled(base, scaling) => {
                let frequencies = match scaling.frequencies(base, self.size(-1)) {
                    Ok(all) => self.scope().tensor(&all, [all.len()]),
                    Err(reason) => misuse!("{reason}"),
                };
                let positions = self.reshape(split).spread_positions(positions);
                self.factors(positions * pairs.for_each_element(frequencies), within)
            }
            Angles::Frequencies(kept) => {
                let frequencies = self.scope().innermost(&[kept.arg()]).bring(kept.arg());
                if frequencies.shape() != [self.size(-1) / 2] {
                    misuse!(
                        "frequencies of the shape {} do not fit the shape {shape}",
                        frequencies.shape()
                    );
                }
                let positions = self.reshape(split).spread_positions(positions);
                self.factors(positions * pairs.for_each_element(frequencies), within)
            }
        };
        if let Some(magnitude) = magnitude {
            cosines = pairs.magnified(cosines, magnitude.arg());
            sines = pairs.magnified(sines, magnitude.arg());
        }
        let partners = self.reshape(split).flip(within).reshape(shape);
        (self.widened() * cosines + partners.widened() * sines).to_dtype(self.dtype())
    }

    fn rotary_positions(self, given: Arg, dim: i64) -> Positions<'s> {
        let (shape, mut rows) = (self.shape(), self.shape());
        rows.remove(shape.len() - 1);
        match given {
            Arg::Number(Scalar::Int(first)) => match axis(dim, shape) {
                axis if axis < rows.len() => Positions::From { first, axis },
                _ => misuse!("the last dimension of the shape {shape} cannot count positions"),
            },
            Arg::Number(number) => {
                misuse!("the first position must be a whole number, not {}", number.as_f64())
            }
            _ => {
                let each = self.scope().innermost(&[given]).bring(given);
                if each.layout().expand(rows).is_none() {
                    misuse!("positions of the shape {} do not fit the shape {shape}", each.shape());
                }
                Positions::Each(each)
            }
        }
    }

    /// The position of each element of this value, whose last dimension is split into pairs.
    fn spread_positions(self, positions: Positions<'s>) -> Self {
        match positions {
            Positions::From { first, axis } => (self.positions(axis) + first).to_dtype(DType::F32),
            // Broadcast first, so that the angles are worked out in the kernel that uses them.
            Positions::Each(each) => each.along(0, 3).expand(self.shape()).to_dtype(DType::F32),
        }
    }

    /// What each element and its partner are multiplied by, in this value's shape.
    fn factors(self, angles: Self, within: i32) -> [Self; 2] {
        [angles.cos().reshape(self.shape()), signed_sines(angles, within).reshape(self.shape())]
    }

    /// The same from an [`Angles::Table`], in a shape that broadcasts to this value's.
    fn rows_of_table(self, table: Self, positions: Positions<'s>) -> [Self; 2] {
        let (shape, rows) = (self.shape(), table.size(1));
        if table.size(2) != self.size(-1) {
            misuse!("a table of {} frequencies does not fit the shape {shape}", table.size(2) / 2);
        }
        let [cosines, sines] = [table.select(0, 0), table.select(0, 1)];
        match positions {
            Positions::From { first, axis } => {
                let (count, mut spread) = (shape[axis], shape);
                if !usize::try_from(first).is_ok_and(|first| first.saturating_add(count) <= rows) {
                    misuse!("{count} positions from {first} do not fit in a table of {rows} rows");
                }
                spread[..shape.len() - 1].fill(1);
                spread[axis] = count;
                [cosines, sines].map(|all| all.narrow(0, first, count).reshape(spread))
            }
            Positions::Each(each) => [each.embedding(cosines), each.embedding(sines)],
        }
    }
}
