//! Lets a convolution read what a `pad`, a `cat` or an upsampling was made of, so that it is never stored.

use torch_macros::tensor_ops;
use torch_plan::prims::{self, Claim, Constant, Resize, Sampling, Write};
use torch_plan::{Layout, Prim};

use crate::scope::with_stack;
use crate::tensor::Temp;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Takes these images as `conv`'s input, and gives the primitive with the one or two operands that stand
    /// for them. Neither they nor the weight need a gradient.
    pub(super) fn folded_into(
        self,
        mut conv: prims::Conv,
        weight: Self,
    ) -> (prims::Conv, Self, Option<Self>) {
        let mut images = self;
        if let Some((inner, [top, left])) = self.before_padding() {
            let [height, width] = [2, 3].map(|axis| (self.size(axis) - inner.size(axis)) as u32);
            conv.padding = [conv.padding[0] + top, conv.padding[1] + left];
            conv.end_padding =
                [conv.end_padding[0] + height - top, conv.end_padding[1] + width - left];
            images = inner;
        }

        let (first, second) = images.before_cat().map_or((images, None), |[a, b]| (a, Some(b)));
        let ((first, first_growth), second) =
            (first.before_upsampling(), second.map(Self::before_upsampling));
        let growth = [first_growth, second.map_or([0; 2], |(_, growth)| growth)];
        let (in_parts, second) = (prims::Conv { growth, ..conv }, second.map(|(part, _)| part));
        if in_parts == conv && second.is_none() {
            return (conv, images, None);
        }
        let pages = [first, weight].into_iter().chain(second).map(Self::pages).sum();
        match in_parts.takes_parts(
            images.shape(),
            weight.shape(),
            self.dtype(),
            pages,
            &self.scope().target(),
        ) {
            true => (in_parts, first, second),
            false => (conv, images, None),
        }
    }

    /// If it is a write: the memory that it went to, the region there, and what was written.
    fn as_write(self) -> Option<(Self, Layout, Self)> {
        let (prim, operands) = with_stack(|stack| stack.maker(self.handle))?;
        (prim == Write::REGION.into()).then(|| {
            let (region, whole) = (Self::new(operands[0]), Layout::contiguous(self.shape()));
            (region.relayout(whole), region.layout(), Self::new(operands[1]))
        })
    }

    /// If it is a write over a part of something: that, the region, and what was written.
    fn as_overwrite(self) -> Option<(Self, Layout, Self)> {
        let (memory, region, values) = self.as_write()?;
        let (prim, operands) = with_stack(|stack| stack.maker(memory.handle))?;
        let old = Self::new(*operands.first().filter(|_| prim == Claim { keep: true }.into())?);
        Some((old, region, values))
    }

    /// The images inside a border of zeros, and the rows and columns before them.
    fn before_padding(self) -> Option<(Self, [u32; 2])> {
        let (old, region, inner) = self.as_overwrite()?;
        // A number is copied to memory before it is written over.
        let (prim, operands) = with_stack(|stack| stack.maker(old.handle))?;
        let is_zeros = prim == prims::Map(torch_shaders::MapOp::Cast).into()
            && with_stack(|stack| stack.primitive(operands[0])) == Constant::ZERO.into();
        let (width, whole) = (self.size(3) as u32, Layout::contiguous(self.shape()));
        let before @ [top, left] = [region.offset / width, region.offset % width];
        let is_inside = is_zeros
            && inner.dim() == 4
            && region
                == whole.narrow(2, top as usize, inner.size(2)).narrow(
                    3,
                    left as usize,
                    inner.size(3),
                );
        is_inside.then_some((inner, before))
    }

    /// The two images whose channels these are.
    fn before_cat(self) -> Option<[Self; 2]> {
        let (old, second_region, second) = self.as_overwrite()?;
        let (_, first_region, first) = old.as_write().filter(|_| old.shape() == self.shape())?;
        let (whole, split) = (Layout::contiguous(self.shape()), *first.shape().get(1)?);
        let regions =
            [whole.narrow(1, 0, split), whole.narrow(1, split, self.size(1).checked_sub(split)?)];
        ([first_region, second_region] == regions).then_some([first, second])
    }

    /// The images that these repeat each pixel of, and how often each side was doubled.
    fn before_upsampling(self) -> (Self, [u8; 2]) {
        let doublings = |small: Self, axis: usize| {
            let factor = self.size(axis) / small.size(axis);
            (factor * small.size(axis) == self.size(axis) && factor.is_power_of_two())
                .then(|| factor.ilog2() as u8)
        };
        if let Some((prim, operands)) = with_stack(|stack| stack.maker(self.handle))
            && let Prim::Resize(Resize {
                sampling: Sampling::Nearest | Sampling::NearestCentre,
                is_adjoint: false,
                ..
            }) = prim
            && let small = Self::new(operands[0])
            && let [Some(down), Some(across)] = [2, 3].map(|axis| doublings(small, axis))
        {
            return (small, [down, across]);
        }
        (self, [0; 2])
    }
}
