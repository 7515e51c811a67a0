//! Resizing. Where the library's own does not fit, it is done one axis at a time.

use super::call::{axes, size};
use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::{Bool, F64, I64};
use crate::error::ensure;
use crate::values::{Kind, Value};

const RESIZE: &str = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
                      extrapolation_value keep_aspect_ratio_policy mode nearest_mode";

pub(super) const OPS: &[Op] = &[
    op("Resize", 1..=4, RESIZE, resize).reading(&[1, 2, 3]),
    op("Upsample", 1..=2, "mode scales", resize).reading(&[1]),
];

/// The most weights that one axis may have: its new length times the width of the filter.
const MAX_WEIGHTS: usize = 1 << 22;

/// A position this near to the middle between two pixels is taken for a tie, as in ONNX Runtime.
const TIE: f64 = 1e-6;

/// How one axis changes.
struct Stretch {
    axis: usize,
    from: usize,
    to: usize,
    scale: f64,
    /// The part of the input that `tf_crop_and_resize` takes, from 0 to 1.
    region: [f64; 2],
}

/// Before opset 11 there is one way to place pixels, and the scales are the second input.
fn is_old(call: &Call) -> bool {
    call.node.opset < 11 || call.node.op == "Upsample"
}

fn stretches(call: &Call) -> Result<Vec<Stretch>, Stop> {
    let floats =
        |at| Ok::<_, Stop>(call.array(at)?.map(|array| array.floats()).unwrap_or_default());
    let (x, sizes) = (call.input(0), call.shape_input(3)?);
    let (region, mut scales) =
        if is_old(call) { (Vec::new(), floats(1)?) } else { (floats(1)?, floats(2)?) };
    scales.extend(call.node.floats("scales").unwrap_or_default());
    let axes = call
        .node
        .ints("axes")
        .map_or(Ok((0..x.rank()).collect()), |given| axes(given, x.rank()))?;

    let policy =
        call.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    if !sizes.is_empty() {
        scales =
            sizes.iter().zip(&axes).map(|(&to, &axis)| to as f64 / x.size(axis) as f64).collect();
        let common =
            scales.iter().copied().reduce(if policy == "not_larger" { f64::min } else { f64::max });
        common.filter(|_| policy != "stretch").inspect(|&scale| scales.fill(scale));
    }
    ensure!(
        scales.len() == axes.len(),
        "it needs a scale or a size for each of {} axes",
        axes.len()
    );
    let stretch = |(at, (axis, scale)): (usize, (usize, f64))| {
        let from = x.size(axis);
        let to = match sizes.get(at) {
            Some(&to) if policy == "stretch" => to,
            Some(_) => size((scale * from as f64).round() as i64)?,
            // Scales are `float32`, so a whole product may fall just short in more digits.
            None => size((scale as f32 * from as f32) as i64)?,
        };
        ensure!(
            to == 0 || scale.is_normal(),
            "axis {axis} of the shape {} cannot be scaled by {scale}",
            x.shape()
        );
        let region = region.get(at).zip(region.get(region.len() / 2 + at));
        Ok(Stretch {
            axis,
            from,
            to,
            scale,
            region: region.map_or([0.0, 1.0], |(&start, &end)| [start, end]),
        })
    };
    axes.iter().copied().zip(scales).enumerate().map(stretch).collect()
}

impl Stretch {
    /// Where in the input the output's position `at` lies.
    fn source(&self, mode: &str, at: usize) -> f64 {
        let (at, last, length) = (at as f64, self.from as f64 - 1.0, self.scale * self.from as f64);
        let ([start, end], centred) = (self.region, (at + 0.5) / self.scale - 0.5);
        match mode {
            "asymmetric" => at / self.scale,
            "align_corners" | "pytorch_half_pixel" if self.to == 1 => 0.0,
            "align_corners" => at * last / (self.to - 1) as f64,
            "half_pixel_symmetric" => {
                centred + self.from as f64 / 2.0 * (1.0 - self.to as f64 / length)
            }
            "tf_half_pixel_for_nn" => centred + 0.5,
            "tf_crop_and_resize" if self.to == 1 => (start + end) / 2.0 * last,
            "tf_crop_and_resize" => (start + at * (end - start) / (self.to - 1) as f64) * last,
            _ => centred,
        }
    }

