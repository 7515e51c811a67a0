//! Linear interpolation between the rows of a table that stand at the vertices of grids.
//!
//! The rows and weights of every point's corners would be the largest values of a training step by far. So they are
//! never kept: reading from the table and adding into it each work them out inside their own kernel, and the gradients
//! of either are calls of the two again, to any order.

use std::sync::Arc;

use crate::{DType, Temp, Tensor, no_grad};

/// What the hash multiplies each coordinate by.
const PRIMES: [u32; 3] = [1, 2_654_435_761, 805_459_861];

/// Where the vertices of some grids are, and which row of a table each has.
#[derive(Clone, Debug)]
pub(super) struct Lattice {
    grids: Arc<Grids>,
    /// A bit for each axis along which it gives the interpolation's slope in place of its value.
    slopes: u8,
}

#[derive(Debug)]
enum Grids {
    /// One grid, with this many cells along each axis.
    Dense(Vec<u32>),
    Hashed(Levels),
}

/// Grids that have the same number of cells along each of their axes.
#[derive(Debug)]
struct Levels {
    dims: usize,
    /// The rows of a level that is hashed: a power of two.
    most_rows: u32,
    /// A level with more cells along an axis is hashed.
    most_dense_cells: u32,
    /// Each level's cells along an axis, and then each level's first row.
    numbers: Vec<u32>,
    /// The same, as `[2, levels]`.
    uploaded: Tensor,
}

/// The corners of each point's cell. Both have the shape `[points, levels, corners, features]`.
struct Corners<'s> {
    rows: Temp<'s>,
    weights: Temp<'s>,
}

impl Lattice {
    pub(super) fn dense(vertices: &[usize]) -> Self {
        let cells = vertices.iter().map(|&count| count as u32 - 1).collect();
        Self { grids: Arc::new(Grids::Dense(cells)), slopes: 0 }
    }

    /// Levels with these `cells` along each axis, and the rows of their table.
    #[track_caller]
    pub(super) fn hashed(dims: usize, cells: &[u32], most_rows: u32) -> (Self, usize) {
        let (mut numbers, mut rows, mut most_dense_cells) = (cells.to_vec(), 0, 0);
        for &count in cells {
            numbers.push(rows);
            let vertices = (count + 1).checked_pow(dims as u32).filter(|&it| it <= most_rows);
            rows += vertices.unwrap_or(most_rows);
            if vertices.is_some() {
                most_dense_cells = most_dense_cells.max(count);
            }
        }
        let uploaded = Tensor::from_slice(&numbers, [2, cells.len()]);
        let levels = Levels { dims, most_rows, most_dense_cells, numbers, uploaded };
        (Self { grids: Arc::new(Grids::Hashed(levels)), slopes: 0 }, rows as usize)
    }

    pub(super) fn dims(&self) -> usize {
        match &*self.grids {
            Grids::Dense(cells) => cells.len(),
            Grids::Hashed(levels) => levels.dims,
        }
    }

    pub(super) fn levels(&self) -> usize {
        match &*self.grids {
            Grids::Dense(_) => 1,
            Grids::Hashed(levels) => levels.numbers.len() / 2,
        }
    }

