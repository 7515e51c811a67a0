//! Prints tensors as PyTorch does. Of a large one, only the corners that are shown are read.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use torch_shaders::DType;

use super::element::decode;
use super::guard::Guard;
use super::{Temp, Tensor};
use crate::error::Error;
use crate::gpu::start_formatting;
use crate::scope::Call;
use crate::shape::Shape;

/// Past this many elements, each dimension shows only its first and last `EDGE` positions.
const THRESHOLD: usize = 1000;
const EDGE: usize = 3;
const PRECISION: usize = 4;
const LINE_WIDTH: usize = 80;
const LOG_TARGET: &str = "torch::print";
const PREFIX: &str = "tensor(";

impl fmt::Display for Tensor {
    /// Blocks, as printing a [`Temp`] does. A precision, as in `{:.2}`, sets the number of decimals.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let _line = start_formatting();
        let guard = Guard::for_op(self.device());
        match self.0.block() {
            Ok(_) => guard.scope().lift(self).fmt(f),
            Err(error) => write!(f, "{PREFIX}<{error}>)"),
        }
    }
}

impl fmt::Display for Temp<'_> {
    /// Runs the scope up to here, and blocks. Inside [`record`](crate::Device::record), a [`job`](crate::job) or a
    /// [`capture`](crate::capture) it writes a number instead, and the values follow under that as [`print`](Self::print)'s do.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        static DEFERRED: AtomicU64 = AtomicU64::new(0);
        let _line = start_formatting();
        let ((shape, dtype), precision) = (self.describe(), f.precision().unwrap_or(PRECISION));
        let corners = self.corners();
        let values = match dtype.is_floating_point() {
            true => corners.try_to_vec(),
            false => corners
                .try_to_vec::<i64>()
                .map(|all| all.into_iter().map(|int| int as f64).collect()),
        };
        match values {
            Ok(values) => f.write_str(&render(&values, shape, dtype, precision)),
            Err(Error::NotSubmitted { .. } | Error::Unfinished { .. } | Error::Capture { .. })
                if !self.device().can_read() =>
            {
                let (_call, number) = (Call::enter("print"), DEFERRED.fetch_add(1, Relaxed) + 1);
                corners.print_later(format!("#{number}"), shape, precision);
                write!(f, "{PREFIX}<{dtype}{shape}, to follow as #{number}>)")
            }
            Err(error) => write!(f, "{PREFIX}<{error}>)"),
        }
    }
}

fn is_elided(shape: Shape, size: usize) -> bool {
    shape.numel() > THRESHOLD && size > 2 * EDGE
}

impl Temp<'_> {
    /// Passes this value on, and prints it with `name` and this line once it has arrived. Like [`watch`](Self::watch), it
    /// waits for nothing and works anywhere.
    ///
    /// The text is logged under `torch::print` at the level `Info` if a logger takes that, and otherwise goes to standard error. That happens in a
    /// later call on the device, and by the end of a [`synchronize`](crate::synchronize).
    #[track_caller]
    pub fn print(self, name: &str) -> Self {
        let (_call, line) = (Call::enter("print"), std::panic::Location::caller());
        let heading = format!("[{}:{}] {name}", line.file(), line.line());
        self.corners().print_later(heading, self.shape(), PRECISION);
        self
    }

    /// The elements that are shown.
    #[track_caller]
    fn corners(self) -> Self {
        let mut shown = self.detach();
        for (dim, &size) in
            self.shape().iter().enumerate().filter(|&(_, &size)| is_elided(self.shape(), size))
        {
            shown = crate::cat(
                &[shown.narrow(dim, 0, EDGE), shown.narrow(dim, size - EDGE, EDGE)],
                dim,
            );
        }
        shown
    }

    /// Prints these corners of a value of `shape`.
    fn print_later(self, heading: String, shape: Shape, precision: usize) {
        let dtype = self.dtype();
        self.deliver(move |bytes, fault| {
            let values = render(&numbers(bytes, dtype), shape, dtype, precision);
            // Rows line up only if the first starts a line too.
            let gap = if values.contains('\n') { '\n' } else { ' ' };
            let cause =
                fault.map(|fault| format!(", after the fault: {fault}")).unwrap_or_default();
            let text = format!("{heading} ={gap}{values}{cause}");
            match log::log_enabled!(target: LOG_TARGET, log::Level::Info) {
                true => log::info!(target: LOG_TARGET, "{text}"),
                false => eprintln!("{text}"),
            }
        });
    }
}

impl Tensor {
    /// As [`Temp::print`], for the contents as they are now.
    #[track_caller]
    pub fn print(&self, name: &str) -> &Self {
        let (_call, guard) = (Call::enter("print"), Guard::for_op(self.device()));
        guard.scope().lift(self).print(name);
        self
    }
}

/// Stored elements of any dtype, exactly.
pub(super) fn numbers(bytes: &[u8], dtype: DType) -> Vec<f64> {
    decode(bytes, dtype).expect("an f64 holds any element")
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
