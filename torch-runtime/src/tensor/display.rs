//! Prints tensors as PyTorch does. Of a large one, only the corners that are shown are read.

use std::fmt;

use torch_shaders::DType;

use super::guard::Guard;
use super::{Temp, Tensor};
use crate::error::Result;
use crate::shape::Shape;

/// Past this many elements, each dimension shows only its first and last `EDGE` positions.
const THRESHOLD: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 80;
const PREFIX: &str = "tensor(";

impl fmt::Display for Tensor {
    /// Blocks. A precision, as in `{:.2}`, sets the number of decimals.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let guard = Guard::for_op(self.device());
        match self.0.block() {
            Ok(_) => guard.scope().lift(self).fmt(f),
            Err(error) => write!(f, "{PREFIX}<{error}>)"),
        }
    }
}

impl fmt::Display for Temp<'_> {
    /// Runs the scope up to here, and blocks.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.shown() {
            Ok(values) => f.write_str(&render(
                &values,
                self.shape(),
                self.dtype(),
                f.precision().unwrap_or(4),
            )),
            Err(error) => write!(f, "{PREFIX}<{error}>)"),
        }
    }
}

fn is_elided(shape: Shape, size: usize) -> bool {
    shape.numel() > THRESHOLD && size > 2 * EDGE
}

impl Temp<'_> {
    fn shown(self) -> Result<Vec<f64>> {
        let mut shown = self;
        for (dim, &size) in
            self.shape().iter().enumerate().filter(|&(_, &size)| is_elided(self.shape(), size))
        {
            let edges: Vec<u32> = (0..EDGE).chain(size - EDGE..size).map(|at| at as u32).collect();
            shown = shown.index_select_or_zero(dim, self.scope().tensor(&edges, [edges.len()]));
        }
        match self.dtype().is_floating_point() {
            true => shown.try_to_vec(),
            false => Ok(shown.try_to_vec::<i64>()?.into_iter().map(|int| int as f64).collect()),
        }
    }
}

fn render(values: &[f64], shape: Shape, dtype: DType, precision: usize) -> String {
    let mut suffixes = Vec::new();
    if shape.numel() == 0 && shape.len() > 1 {
        suffixes.push(format!(
            "size=({})",
            shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ")
        ));
    }
    // `I32` stands where PyTorch has its default integer type, which it does not name either.
    match dtype {
        DType::F16 => suffixes.push("dtype=torch.float16".to_owned()),
        DType::U32 => suffixes.push("dtype=torch.uint32".to_owned()),
        _ => {}
    }
    let (cells, width) = cells(values, dtype, precision);
    let body = if values.is_empty() { "[]".to_owned() } else { nest(&cells, width, shape, 0) };
    let mut text = format!("{PREFIX}{body}");
    for suffix in suffixes {
        let last_line = text.len() - text.rfind('\n').map_or(0, |at| at + 1);
        let wraps = last_line + suffix.len() + 4 > LINE_WIDTH;
        text += &if wraps {
            format!(",\n{:1$}{suffix}", "", PREFIX.len())
        } else {
            format!(", {suffix}")
        };
    }
    text + ")"
}

/// Each value as text, and the width of a column.
fn cells(values: &[f64], dtype: DType, precision: usize) -> (Vec<String>, usize) {
    let telling = |value: f64| !dtype.is_floating_point() || (value.is_finite() && value != 0.0);
    let sizes = || values.iter().filter(|&&value| telling(value)).map(|value| value.abs());
    let (least, most) = (sizes().fold(f64::INFINITY, f64::min), sizes().fold(0.0, f64::max));
    let whole = sizes().all(|size| size.fract() == 0.0);
    let scientific = most / least > 1000.0 || most > 1e8 || least < 1e-4;
    let cell = |&value: &f64| match dtype {
        DType::Bool => if value == 0.0 { "False" } else { "True" }.to_owned(),
        DType::I32 | DType::U32 => value.to_string(),
        _ if !value.is_finite() => value.to_string().to_lowercase(),
        _ if scientific => {
            let text = format!("{value:.precision$e}");
            let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
            format!("{digits}e{:+03}", exponent.parse().unwrap_or(0))
        }
        _ if whole => format!("{value:.0}."),
        _ => format!("{value:.precision$}"),
    };
    let cells: Vec<String> = values.iter().map(cell).collect();
    let widths =
        cells.iter().zip(values).filter(|&(_, &value)| telling(value)).map(|(cell, _)| cell.len());
    let width = widths.max().unwrap_or(1);
    (cells, width)
}

fn nest(cells: &[String], width: usize, shape: Shape, dim: usize) -> String {
    let Some(&size) = shape.get(dim) else { return format!("{:>width$}", cells[0]) };
    let (indent, below) = (PREFIX.len() + dim, shape.len() - dim - 1);
    let shown = if is_elided(shape, size) { 2 * EDGE } else { size };
    let mut parts: Vec<String> =
        cells.chunks(cells.len() / shown).map(|part| nest(part, width, shape, dim + 1)).collect();
    if shown < size {
        parts.insert(EDGE, if below == 0 { " ..." } else { "..." }.to_owned());
    }
    if below == 0 {
        let per_line = ((LINE_WIDTH - indent) / (width + 2)).max(1);
        parts = parts.chunks(per_line).map(|line| line.join(", ")).collect();
    }
    format!(
        "[{}]",
        parts.join(&format!(",{}{}", "\n".repeat(below.max(1)), " ".repeat(indent + 1)))
    )
}
