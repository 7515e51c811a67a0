//! What each op does to shapes that are only partly known.
//!
//! A conflict is reported only if the op would panic whatever the unknown parts are. Two names may stand
//! for one size, so only numbers and ranks conflict. This file uses `std` alone, so that the suite can hold it
//! to the runtime's own checks (`tests/suite/shapes/rules.rs`).

use std::fmt;
use std::rc::Rc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Size {
    Fixed(usize),
    /// A name, with a number that tells it from others that are spelt the same.
    Named(Rc<str>, usize),
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) sizes: Vec<Size>,
    /// Whether there may be more dimensions before those.
    pub(crate) is_open: bool,
}

/// What is known of an expression.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    /// A `Temp`, whose methods are the library's.
    Temp(Shape),
    /// Any other operand, such as a `&Param`, which a user's trait may give methods.
    Operand(Shape),
    Int(i64),
    /// A `usize`.
    Size(Size),
    /// Any other number.
    Number,
    Bool(bool),
    List(Vec<Value>),
    Unknown,
}

pub(crate) type Outcome<T = Value> = Result<T, String>;

/// The ops that keep their receiver's shape.
#[rustfmt::skip]
pub(crate) const SAME: &[&str] = &[
    "abs", "ceil", "contiguous", "cos", "detach", "dropout", "elu", "erf", "exp", "floor", "full_like", "gelu",
    "gelu_tanh", "hardsigmoid", "hardswish", "isnan", "leaky_relu", "log", "log1p", "logical_not", "logsigmoid",
    "mish", "neg", "ones_like", "rand_like", "randn_like", "reciprocal", "relu", "round", "rsqrt", "sigmoid",
    "sign", "silu", "sin", "softplus", "sqrt", "square", "tanh", "to_dtype", "with_grad", "zeros_like",
];
/// Those that do, and work along a dimension.
pub(crate) const ALONG: &[&str] = &["cumsum", "log_softmax", "softmax"];
/// Those whose operands all broadcast.
#[rustfmt::skip]
pub(crate) const BROADCASTING: &[&str] = &[
    "add", "atan2", "clamp", "clamp_max", "clamp_min", "div", "eq", "ge", "gt", "le", "lerp", "logical_and",
    "logical_or", "lt", "maximum", "minimum", "mul", "ne", "pow", "remainder", "sub", "where_cond",
];
/// Those that reduce everything, and those that take dimensions and `keepdim`.
pub(crate) const TOTALS: &[&str] =
    &["all", "any", "max", "mean", "min", "norm", "prod", "std", "sum", "var"];
#[rustfmt::skip]
pub(crate) const REDUCTIONS: &[&str] =
    &["all_dim", "any_dim", "argmax", "argmin", "logsumexp", "max_dim", "mean_dim", "min_dim", "prod_dim", "sum_dim"];
/// Those whose target has the input's shape.
pub(crate) const LOSSES: &[&str] =
    &["binary_cross_entropy_with_logits", "huber_loss", "l1_loss", "mse_loss"];
/// Those with a rule of their own.
#[rustfmt::skip]
pub(crate) const OTHERS: &[&str] = &[
    "embedding", "expand", "flatten", "layer_norm", "linear", "matmul", "narrow", "one_hot", "permute", "reshape",
    "rms_norm", "select", "shape", "size", "squeeze", "t", "transpose", "unsqueeze", "view",
];

impl Size {
    fn fixed(&self) -> Option<usize> {
        if let Self::Fixed(size) = self { Some(*size) } else { None }
    }

    /// The better known of two that have to be equal, unless they cannot be.
    fn meet(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Self::Fixed(a), Self::Fixed(b)) if a != b => None,
            (Self::Unknown, _) | (Self::Named(..), Self::Fixed(_)) => Some(other.clone()),
            _ => Some(self.clone()),
        }
    }

    fn broadcast(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Self::Fixed(1), size) | (size, Self::Fixed(1)) => Some(size.clone()),
            (Self::Fixed(_), _) | (_, Self::Fixed(_)) => self.meet(other),
            // Either may be 1.
            _ => Some(if self == other { self.clone() } else { Self::Unknown }),
        }
    }
}

fn product(sizes: &[Size]) -> Size {
    let fixed = sizes.iter().try_fold(1_usize, |all, size| all.checked_mul(size.fixed()?));
    match (fixed, &sizes.iter().filter(|it| **it != Size::Fixed(1)).collect::<Vec<_>>()[..]) {
        (Some(all), _) => Size::Fixed(all),
        (None, &[only]) => only.clone(),
        _ => Size::Unknown,
    }
}