    /// Like [`Self::source`], in `float32` as a file's scales are. A scale of 0.8 is a little over 4/5, so in more
    /// digits every fourth position would fall just short of its pixel.
    fn source_of_nearest(&self, mode: &str, at: usize) -> f64 {
        let (position, scale) = (at as f32, self.scale as f32);
        match mode {
            "asymmetric" => (position / scale).into(),
            "tf_half_pixel_for_nn" => ((position + 0.5) / scale).into(),
            "half_pixel" | "pytorch_half_pixel" if self.to > 1 => {
                ((position + 0.5) / scale - 0.5).into()
            }
            _ => (self.source(mode, at) as f32).into(),
        }
    }

    /// The pixel that each position shows, before it is kept within the axis.
    fn nearest(&self, call: &Call, placing: &str) -> Result<impl Iterator<Item = f64>, Stop> {
        let rounding = call.choice(
            "nearest_mode",
            &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
        )?;
        let sources = (0..self.to).map(move |at| self.source_of_nearest(placing, at));
        Ok(sources.map(move |at| match rounding {
            _ if is_old(call) && self.scale < 1.0 => at.ceil(),
            _ if is_old(call) => at.floor(),
            "floor" => at.floor(),
            "ceil" => at.ceil(),
            "round_prefer_ceil" => (at + 0.5 + TIE).floor(),
            _ => (at - 0.5 - TIE).ceil(),
        }))
    }

    fn indices<'b>(&self, x: Value<'b>, positions: impl Iterator<Item = f64>) -> Value<'b> {
        x.builder.array(
            I64,
            &[self.to],
            positions.map(|at| (at as i64).clamp(0, self.from as i64 - 1)),
        )
    }

    /// Blends the pixels around each source, with a triangle or with Keys's cubic.
    fn filtered<'b>(
        &self,
        call: &Call,
        x: Value<'b>,
        sources: &[f64],
        is_cubic: bool,
    ) -> Result<Value<'b>, Stop> {
        let (a, narrowing) = (
            call.float("cubic_coeff_a", -0.75),
            if call.flag("antialias") { self.scale.min(1.0) } else { 1.0 },
        );
        let radius = (if is_cubic { 2.0 } else { 1.0 } / narrowing).ceil();
        ensure!(
            2.0 * radius * self.to as f64 <= MAX_WEIGHTS as f64,
            "its filter is past the limit of {MAX_WEIGHTS} weights"
        );
        let filter = |distance: f64| match distance.abs() * narrowing {
            d if !is_cubic => (1.0 - d).max(0.0),
            d @ ..=1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            d @ ..2.0 => a * (((d - 5.0) * d + 8.0) * d - 4.0),
            _ => 0.0,
        };
        let weight = |source: f64, offset: f64| match source.floor() + offset {
            pixel if call.flag("exclude_outside") && !(0.0..self.from as f64).contains(&pixel) => {
                0.0
            }
            pixel => filter(pixel - source),
        };
        let offsets = (1 - radius as i64..=radius as i64).map(|offset| offset as f64);
        let totals: Vec<f64> = sources
            .iter()
            .map(|&at| offsets.clone().map(|offset| weight(at, offset)).sum())
            .collect();
        let terms = offsets.map(|offset| {
            let weights = sources
                .iter()
                .zip(&totals)
                .map(|(&at, &total)| if total == 0.0 { 0.0 } else { weight(at, offset) / total });
            let pixels =
                x.take(self.axis, self.indices(x, sources.iter().map(|at| at.floor() + offset)));
            pixels.wide() * x.builder.array(F64, &[self.to], weights).along(self.axis, x.rank())
        });
        Ok(terms.reduce(|sum, term| sum + term).unwrap_or(x))
    }
}

