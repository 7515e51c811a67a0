//! Grids of learnt features over the unit square or cube.

use super::lattice::Lattice;
use super::{coordinates, for_each_point};
use crate::nn::{Forward, LayerName, Module, uniform};
use crate::{Param, Temp, profile_span};

/// Features start this near to zero, so that they tell the network nothing false.
const FIRST_FEATURES: f64 = 1e-4;

/// The sizes of a [`HashGrid`]. The defaults are Instant-NGP's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct HashGridOptions {
    levels: usize,
    features: usize,
    log2_rows: u32,
    resolutions: [usize; 2],
}

impl Default for HashGridOptions {
    fn default() -> Self {
        Self { levels: 16, features: 2, log2_rows: 19, resolutions: [16, 2048] }
    }
}

impl HashGridOptions {
    /// The number of grids: 16 by default.
    pub fn levels(self, levels: usize) -> Self {
        Self { levels, ..self }
    }

    /// The features that each level gives: 2 by default.
    pub fn features(self, features: usize) -> Self {
        Self { features, ..self }
    }

    /// A level has at most two to this power rows of features: 19 by default.
    pub fn log2_rows(self, log2_rows: u32) -> Self {
        Self { log2_rows, ..self }
    }

    /// The cells along each axis of the first level and of the last: 16 and 2,048 by default. Those between grow by a
    /// constant factor, and are rounded down.
    pub fn resolutions(self, coarsest: usize, finest: usize) -> Self {
        Self { resolutions: [coarsest, finest], ..self }
    }

    fn cells_of(&self, level: usize) -> u32 {
        let [coarsest, finest] = self.resolutions.map(|it| it as f64);
        let share = level as f64 / (self.levels - 1).max(1) as f64;
        // Rounding must not take a whole number, such as the finest, down to the one below.
        (coarsest * (finest / coarsest).powf(share) + 1e-7) as u32
    }
}

/// The multiresolution hash encoding of Instant-NGP (Müller et al., 2022).
///
/// Each level is a grid over the unit square or cube, with features at its vertices. A point gets those of its cell's
/// corners, interpolated linearly, from each level in turn. So `[.., dims]` becomes `[.., levels * features]`. A point
/// outside is moved to the nearest edge.
///
/// ```
/// use torch::prelude::*;
///
/// let grid = nn::HashGrid::with_options(3, nn::HashGridOptions::default().levels(8).log2_rows(12));
/// let features = scope!({ escape!(grid.forward(torch::rand([100, 3])).detach()) });
/// assert_eq!(features.shape(), [100, grid.outputs()]);
/// ```
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct HashGrid {
    /// `[rows, features]`, level after level. A level whose vertices all fit has a row for each, with the first coordinate
    /// counting fastest. Any other has `2^log2_rows`, and finds a vertex's row by the paper's hash.
    pub weight: Param,
    #[module(skip)]
    lattice: Lattice,
    name: LayerName,
}

impl HashGrid {
    /// A grid of Instant-NGP's sizes, for points with `dims` coordinates.
    ///
    /// # Panics
    /// Unless `dims` is 1, 2 or 3.
    #[track_caller]
    pub fn new(dims: usize) -> Self {
        Self::with_options(dims, HashGridOptions::default())
    }

    /// A grid of other sizes.
    ///
    /// # Panics
    /// Unless `dims` is 1, 2 or 3, there are 1 to 64 levels of 1 to 2²⁴ rows with a feature or more, and the resolutions
    /// rise from at least 1 to at most 2²⁴.
    #[track_caller]
    pub fn with_options(dims: usize, options: HashGridOptions) -> Self {
        let HashGridOptions { levels, features, log2_rows, resolutions: [coarsest, finest] } =
            options;
        assert!((1..=3).contains(&dims), "HashGrid: it has 1, 2 or 3 dimensions, not {dims}");
        assert!((1..=64).contains(&levels), "HashGrid: it has 1 to 64 levels, not {levels}");
        assert!(features > 0, "HashGrid: a level needs at least one feature");
        assert!(log2_rows <= 24, "HashGrid: `log2_rows` is at most 24, not {log2_rows}");
        assert!(
            (1..=finest).contains(&coarsest) && finest <= 1 << 24,
            "HashGrid: resolutions rise from at least 1 to at most 2²⁴, not from {coarsest} to {finest}"
        );
        let cells: Vec<_> = (0..levels).map(|level| options.cells_of(level)).collect();
        let (lattice, rows) = Lattice::hashed(dims, &cells, 1 << log2_rows);
        let weight = uniform([rows, features], FIRST_FEATURES);
        Self { weight, lattice, name: LayerName::new("HashGrid") }
    }

    /// The number of features for a point.
    pub fn outputs(&self) -> usize {
        self.lattice.levels() * self.weight.shape()[1]
    }
}

impl Forward for HashGrid {
    fn forward<'s>(&self, points: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        encode("HashGrid", &self.lattice, &self.weight, points)
    }
}

/// One dense grid of features over the unit square or cube, like a texture with any number of channels.
///
/// A point gets the features of its cell's corners, interpolated linearly, so `[.., dims]` becomes `[.., features]`. The
/// first and the last vertex of an axis lie at 0 and 1. A point outside is moved to the nearest edge.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct LatentGrid {
    /// `[height, width, features]`, or `[depth, height, width, features]`. A point's first coordinate runs along the width.
    pub weight: Param,
    #[module(skip)]
    lattice: Lattice,
    name: LayerName,
}

impl LatentGrid {
    /// A grid with this many `vertices` for each of a point's coordinates: `[width, height]` or `[width, height, depth]`.
    ///
    /// # Panics
    /// Unless there are 1, 2 or 3 axes of 2 to 2²⁴ vertices, and a feature or more.
    #[track_caller]
    pub fn new(vertices: impl AsRef<[usize]>, features: usize) -> Self {
        let vertices = vertices.as_ref();
        assert!(
            (1..=3).contains(&vertices.len())
                && vertices.iter().all(|count| (2..=1 << 24).contains(count)),
            "LatentGrid: it has 1, 2 or 3 axes of 2 to 2²⁴ vertices, not {vertices:?}"
        );
        assert!(features > 0, "LatentGrid: it needs at least one feature");
        let shape: Vec<_> = vertices.iter().rev().copied().chain([features]).collect();
        Self {
            weight: uniform(shape, FIRST_FEATURES),
            lattice: Lattice::dense(vertices),
            name: LayerName::new("LatentGrid"),
        }
    }

    /// The number of features for a point.
    pub fn outputs(&self) -> usize {
        self.weight.shape()[self.lattice.dims()]
    }
}

impl Forward for LatentGrid {
    fn forward<'s>(&self, points: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        encode("LatentGrid", &self.lattice, &self.weight, points)
    }
}

/// The features have the dtype of `weight`. Positions are worked out in `F32` whatever that is.
#[track_caller]
fn encode<'s>(layer: &str, lattice: &Lattice, weight: &Param, points: Temp<'s>) -> Temp<'s> {
    let (dims, table) = (lattice.dims(), points.scope().lift(weight).flatten(0, -2));
    let inside =
        coordinates(layer, points, dims).reshape([points.numel() / dims, dims]).clamp(0, 1);
    let features = lattice.sample(inside, table).to_dtype(table.dtype());
    for_each_point(features, points, lattice.levels() * table.size(1))
}