impl Shape {
    pub(crate) const UNKNOWN: Self = Self { sizes: Vec::new(), is_open: true };

    pub(crate) fn of(sizes: Vec<Size>) -> Self {
        Self { sizes, is_open: false }
    }

    fn with(&self, sizes: Vec<Size>) -> Self {
        Self { sizes, is_open: self.is_open }
    }

    /// The size that is `back` places before the last. A dimension that it lacks is `absent`.
    fn back(&self, back: usize, absent: Size) -> Size {
        let unlisted = if self.is_open { Size::Unknown } else { absent };
        self.sizes.iter().rev().nth(back).cloned().unwrap_or(unlisted)
    }

    /// Where among its sizes the dimension `dim` is, if that can be told.
    fn axis(&self, dim: &Value) -> Outcome<Option<usize>> {
        let (&Value::Int(dim), rank) = (dim, self.sizes.len() as i64) else { return Ok(None) };
        match dim {
            _ if (-rank..0).contains(&dim) => Ok(Some((rank + dim) as usize)),
            // Some ops let 0 and -1 name the only element of a number.
            _ if self.is_open || rank == 0 => Ok(None),
            _ if (0..rank).contains(&dim) => Ok(Some(dim as usize)),
            _ => Err(format!("the shape {self} has no dimension {dim}")),
        }
    }

    fn axes(&self, dims: &Value) -> Outcome<Option<Vec<usize>>> {
        let dims =
            if let Value::List(dims) = dims { &dims[..] } else { std::slice::from_ref(dims) };
        Ok(dims
            .iter()
            .map(|dim| self.axis(dim))
            .collect::<Outcome<Vec<_>>>()?
            .into_iter()
            .collect())
    }

    /// What is known of a shape that is both, unless none can be.
    pub(crate) fn meet(&self, other: &Self) -> Option<Self> {
        let rank = self.sizes.len().max(other.sizes.len());
        [self, other].iter().all(|it| it.is_open || it.sizes.len() == rank).then_some(())?;
        let size = |back| self.back(back, Size::Unknown).meet(&other.back(back, Size::Unknown));
        let sizes = (0..rank).rev().map(size).collect::<Option<_>>()?;
        Some(Self { sizes, is_open: self.is_open && other.is_open })
    }

    fn broadcast(&self, other: &Self) -> Option<Self> {
        let size =
            |back| self.back(back, Size::Fixed(1)).broadcast(&other.back(back, Size::Fixed(1)));
        let sizes =
            (0..self.sizes.len().max(other.sizes.len())).rev().map(size).collect::<Option<_>>()?;
        Some(Self { sizes, is_open: self.is_open || other.is_open })
    }

    fn matmul(&self, other: &Self) -> Outcome<Self> {
        let conflict = || format!("the shapes {self} and {other} cannot be multiplied");
        let (depth, batch, columns) = match &other.sizes[..] {
            [batch @ .., depth, columns] => (depth, batch, Some(columns.clone())),
            _ if other.is_open => return Ok(Self::UNKNOWN),
            [depth] => (depth, &[][..], None),
            [] => return Err(conflict()),
        };
        let Some((own_depth, before)) = self.sizes.split_last() else {
            return if self.is_open { Ok(Self::UNKNOWN) } else { Err(conflict()) };
        };
        own_depth.meet(depth).ok_or_else(conflict)?;
        let mut shape = match before.split_last() {
            Some((rows, own)) => {
                let batch = self.with(own.into()).broadcast(&other.with(batch.into()));
                let mut shape = batch.ok_or_else(conflict)?;
                shape.sizes.push(rows.clone());
                shape
            }
            // It may be a vector, or have rows.
            None if self.is_open => Self::UNKNOWN,
            None => other.with(batch.into()),
        };
        shape.sizes.extend(columns);
        Ok(shape)
    }

