//! Ops that read an image at points which their inputs give.

use torch::{GridMode, GridPadding};

use super::call::size;
use super::{Call, Lowered, Op, one, op};
use crate::ElementType::{F64, I64};
use crate::error::ensure;
use crate::values::{Kind, Reduction, Value};

const ROI_ALIGN: &str =
    "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale";

pub(super) const OPS: &[Op] = &[
    op("AffineGrid", 2..=2, "align_corners", affine_grid).reading(&[1]),
    op("GridSample", 2..=2, "align_corners mode padding_mode", grid_sample),
    op("RoiAlign", 3..=3, ROI_ALIGN, roi_align),
];

pub(super) fn grid_sample<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, grid, aligned) =
        (call.input(0).floats(), call.input(1).floats(), call.flag("align_corners"));
    let mode = match call.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])? {
        "nearest" => GridMode::Nearest,
        "cubic" | "bicubic" => GridMode::Bicubic,
        _ => GridMode::Bilinear,
    };
    let padding = match call.choice("padding_mode", &["zeros", "border", "reflection"])? {
        "zeros" => GridPadding::Zeros,
        "border" => GridPadding::Border,
        _ => GridPadding::Reflection,
    };
    let (shape, points, rank) = (x.shape(), grid.shape(), x.rank());
    ensure!(
        rank == 4 || (rank == 5 && mode != GridMode::Bicubic),
        "{mode:?} sampling of the shape {shape} is not supported"
    );
    ensure!(
        points.len() == rank
            && (points[0], points[rank - 1]) == (shape[0], rank - 2)
            && !shape[2..].contains(&0),
        "a grid of the shape {points} does not fit the shape {shape}"
    );
    let sizes = [&shape[..2], &points[1..rank - 1]].concat();
    one(call.builder.step(Kind::Other, (x.ty(), &sizes), &[x, grid], move |_, x| {
        x[0].grid_sample_with(x[1], mode, padding, aligned)
    }))
}

/// Each bin of a region is the mean, or the largest, of a grid of bilinear samples.
fn roi_align<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, regions) = (call.input(0).floats(), call.input(1).floats().wide());
    let ([batch, channels, height, width], [count, _]) = (x.sizes()?, regions.sizes()?);
    let placings = if call.node.opset < 16 {
        ["output_half_pixel", "half_pixel"]
    } else {
        ["half_pixel", "output_half_pixel"]
    };
    let is_centred = call.choice("coordinate_transformation_mode", &placings)? == "half_pixel";
    let (is_mean, ratio) =
        (call.choice("mode", &["avg", "max"])? == "avg", size(call.int("sampling_ratio", 0))?);
    let bins = [size(call.int("output_height", 1))?, size(call.int("output_width", 1))?];
    if count == 0 || height * width == 0 {
        return one(call.builder.full(x.ty(), &[count, channels, bins[0], bins[1]], 0));
    }
    let corners = regions.reshape(&[count, 4]) * call.float("spatial_scale", 1.0)
        - if is_centred { 0.5 } else { 0.0 };

    // Everything below broadcasts to `[regions, rows, samples, columns, samples, channels]`.
    let mut axes = Vec::new();
    for (axis, (bins, length)) in bins.into_iter().zip([height, width]).enumerate() {
        let [start, end] = [1, 3].map(|corner| corners.select(1, corner - axis).along(0, 6));
        let bin = if is_centred { end - start } else { (end - start).maximum(1) } / bins;
        let samples = if ratio > 0 { bin.like(ratio) } else { bin.ceil().maximum(0) };
        let most =
            size(call.read(samples.flatten().reduce(Reduction::Max, &[0]))?.ints()[0])?.max(1);
        let [cell, sample] = [(bins, 1), (most, 2)]
            .map(|(count, at)| call.builder.iota(count).wide().along(2 * axis + at, 6));
        let at = start + cell * bin + (sample + 0.5) * bin / samples.maximum(1);
        let (exists, is_inside) = (sample.lt(samples), at.ge(-1) & at.le(length));
        let at = is_inside.choose(at, 0).clamp(0, length - 1);
        let (low, share) = (at.floor().cast(I64), at - at.floor());
        let taps = [(low, -share + 1), ((low + 1).minimum(length - 1), share)];
        axes.push((
            taps.map(|(pixel, weight)| (pixel, is_inside.choose(weight, 0))),
            exists,
            samples,
        ));
    }
    let ((rows, has_row, down), (columns, has_column, across)) = (axes[0], axes[1]);
    let pixels = x.move_axis(1, 3).reshape(&[batch * height * width, channels]);
    let first_row = call.input(2).reshape(&[count]).within(batch).along(0, 6) * height;
    let terms = rows.into_iter().flat_map(|row| columns.map(|column| (row, column)));
    let terms = terms.map(|((row, of_row), (column, of_column))| {
        pixels.take(0, ((first_row + row) * width + column).squeeze(&[5])).wide()
            * (of_row * of_column)
    });
    let how = if is_mean { Reduction::Sum } else { Reduction::Max };
    let samples = terms.reduce(|all, term| how.combine(all, term)).unwrap_or(x);
    let pooled = (has_row & has_column).choose(samples, how.identity(samples)).reduce(how, &[2, 4]);
    let pooled = if is_mean {
        pooled / (down * across).maximum(1)
    } else {
        (down * across).gt(0).choose(pooled, 0)
    };
    one(pooled.squeeze(&[2, 4]).move_axis(3, 1).cast(x.ty()))
}

fn affine_grid<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (matrices, shape) = (call.input(0), call.shape_input(1)?);
    ensure!(
        matches!(shape.len(), 4 | 5),
        "{shape:?} is not the shape of a batch of images or volumes"
    );
    let sizes = &shape[2..];
    let coordinate = |(axis, &size): (usize, &usize)| {
        let at = call.builder.iota(size).wide() * 2;
        let centres = if call.flag("align_corners") {
            at / (size.max(2) - 1) - 1
        } else {
            (at + 1) / size - 1
        };
        centres.along(axis, sizes.len()).expand(sizes)
    };
    let points: Vec<_> = sizes
        .iter()
        .enumerate()
        .rev()
        .map(coordinate)
        .chain([call.builder.full(F64, sizes, 1)])
        .collect();
    let points = Value::stack(&points.iter().map(|it| it.flatten()).collect::<Vec<_>>(), 1);
    one(points.matmul(matrices.wide().transposed()).unflatten(1, sizes).cast(matrices.ty()))
}
