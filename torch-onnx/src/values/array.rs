//! Small tensors on the host, for arithmetic on shapes and constants.

use torch::Shape;

use crate::ElementType;
use crate::element::Number;
use crate::file::Raw;

#[derive(Clone)]
pub(crate) struct Array {
    pub(crate) ty: ElementType,
    pub(crate) shape: Shape,
    /// In row-major order.
    pub(crate) numbers: Vec<Number>,
}

impl Array {
    pub(crate) fn of(raw: &Raw) -> Self {
        Self { ty: raw.ty, shape: raw.shape, numbers: raw.numbers().collect() }
    }

    /// `element` gets each position's coordinates.
    pub(super) fn from_fn(
        ty: ElementType,
        shape: Shape,
        element: impl Fn(Shape) -> Number,
    ) -> Self {
        let coordinates = |mut flat: usize| {
            let mut at = shape;
            for size in at.iter_mut().rev() {
                (*size, flat) = (flat % *size, flat / *size);
            }
            at
        };
        let numbers = (0..shape.numel()).map(|flat| element(coordinates(flat)).to(ty)).collect();
        Self { ty, shape, numbers }
    }

    /// The element at the last coordinates of `at`, with broadcasting.
    pub(super) fn get(&self, at: &[usize]) -> Number {
        let own = at[at.len() - self.shape.len()..].iter().zip(self.shape.iter());
        self.numbers[own.fold(0, |flat, (&at, &size)| flat * size + at % size)]
    }

    pub(crate) fn ints(&self) -> Vec<i64> {
        self.numbers.iter().map(|number| number.int()).collect()
    }

    pub(crate) fn floats(&self) -> Vec<f64> {
        self.numbers.iter().map(|number| number.float()).collect()
    }

    /// The number that all its elements are.
    pub(crate) fn only_number(&self) -> Option<Number> {
        match &self.numbers[..] {
            [] => Some(Number::Int(0).to(self.ty)),
            [first, rest @ ..] => rest.iter().all(|it| it == first).then_some(*first),
        }
    }
}
