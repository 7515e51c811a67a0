//! An input that is a tensor or a value on the host, and the checks that every input passes.

use std::fmt;

use torch::{DType, Shape, Temp, Tensor};

use crate::cache::Growth;
use crate::element::Number;
use crate::error::ensure;
use crate::file::checked_shape;
use crate::input::sealed::Value;
use crate::values::HOST_ELEMENTS;
use crate::{Axis, ElementType, Port};

/// One input of a run: a tensor, or a value on the host.
///
/// A value on the host is a constant of that run. So a branch or a shape that depends on it reads nothing back.
/// The model is checked and lowered for each new value, as it is for new shapes: give data that keeps changing as a tensor.
///
/// ```no_run
/// use torch_onnx::{Feed, Model};
///
/// let (samples, state) = (torch::zeros([1, 576]), torch::zeros([2, 1, 128]));
/// let inputs = [("input", Feed::from(&samples)), ("state", state.into()), ("sr", 16_000.into())];
/// let outputs = Model::open("silero_vad.onnx")?.run(inputs)?;
/// # Ok::<(), torch_onnx::Error>(())
/// ```
#[derive(Clone)]
pub struct Feed<T = Tensor>(pub(crate) Form<T>);

#[derive(Clone)]
pub(crate) enum Form<T> {
    Tensor(T),
    /// With no shape, it is one number, in as many dimensions as its input declares.
    Host(DType, Option<Shape>, Vec<Number>),
    /// The start of a cache's buffer.
    Cached(DType, Shape, Growth),
}

/// What a [`Feed`] on the host is made of: `bool`, `i32`, `i64`, `f32` or `f64`.
pub trait HostElement: sealed::HostElement {}

mod sealed {
    pub struct Converted(pub(super) super::Number);

    pub trait HostElement: torch::Element {
        fn convert(self) -> Converted;
    }
}

macro_rules! host_elements {
    ($($type:ty as $wide:ty),*) => {$(
        impl HostElement for $type {}
        impl sealed::HostElement for $type {
            fn convert(self) -> sealed::Converted {
                sealed::Converted(<$wide>::from(self).into())
            }
        }

        /// One number on the host. It takes as many dimensions of size 1 as its input declares.
        impl<T> From<$type> for Feed<T> {
            fn from(number: $type) -> Self {
                Self::on_host(&[number], None)
            }
        }
    )*};
}
host_elements!(bool as i64, i32 as i64, i64 as i64, f32 as f64, f64 as f64);

impl<T> Feed<T> {
    /// Up to 4,096 elements on the host, in row-major order.
    pub fn host<E: HostElement>(elements: &[E], shape: impl Into<Shape>) -> Self {
        Self::on_host(elements, Some(shape.into()))
    }

    fn on_host<E: HostElement>(elements: &[E], shape: Option<Shape>) -> Self {
        Self(Form::Host(E::DTYPE, shape, elements.iter().map(|it| it.convert().0).collect()))
    }
}

impl From<Tensor> for Feed {
    fn from(tensor: Tensor) -> Self {
        Self(Form::Tensor(tensor))
    }
}

impl From<&Tensor> for Feed {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl<'s> From<Temp<'s>> for Feed<Temp<'s>> {
    fn from(temp: Temp<'s>) -> Self {
        Self(Form::Tensor(temp))
    }
}

impl<T> fmt::Debug for Feed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_on_host = matches!(self.0, Form::Host(..));
        f.debug_struct("Feed").field("is_on_host", &is_on_host).finish_non_exhaustive()
    }
}

/// All that lowering knows of one input. Runs whose inputs are equal in this share their first stage.
#[derive(Clone, PartialEq)]
pub(crate) struct Given {
    /// The position of its input among the model's.
    pub(crate) port: usize,
    pub(crate) ty: ElementType,
    pub(crate) shape: Shape,
    pub(crate) origin: Origin,
}

#[derive(Clone)]
pub(crate) enum Origin {
    Tensor,
    Host(Vec<Number>),
    Cached(Growth),
}

impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        // A NaN equals itself here, and the two zeros differ.
        let bits = |number: &Number| (number.int(), number.float().to_bits());
        match (self, other) {
            (Self::Tensor, Self::Tensor) => true,
            (Self::Host(own), Self::Host(other)) => own.iter().map(bits).eq(other.iter().map(bits)),
            (Self::Cached(own), Self::Cached(other)) => own == other,
            _ => false,
        }
    }
}

impl<V: Value> Form<V> {
    /// Checks it against `port`, which is the model's input at the position `at`. It gives its tensor, if it has one.
    pub(crate) fn checked(self, at: usize, port: &Port) -> Result<(Given, Option<V>), String> {
        let given = |dtype, shape, origin| {
            check(port, dtype, shape).map(|ty| Given { port: at, ty, shape, origin })
        };
        match self {
            Self::Tensor(tensor) => {
                let (dtype, shape, _) = tensor.describe();
                Ok((given(dtype, shape, Origin::Tensor)?, Some(tensor)))
            }
            Self::Cached(dtype, shape, growth) => {
                Ok((given(dtype, shape, Origin::Cached(growth))?, None))
            }
            Self::Host(dtype, shape, numbers) => {
                let (rank, count) = (port.axes.as_ref().map_or(0, Vec::len), numbers.len());
                let shape = shape.map_or_else(|| checked_shape(&vec![1; rank]), Ok)?;
                let ty = check(port, dtype, shape)?;
                ensure!(count == shape.numel(), "has the shape {shape}, and {count} elements");
                ensure!(
                    count <= HOST_ELEMENTS,
                    "has {count} elements on the host, past the limit of {HOST_ELEMENTS}; give it as a tensor"
                );
                let wraps = |number: &&Number| ty.is_integer() && number.to(ty) != **number;
                if let Some(number) = numbers.iter().find(wraps) {
                    return Err(format!("is {ty}, which cannot hold {}", number.int()));
                }
                let origin = Origin::Host(numbers.into_iter().map(|it| it.to(ty)).collect());
                Ok((Given { port: at, ty, shape, origin }, None))
            }
        }
    }
}

/// Floats of either width are taken for floats, and integers of either sign for integers.
fn check(port: &Port, dtype: DType, shape: Shape) -> Result<ElementType, String> {
    let kind = |dtype: DType| (dtype.is_floating_point(), dtype == DType::Bool);
    let fits = |(axis, &size): (&Axis, &usize)| !matches!(*axis, Axis::Fixed(own) if own != size);
    let has_shape =
        |axes: &Vec<Axis>| axes.len() == shape.len() && axes.iter().zip(shape.iter()).all(fits);
    checked_shape(&shape).map_err(|reason| format!("is too large: {reason}"))?;
    let is_right = |ty: &ElementType| {
        kind(ty.dtype()) == kind(dtype) && port.axes.as_ref().is_none_or(has_shape)
    };
    port.element
        .filter(is_right)
        .ok_or_else(|| format!("must be {}, not {dtype}{shape}", port.signature()))
}
