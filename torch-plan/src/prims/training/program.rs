//! What a fused training kernel computes, as values that have a short row for each row of a batch.

use smallvec::SmallVec;
use torch_shaders::{DType, MapOp};

/// The quads from one row of any weight to the next. So one instruction can fetch from either of two weights.
pub(super) const WEIGHT_PITCH: u32 = 16;

/// Work in which no row of the batch sees another, and sums over all rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RowProgram {
    pub(crate) rows: u32,
    /// Each value comes after those that it uses.
    pub(crate) values: Vec<RowValue>,
    /// The values that are stored whole.
    pub(crate) results: Vec<usize>,
    pub(crate) sums: Vec<RowSum>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RowValue {
    pub(crate) source: Source,
    pub(crate) width: u32,
    pub(crate) dtype: DType,
}

/// How a value is made. `operand` and `weight` are positions among the node's operands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// A matrix `[rows, width]`.
    Rows { operand: usize },
    /// A matrix `[1, width]` of floats, which all rows share.
    Vector { operand: usize },
    /// A constant.
    Number { operand: usize },
    /// An earlier value times a matrix.
    Product { of: usize, weight: usize },
    /// An elementwise function of earlier values.
    Apply(MapOp, SmallVec<[usize; 3]>),
}

/// The sum over all rows of `leftᵀ · right`, as a weight's gradient is, or of `right` alone, as a bias's is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowSum {
    pub(crate) left: Option<usize>,
    pub(crate) right: usize,
}

/// Where a small matrix lies among others, with its rows padded to whole quads.
#[derive(Clone, Copy)]
pub(crate) struct Padded {
    /// The quads before the matrix.
    pub(crate) start: u32,
    pub(crate) height: u32,
    pub(crate) width: u32,
    /// The rows that the matrix takes, with its padding, and the quads from one to the next.
    pub(super) lines: u32,
    pub(crate) pitch: u32,
}

impl Padded {
    pub(crate) fn quads(self) -> u32 {
        self.width.div_ceil(4)
    }

    pub(crate) fn end(self) -> u32 {
        self.start + self.lines * self.pitch
    }

    /// Matrices of these heights, widths, lines and pitches, one after another.
    fn in_turn(sizes: impl Iterator<Item = [u32; 4]>) -> impl Iterator<Item = Self> {
        sizes.scan(0, |start, [height, width, lines, pitch]| {
            let matrix = Self { start: *start, height, width, lines, pitch };
            *start = matrix.end();
            Some(matrix)
        })
    }
}

impl RowProgram {
    pub(super) fn quads(&self, value: usize) -> u32 {
        self.values[value].width.div_ceil(4)
    }

    /// Where each sum lies in the vector of all sums.
    pub(crate) fn places_of_sums(&self) -> Vec<Padded> {
        let sizes = self.sums.iter().map(|sum| {
            let height = sum.left.map_or(1, |left| self.values[left].width);
            let lines = if height < 4 { height } else { height.next_multiple_of(4) };
            [height, self.values[sum.right].width, lines, self.quads(sum.right)]
        });
        Padded::in_turn(sizes).collect()
    }

    /// The operands that all rows share, each with its place in scratch.
    pub(super) fn shared(&self) -> Vec<(usize, Padded)> {
        let mut all: Vec<_> = (self.values.iter())
            .filter_map(|value| match value.source {
                Source::Vector { operand } => Some((operand, [1, value.width, 1, WEIGHT_PITCH])),
                Source::Product { of, weight } => Some((
                    weight,
                    [self.values[of].width, value.width, 4 * self.quads(of), WEIGHT_PITCH],
                )),
                _ => None,
            })
            .collect();
        // An operand that is both a vector and a weight of one row is padded as the weight.
        all.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        all.dedup_by_key(|it| it.0);
        all.iter().map(|it| it.0).zip(Padded::in_turn(all.iter().map(|it| it.1))).collect()
    }

    /// The multiply-adds for each row.
    pub(crate) fn multiplications(&self) -> u32 {
        let products = self.values.iter().map(|value| match value.source {
            Source::Product { of, .. } => self.values[of].width * value.width,
            _ => 0,
        });
        let sums = self.sums.iter().filter_map(|sum| Some([sum.left?, sum.right]));
        products.chain(sums.map(|[a, b]| self.values[a].width * self.values[b].width)).sum()
    }
}