    fn reshape(&self, wanted: &[Value]) -> Outcome<Self> {
        let mut sizes: Vec<_> = wanted.iter().map(Value::size).collect();
        let (mut own, rest) =
            (self.sizes.clone(), wanted.iter().position(|it| *it == Value::Int(-1)));
        let mut others: Vec<_> = sizes
            .iter()
            .enumerate()
            .filter(|&(at, _)| Some(at) != rest)
            .map(|(_, it)| it.clone())
            .collect();
        let conflict = || format!("the shape {self} cannot become {}", Value::List(wanted.into()));
        if self.is_open {
            return Ok(Self::of(sizes));
        }
        // A name on both sides cancels. It may be 0, and then only a -1 is sure to fail.
        if rest.is_some() {
            others.retain(|size| {
                let same = own.iter().position(|it| it == size && matches!(it, Size::Named(..)));
                same.map(|at| own.remove(at)).is_none()
            });
        }
        match (rest, product(&own), product(&others)) {
            (None, Size::Fixed(a), Size::Fixed(b)) if a != b => return Err(conflict()),
            (Some(_), Size::Fixed(a), Size::Fixed(b)) if b == 0 || a % b != 0 => {
                return Err(conflict());
            }
            (Some(at), Size::Fixed(a), Size::Fixed(b)) => sizes[at] = Size::Fixed(a / b),
            (Some(at), _, _) => {
                // So does a number: `[agents, 64]` as `[-1, 64]` has `agents` rows.
                others.retain(|size| {
                    own.iter()
                        .position(|it| it == size && it.fixed().is_some())
                        .map(|at| own.remove(at))
                        .is_none()
                });
                if product(&others) == Size::Fixed(1) {
                    sizes[at] = product(&own);
                }
            }
            _ => {}
        }
        Ok(Self::of(sizes))
    }

    fn reduce(&self, dims: &Value, keepdim: &Value) -> Outcome<Self> {
        let (Some(axes), &Value::Bool(keepdim)) = (self.axes(dims)?, keepdim) else {
            return Ok(Self::UNKNOWN);
        };
        let size = |(at, size): (usize, &Size)| match axes.contains(&at) {
            true => keepdim.then_some(Size::Fixed(1)),
            false => Some(size.clone()),
        };
        Ok(self.with(self.sizes.iter().enumerate().filter_map(size).collect()))
    }

    /// Changes the sizes at the dimension `dim`, if that can be found.
    fn edit(
        &self,
        dim: &Value,
        change: impl FnOnce(&mut Vec<Size>, usize) -> Outcome<bool>,
    ) -> Outcome<Self> {
        let mut shape = self.clone();
        let is_known = self.axis(dim)?.map_or(Ok(false), |axis| change(&mut shape.sizes, axis))?;
        Ok(if is_known { shape } else { Self::UNKNOWN })
    }

    /// Checks that `count` positions from `start` lie inside an axis.
    fn holds(&self, axis: usize, start: &Value, count: &Size) -> Outcome<bool> {
        let (Some(size), Some(count)) = (self.sizes[axis].fixed(), count.fixed()) else {
            return Ok(true);
        };
        let first = match *start {
            Value::Int(start @ ..0) => size.checked_sub(start.unsigned_abs() as usize),
            Value::Int(start) => Some(start as usize),
            _ => Some(0),
        };
        match first.and_then(|first| first.checked_add(count)).is_some_and(|end| end <= size) {
            true => Ok(true),
            false => Err(format!(
                "{count} positions from {start} do not fit in the {size} of the shape {self}"
            )),
        }
    }