/// The library's resizing of the last two axes, if it gives the same pixels. It is one kernel, and a convolution can read
/// through it.
fn by_library<'b>(
    call: &Call<'b>,
    all: &[Stretch],
    mode: &str,
    placing: &str,
) -> Option<Value<'b>> {
    let x = call.input(0);
    let changed = || all.iter().filter(|it| (it.from, it.scale) != (it.to, 1.0));
    let is_usual = |it: &Stretch| {
        let is_alike = match (mode, placing) {
            ("nearest", _) => {
                let repeated = (0..it.to).map(|at| at / (it.to / it.from).max(1));
                let shown = it.nearest(call, placing).into_iter().flatten();
                it.to.is_multiple_of(it.from)
                    && shown.map(|at| (at as usize).min(it.from - 1)).eq(repeated)
            }
            ("cubic", _) => false,
            _ if call.flag("antialias") && it.scale < 1.0 => false,
            (_, "align_corners") => true,
            (_, "half_pixel" | "pytorch_half_pixel" | "half_pixel_symmetric") => {
                it.to > 1 && (it.scale * it.from as f64 - it.to as f64).abs() < 1e-9
            }
            _ => false,
        };
        it.axis + 2 >= x.rank() && is_alike
    };
    let has_pixels = x.numel() > 0 && changed().all(|it| (1..=MAX_WEIGHTS).contains(&it.to));
    let is_image = x.rank() >= 3 && x.ty().is_float() && placing != "tf_crop_and_resize";
    (is_image && has_pixels && changed().count() > 0 && changed().all(is_usual)).then_some(())?;
    let mut sizes = x.shape();
    changed().for_each(|it| sizes[it.axis] = it.to);
    let (size, is_nearest, aligns) =
        ([sizes[x.rank() - 2], sizes[x.rank() - 1]], mode == "nearest", placing == "align_corners");
    Some(x.then(Kind::Move, &sizes, move |x| match is_nearest {
        true => x.upsample_nearest2d(size),
        false => x.upsample_bilinear2d(size, aligns),
    }))
}

fn resize<'b>(call: &Call<'b>) -> Lowered<'b> {
    const PLACINGS: &[&str] = &[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ];
    let placing = if is_old(call) {
        "asymmetric"
    } else {
        call.choice("coordinate_transformation_mode", PLACINGS)?
    };
    let (mut x, mode) =
        (call.input(0), call.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?);
    let (stretches, mut inside) = (stretches(call)?, Vec::new());
    if let Some(resized) = by_library(call, &stretches, mode, placing) {
        return one(resized);
    }
    for stretch in stretches {
        if (stretch.from, stretch.scale) == (stretch.to, 1.0)
            && (placing != "tf_crop_and_resize" || stretch.region == [0.0, 1.0])
        {
            continue;
        }
        ensure!(
            stretch.to <= MAX_WEIGHTS,
            "a size of {} is past the limit of {MAX_WEIGHTS}",
            stretch.to
        );
        let source = if mode == "nearest" { Stretch::source_of_nearest } else { Stretch::source };
        let sources: Vec<_> = (0..stretch.to).map(|at| source(&stretch, placing, at)).collect();
        x = match mode {
            _ if stretch.to == 0 => x.narrow(stretch.axis, 0, 0),
            _ if stretch.from == 0 => return Err(format!("axis {} is empty", stretch.axis).into()),
            "nearest" => x.take(stretch.axis, stretch.indices(x, stretch.nearest(call, placing)?)),
            _ => stretch.filtered(call, x, &sources, mode == "cubic")?,
        };
        if placing == "tf_crop_and_resize" {
            let truths =
                sources.iter().map(|at| i64::from((0.0..=stretch.from as f64 - 1.0).contains(at)));
            inside.push(x.builder.array(Bool, &[stretch.to], truths).along(stretch.axis, x.rank()));
        }
    }
    let x = inside
        .into_iter()
        .fold(x, |x, inside| inside.choose(x, call.float("extrapolation_value", 0.0)));
    // A cubic overshoots, so integers are kept within their range.
    let (ty, [least, most]) = (call.input(0).ty(), call.input(0).ty().range());
    one(if x.ty() == ty || ty.is_float() { x } else { x.round().clamp(least, most) }.cast(ty))
}
