//! A plain `f64` interpreter that shares no code with the library: every result is a dense copy.

use torch::Tensor;

use crate::support::{Rng, assert_close};

#[derive(Clone, Debug)]
pub(crate) struct Dense {
    pub(crate) shape: Vec<usize>,
    pub(crate) data: Vec<f64>,
}

impl Dense {
    pub(crate) fn from_fn(shape: &[usize], mut element: impl FnMut(&[usize]) -> f64) -> Self {
        let mut at = vec![0; shape.len()];
        let data = (0..shape.iter().product()).map(|_| {
            let value = element(&at);
            for axis in (0..shape.len()).rev() {
                at[axis] = (at[axis] + 1) % shape[axis];
                if at[axis] > 0 {
                    break;
                }
            }
            value
        });
        Self { data: data.collect(), shape: shape.to_vec() }
    }

    pub(crate) fn random(shape: &[usize], rng: &mut Rng) -> Self {
        Self::from_fn(shape, |_| rng.unit())
    }

    pub(crate) fn upload(&self) -> Tensor {
        torch::tensor(&self.data, &self.shape)
    }

    #[track_caller]
    pub(crate) fn assert_matches(&self, what: &str, tensor: &Tensor, tolerance: f64) {
        assert_eq!(tensor.shape(), self.shape, "{what}");
        assert_close(what, &tensor.to_vec(), &self.data, tolerance);
    }

    /// The element at the trailing coordinates of `at`, with broadcasting, where `edit` may change each.
    fn get_with(&self, at: &[usize], edit: impl Fn(usize, usize) -> usize) -> f64 {
        // Tests are not optimised, and iterators would take most of their time here and in `dot`.
        let (shape, mut flat, mut axis) = (&self.shape[..], 0, 0);
        let at = &at[at.len() - shape.len()..];
        while axis < shape.len() {
            flat = flat * shape[axis] + if shape[axis] == 1 { 0 } else { edit(axis, at[axis]) };
            axis += 1;
        }
        self.data[flat]
    }

    pub(crate) fn get(&self, at: &[usize]) -> f64 {
        self.get_with(at, |_, at| at)
    }

    pub(crate) fn map(&self, f: impl Fn(f64) -> f64) -> Self {
        Self { shape: self.shape.clone(), data: self.data.iter().map(|&x| f(x)).collect() }
    }

    pub(crate) fn zip(&self, other: &Self, f: impl Fn(f64, f64) -> f64) -> Self {
        Self::from_fn(&broadcast(&self.shape, &other.shape).unwrap(), |at| {
            f(self.get(at), other.get(at))
        })
    }

    pub(crate) fn reshape(&self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), data: self.data.clone() }
    }

    pub(crate) fn expand(&self, shape: &[usize]) -> Self {
        Self::from_fn(shape, |at| self.get(at))
    }

    pub(crate) fn transpose(&self, a: usize, b: usize) -> Self {
        let mut shape = self.shape.clone();
        shape.swap(a, b);
        Self::from_fn(&shape, |at| {
            self.get_with(at, |axis, own| {
                if axis == a {
                    at[b]
                } else if axis == b {
                    at[a]
                } else {
                    own
                }
            })
        })
    }

    /// The positions `picks` of one axis.
    pub(crate) fn take(&self, axis: usize, picks: &[usize]) -> Self {
        Self::from_fn(&with(&self.shape, axis, picks.len()), |at| {
            self.get_with(at, |own, at| if own == axis { picks[at] } else { at })
        })
    }

    pub(crate) fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        self.take(axis, &(start..start + len).collect::<Vec<_>>())
    }

    /// A copy with `values` at the positions of one axis from `start` on.
    pub(crate) fn put(&self, axis: usize, start: usize, values: &Self) -> Self {
        Self::from_fn(&self.shape, |at| {
            match (start..start + values.shape[axis]).contains(&at[axis]) {
                true => values.get_with(at, |own, at| if own == axis { at - start } else { at }),
                false => self.get(at),
            }
        })
    }

    /// Keeps the axis, with size 1.
    pub(crate) fn reduce(&self, axis: usize, f: impl Fn(f64, f64) -> f64) -> Self {
        Self::from_fn(&with(&self.shape, axis, 1), |at| {
            let line = (0..self.shape[axis])
                .map(|k| self.get_with(at, |own, at| if own == axis { k } else { at }));
            line.reduce(&f).unwrap()
        })
    }

    pub(crate) fn sum(&self, axis: usize) -> Self {
        self.reduce(axis, |a, b| a + b)
    }

    pub(crate) fn softmax(&self, axis: usize) -> Self {
        let weights = self.zip(&self.reduce(axis, f64::max), |x, max| (x - max).exp());
        weights.zip(&weights.sum(axis), |weight, sum| weight / sum)
    }

    pub(crate) fn matmul(&self, other: &Self) -> Self {
        let ([a @ .., m, k], [b @ .., _, n]) = (&self.shape[..], &other.shape[..]) else {
            panic!("not matrices")
        };
        let batch = broadcast(a, b).unwrap();
        let left = self.expand(&[&batch[..], &[*m, *k]].concat());
        let right =
            other.expand(&[&batch[..], &[*k, *n]].concat()).transpose(batch.len(), batch.len() + 1);
        let mut data = Vec::new();
        for (left, right) in left.data.chunks(m * k).zip(right.data.chunks(n * k)) {
            for row in left.chunks(*k) {
                data.extend(right.chunks(*k).map(|column| dot(row, column)));
            }
        }
        Self { shape: [&batch[..], &[*m, *n]].concat(), data }
    }
}

pub(crate) fn with(shape: &[usize], axis: usize, size: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[axis] = size;
    shape
}

pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let size =
        |shape: &[usize], back: usize| shape.len().checked_sub(back).map_or(1, |axis| shape[axis]);
    let sizes = (1..=a.len().max(b.len())).rev().map(|back| match (size(a, back), size(b, back)) {
        (1, size) | (size, 1) => Some(size),
        (a, b) => (a == b).then_some(a),
    });
    sizes.collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    let (mut sum, mut at, len) = (0.0, 0, a.len());
    while at < len {
        (sum, at) = (sum + a[at] * b[at], at + 1);
    }
    sum
}