    /// The ops that only move dimensions about.
    fn view(&self, op: &str, arguments: &[Value]) -> Outcome<Self> {
        match (op, arguments) {
            ("reshape" | "view", [Value::List(sizes)]) => self.reshape(sizes),
            ("expand", [Value::List(wanted)]) => {
                let size = |(back, wanted): (usize, &Value)| match (
                    self.back(back, Size::Fixed(1)),
                    wanted,
                ) {
                    (own, Value::Int(-1)) => Some(own),
                    (own @ Size::Fixed(0 | 2..), _) => own.meet(&wanted.size()),
                    _ => Some(wanted.size()),
                };
                let sizes: Option<Vec<_>> =
                    wanted.iter().rev().enumerate().map(size).rev().collect();
                let sizes = sizes.filter(|sizes| sizes.len() >= self.sizes.len());
                sizes.map(Self::of).ok_or_else(|| {
                    format!("the shape {self} cannot be expanded to {}", arguments[0])
                })
            }
            ("t", []) if self.sizes.len() > 2 => {
                Err(format!("the shape {self} has more than two dimensions"))
            }
            ("t", []) if !self.is_open => Ok(Self::of(self.sizes.iter().rev().cloned().collect())),
            ("transpose", [a, b]) => {
                let b = self.axis(b)?;
                self.edit(a, |sizes, a| Ok(b.map(|b| sizes.swap(a, b)).is_some()))
            }
            ("permute", [order @ Value::List(_)]) if !self.is_open => match self.axes(order)? {
                Some(axes)
                    if axes.len() == self.sizes.len()
                        && (0..axes.len()).all(|it| axes.contains(&it)) =>
                {
                    Ok(Self::of(axes.iter().map(|&axis| self.sizes[axis].clone()).collect()))
                }
                Some(_) => {
                    Err(format!("{order} does not name each dimension of the shape {self} once"))
                }
                None => Ok(Self::UNKNOWN),
            },
            ("unsqueeze", [dim]) => {
                // Its dimension counts among those of the result.
                let wider = self.with([&self.sizes[..], &[Size::Unknown]].concat());
                let axis = wider
                    .axis(dim)
                    .map_err(|_| format!("the shape {self} has no place for a dimension {dim}"))?;
                let around =
                    |axis| [&self.sizes[..axis], &[Size::Fixed(1)], &self.sizes[axis..]].concat();
                Ok(axis.map_or(Self::UNKNOWN, |axis| self.with(around(axis))))
            }
            ("squeeze", [dim]) => self.edit(dim, |sizes, axis| {
                let size = sizes[axis].fixed();
                size.filter(|&it| it == 1).map(|_| sizes.remove(axis));
                Ok(size.is_some())
            }),
            ("flatten", [start, end]) => {
                let end = self.axis(end)?;
                self.edit(start, |sizes, start| {
                    let Some(end) = end.filter(|&end| end >= start) else { return Ok(false) };
                    let merged = product(&sizes[start..=end]);
                    sizes.splice(start..=end, [merged]);
                    Ok(true)
                })
            }
            ("select", [dim, index]) => self.edit(dim, |sizes, axis| {
                sizes.remove(axis);
                self.holds(axis, index, &Size::Fixed(1))
            }),
            ("narrow", [dim, start, count]) => self.edit(dim, |sizes, axis| {
                sizes[axis] = count.size();
                self.holds(axis, start, &count.size())
            }),
            _ => Ok(Self::UNKNOWN),
        }
    }

    /// What a method of a `Temp` of this shape gives.
    pub(crate) fn method(&self, op: &str, arguments: &[Value]) -> Outcome {
        let operand = |at: usize| arguments.get(at).and_then(Value::shape).unwrap_or(Self::UNKNOWN);
        let shape = match (op, arguments) {
            _ if SAME.contains(&op) => self.clone(),
            (_, [dim]) if ALONG.contains(&op) => self.axis(dim).map(|_| self.clone())?,
            _ if BROADCASTING.contains(&op) => (0..arguments.len()).try_fold(self.clone(), |all, at| {
                all.broadcast(&operand(at)).ok_or_else(|| format!("the shapes {all} and {} do not broadcast", operand(at)))
            })?,
            (_, []) if TOTALS.contains(&op) => Self::of(Vec::new()),
            (_, [dims, keepdim]) if REDUCTIONS.contains(&op) => self.reduce(dims, keepdim)?,
            _ if LOSSES.contains(&op) => match operand(0) {
                target if target.sizes.is_empty() || self.meet(&target).is_some() => Self::UNKNOWN,
                target => return Err(format!("the target's shape {target} is not the input's, {self}")),
            },
            _ if !OTHERS.contains(&op) => return Ok(Value::Unknown),
            ("size", [dim]) => {
                return Ok(Value::Size(self.axis(dim)?.map_or(Size::Unknown, |axis| self.sizes[axis].clone())));
            }
            ("shape", []) if self.is_open => return Ok(Value::Unknown),
            ("shape", []) => return Ok(Value::List(self.sizes.iter().cloned().map(Value::Size).collect())),
            ("matmul", [_]) => self.matmul(&operand(0))?,
            ("linear", [_]) => match operand(0) {
                weight if weight.is_open => Self::UNKNOWN,
                weight => weight.view("t", &[]).and_then(|turned| self.matmul(&turned)).map_err(|_| {
                    format!("the shape {self} does not fit a weight of the shape {weight}, which is [out, in]")
                })?,
            },
            ("layer_norm" | "rms_norm", [_, ..]) => {
                let weight = Self { is_open: true, ..operand(0) };
                self.meet(&weight).ok_or_else(|| format!("the shape {self} does not end with {}", operand(0)))?;
                self.clone()
            }
            ("one_hot", [classes]) => self.with([&self.sizes[..], &[classes.size()]].concat()),
            ("embedding", [_]) => match operand(0) {
                Self { sizes, is_open: false } if sizes.len() == 2 => self.with([&self.sizes, &sizes[1..]].concat()),
                _ => Self::UNKNOWN,
            },
            _ => self.view(op, arguments)?,
        };
        Ok(Value::Temp(shape))
    }
}

