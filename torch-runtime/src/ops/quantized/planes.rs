//! The tensors that a weight in blocks is made of, and the ops on them.

use smallvec::SmallVec;
use torch_plan::{Layout, prims};
use torch_shaders::{Blocks, DType};

use crate::ops::OutOfRange;
use crate::ops::weight::AsWeight;
use crate::scope::Call;
use crate::shape::{Shape, ShapeEdits};
use crate::tensor::guard::Guard;
use crate::tensor::{Scope, Temp, Tensor, misuse};

/// Each plane is a matrix with a row for each of the weight's. Scales and zero points are floats, and the
/// others `U32` words.
#[derive(Clone, Debug)]
pub(crate) struct Planes<T> {
    pub(crate) blocks: Blocks,
    pub(crate) codes: T,
    pub(crate) scales: T,
    pub(crate) zero_points: Option<T>,
    pub(crate) high: Option<T>,
    pub(crate) subscales: Option<T>,
}

impl<T> Planes<T> {
    pub(crate) fn plain(blocks: Blocks, codes: T, scales: T) -> Self {
        Self { blocks, codes, scales, zero_points: None, high: None, subscales: None }
    }

    pub(super) fn map<U>(&self, mut f: impl FnMut(&T) -> U) -> Planes<U> {
        Planes {
            blocks: self.blocks,
            codes: f(&self.codes),
            scales: f(&self.scales),
            zero_points: self.zero_points.as_ref().map(&mut f),
            high: self.high.as_ref().map(&mut f),
            subscales: self.subscales.as_ref().map(f),
        }
    }

    /// Those that it has, in the order that a product takes them.
    pub(super) fn named(&self) -> impl Iterator<Item = (&'static str, &T)> {
        let all = [
            ("codes", Some(&self.codes)),
            ("scales", Some(&self.scales)),
            ("zero_points", self.zero_points.as_ref()),
            ("high", self.high.as_ref()),
            ("subscales", self.subscales.as_ref()),
        ];
        all.into_iter().filter_map(|(name, plane)| Some((name, plane?)))
    }

    /// The weight's, given a way to get a plane's.
    pub(crate) fn shape(&self, shape_of: impl Fn(&T) -> Shape) -> Shape {
        let words = shape_of(&self.codes);
        [words[0], words[1] * 32 / usize::from(self.blocks.bits)].into()
    }
}

impl Planes<Tensor> {
    #[track_caller]
    pub(crate) fn dequantize(&self) -> Tensor {
        let _call = Call::enter("dequantize");
        let guard = Guard::for_op(self.codes.device());
        guard.finish_op(self.lift(guard.scope()).values())
    }

    fn lift<'s>(&self, scope: Scope<'s>) -> Planes<Temp<'s>> {
        self.map(|plane| scope.lift(plane).contiguous())
    }

    /// `x · selfᵀ`.
    #[track_caller]
    pub(crate) fn multiply<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        let (mut shape, own) = (x.shape(), self.shape(Tensor::shape));
        if shape.last() != Some(&own[1]) || !x.dtype().is_floating_point() {
            misuse!(
                "{} of the shape {shape} cannot be multiplied by a weight of the shape {own}",
                x.dtype()
            );
        }
        let planes = self.lift(x.scope());
        let rows = x.detach().reshape([x.numel() / own[1], own[1]]).in_memory();
        let mut operands: SmallVec<[Temp; 5]> =
            [rows].into_iter().chain(planes.named().map(|(_, &it)| it)).collect();
        operands[1] = planes.codes.relayout(Layout::contiguous(own).transpose(0, 1));
        shape[x.dim() - 1] = own[0];
        let prim = prims::Matmul::by_blocks(self.blocks);
        let weight = self.clone();
        let product = x.scope().record(prim, x.dtype(), shape, &operands);
        product.with_backward([x], move |grad, _, _| {
            [grad.matmul(weight.lift(grad.scope()).values().to_dtype(grad.dtype()))]
        })
    }

    /// The values of the rows that `indices` names.
    #[track_caller]
    pub(crate) fn look_up<'s>(&self, indices: Temp<'s>, outside: OutOfRange) -> Temp<'s> {
        indices.expect_indices();
        let (mut shape, rows) = (indices.shape(), indices.reshape([indices.numel()]));
        shape.push(self.shape(Tensor::shape)[1]);
        self.map(|plane| rows.looked_up(plane.weight_arg(), outside)).values().reshape(shape)
    }
}

impl<'s> Planes<Temp<'s>> {
    /// What they stand for, as an `F32` matrix.
    #[track_caller]
    fn values(&self) -> Temp<'s> {
        let planes: SmallVec<[Temp; 5]> = self.named().map(|(_, it)| it.detach()).collect();
        let prim = prims::Dequantize { blocks: self.blocks };
        self.codes.scope().record(prim, DType::F32, self.shape(|it| it.shape()), &planes)
    }
}