    /// `[points, levels, features]`, in `F32`, from `[points, dims]` within 0 and 1 and a table of `[rows, features]`.
    pub(super) fn sample<'s>(&self, points: Temp<'s>, table: Temp<'s>) -> Temp<'s> {
        let of_part = |&points: &Temp<'s>| {
            let Corners { rows, weights } = self.corners(points, table.size(1));
            // A shader's function can then leave out its own test of each row.
            let rows = rows.clamp_max(table.size(0) - 1);
            let picked = table.gather_or_zero(0, rows.flatten(0, 2)).reshape(rows.shape());
            (picked * weights).sum_dim(2, false)
        };
        let parts = self.in_parts(points, table.size(1));
        let features = no_grad(|| crate::cat(&parts.iter().map(of_part).collect::<Vec<_>>(), 0));
        let this = self.clone();
        features.with_backward([points, table], move |grad, [points, table], _| {
            [
                if_needed(points, || this.gradient_of_points(points, table, grad)),
                if_needed(table, || this.splat(points, grad, table.size(0))),
            ]
        })
    }

    /// The adjoint of [`Self::sample`]: a table of `count` rows, into which each point's `values` are added.
    fn splat<'s>(&self, points: Temp<'s>, values: Temp<'s>, count: usize) -> Temp<'s> {
        let features = values.size(2);
        let add_part = |table: Temp<'s>, (points, values): (Temp<'s>, Temp<'s>)| {
            let Corners { rows, weights } = self.corners(points, features);
            let shares = (values.unsqueeze(2) * weights).flatten(0, 2);
            table.scatter_add_or_skip(0, rows.flatten(0, 2), shares)
        };
        let parts =
            self.in_parts(points, features).into_iter().zip(self.in_parts(values, features));
        let table = no_grad(|| parts.fold(points.scope().zeros([count, features]), add_part));
        let this = self.clone();
        table.with_backward([points, values], move |grad, [points, values], _| {
            [
                if_needed(points, || this.gradient_of_points(points, grad, values)),
                if_needed(values, || this.sample(points, grad)),
            ]
        })
    }

    /// The gradient of `(sample(points, table) * factors).sum()` with respect to the points.
    fn gradient_of_points<'s>(
        &self,
        points: Temp<'s>,
        table: Temp<'s>,
        factors: Temp<'s>,
    ) -> Temp<'s> {
        let along = |axis: usize| {
            // The interpolation is linear along each axis.
            if self.slopes & 1 << axis != 0 {
                return points.scope().zeros([points.size(0)]);
            }
            let slopes = Self { slopes: self.slopes | 1 << axis, ..self.clone() };
            (slopes.sample(points, table) * factors).sum_dim([1, 2], false)
        };
        crate::stack(&(0..self.dims()).map(along).collect::<Vec<_>>(), 1)
    }

    /// A `batch` in parts whose corners would each fit in one binding. The steps of a larger part would not be fused, and so
    /// would have to be stored. A shader's function has neither bindings for them nor a way to cut its rows.
    fn in_parts<'s>(&self, batch: Temp<'s>, features: usize) -> Vec<Temp<'s>> {
        let bytes_of_a_point = ((4 * self.levels() * features) << self.dims()) as u64;
        let binding = batch.device().wgpu_device().limits().max_storage_buffer_binding_size;
        let most = (binding.min(1 << 30) / bytes_of_a_point).max(1) as usize;
        if batch.size(0) <= most || batch.scope().is_in_shader_fn() {
            return vec![batch];
        }
        batch.split(most, 0)
    }

    /// Every step has the full shape, since a smaller value would be stored and then broadcast.
    fn corners<'s>(&self, points: Temp<'s>, features: usize) -> Corners<'s> {
        let (scope, count) = (points.scope(), points.size(0));
        let shape = [count, self.levels(), 1 << self.dims(), features];
        let corner = scope.arange(shape[2]).unsqueeze(1).expand(shape);
        let of_levels = |levels: &Levels, which: usize| {
            let numbers = scope.lift(&levels.uploaded).known_to_hold(&levels.numbers);
            numbers.select(0, which).reshape([shape[1], 1, 1]).expand(shape)
        };
        let sizes = |cells: Temp<'s>| {
            let exact = cells.to_dtype(DType::F32);
            (cells + 1, exact, exact - 1)
        };
        let axes: Vec<_> = match &*self.grids {
            Grids::Dense(cells) => {
                cells.iter().map(|&it| sizes(scope.full(shape, it).to_dtype(DType::U32))).collect()
            }
            Grids::Hashed(levels) => vec![sizes(of_levels(levels, 0)); levels.dims],
        };

        let (mut vertex, mut weights) = (Vec::new(), Vec::new());
        for (axis, &(_, cells, last_cell)) in axes.iter().enumerate() {
            let at = points.select(1, axis).reshape([count, 1, 1, 1]) * cells;
            let cell = at.floor().minimum(last_cell);
            let (fraction, is_far) = (at - cell, corner.bitwise_and(1 << axis).ne(0));
            vertex.push(cell.to_dtype(DType::U32) + is_far);
            weights.push(match self.slopes & 1 << axis {
                0 => is_far.where_cond(fraction, 1 - fraction),
                _ => is_far.where_cond(cells, -cells),
            });
        }

        let lower = vertex.iter().zip(&axes).rev().skip(1);
        let dense = lower.fold(vertex[axes.len() - 1], |row, (&at, &(side, ..))| row * side + at);
        let rows = match &*self.grids {
            Grids::Dense(_) => dense,
            Grids::Hashed(levels) => {
                let others = vertex.iter().zip(PRIMES).skip(1);
                let hash = others.fold(vertex[0], |hash, (&at, prime)| hash ^ (at * prime));
                let is_dense = axes[0].1.le(levels.most_dense_cells);
                is_dense.where_cond(dense, hash & (levels.most_rows - 1)) + of_levels(levels, 1)
            }
        };
        Corners { rows, weights: weights[1..].iter().fold(weights[0], |all, &it| all * it) }
    }
}

/// The `gradient` of `input`, which is not even recorded unless something would take it.
fn if_needed<'s>(input: Temp<'s>, gradient: impl FnOnce() -> Temp<'s>) -> Temp<'s> {
    if input.requires_grad() { gradient() } else { input }
}