/// What a function gives that is spelt through the library, as `torch::zeros` is.
pub(crate) fn function(name: &str, arguments: &[Value]) -> Outcome {
    let listed = |sizes: &Value| match sizes {
        Value::List(sizes) => Shape::of(sizes.iter().map(Value::size).collect()),
        _ => Shape::UNKNOWN,
    };
    Ok(Value::Temp(match (name, arguments) {
        ("zeros" | "ones" | "rand" | "randn", [sizes])
        | ("full", [sizes, _])
        | ("randint" | "tensor", [_, sizes]) => listed(sizes),
        ("scalar", [_]) => Shape::of(Vec::new()),
        ("eye", [size]) => Shape::of(vec![size.size(); 2]),
        ("arange" | "randperm", [count]) | ("linspace", [_, _, count]) => {
            Shape::of(vec![count.size()])
        }
        ("cat" | "stack", [Value::List(parts), dim])
            if matches!(parts[..], [Value::Temp(_), ..]) =>
        {
            let shapes = parts.iter().map(|part| part.shape().unwrap_or(Shape::UNKNOWN));
            joined(shapes.collect(), dim, name == "stack")?
        }
        _ => return Ok(Value::Unknown),
    }))
}

fn joined(parts: Vec<Shape>, dim: &Value, is_stacked: bool) -> Outcome<Shape> {
    // An empty vector joins with anything.
    let may_be_empty = |it: &Shape| {
        !is_stacked
            && matches!(it.sizes[..], [] | [Size::Fixed(0) | Size::Named(..) | Size::Unknown])
    };
    if parts.iter().any(|part| part.is_open || may_be_empty(part)) {
        return Ok(Shape::UNKNOWN);
    }
    let (mut all, mut total) = (Shape::UNKNOWN, Some(0_usize));
    for part in &parts {
        let mut own = if is_stacked {
            part.view("unsqueeze", std::slice::from_ref(dim))?
        } else {
            part.clone()
        };
        let Some(axis) = own.axis(dim)? else { return Ok(Shape::UNKNOWN) };
        let size = std::mem::replace(&mut own.sizes[axis], Size::Unknown);
        total = total.and_then(|total| total.checked_add(size.fixed()?));
        let conflict =
            || format!("the shapes {} and {part} cannot be joined at dimension {dim}", parts[0]);
        all = all.meet(&own).ok_or_else(conflict)?;
    }
    all.edit(dim, |sizes, axis| {
        sizes[axis] = total.map_or(Size::Unknown, Size::Fixed);
        Ok(true)
    })
}

impl Value {
    /// Its shape, if it is surely an operand.
    pub(crate) fn shape(&self) -> Option<Shape> {
        match self {
            Self::Temp(shape) | Self::Operand(shape) => Some(shape.clone()),
            Self::Int(_) | Self::Size(_) | Self::Number | Self::Bool(_) => {
                Some(Shape::of(Vec::new()))
            }
            Self::List(_) | Self::Unknown => None,
        }
    }

    pub(crate) fn size(&self) -> Size {
        match self {
            Self::Int(int) => usize::try_from(*int).map_or(Size::Unknown, Size::Fixed),
            Self::Size(size) => size.clone(),
            _ => Size::Unknown,
        }
    }
}

fn list(f: &mut fmt::Formatter<'_>, entries: impl Iterator<Item = String>) -> fmt::Result {
    write!(f, "[{}]", entries.collect::<Vec<_>>().join(", "))
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(name, _) => name.fmt(f),
            Self::Unknown => f.write_str("_"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        list(
            f,
            self.is_open
                .then(|| "..".to_owned())
                .into_iter()
                .chain(self.sizes.iter().map(Size::to_string)),
        )
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(int) => int.fmt(f),
            Self::List(values) => list(f, values.iter().map(Self::to_string)),
            _ => self.size().fmt(f),
        }
    }
}
