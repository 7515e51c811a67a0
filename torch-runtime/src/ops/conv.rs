//! Convolutions and their transposes.

use torch_macros::tensor_ops;

use super::window::{narrowed, width_only};
use super::{Pair, Window, fitted};
use crate::shape::{Shape, shapes};
use crate::tensor::{Operand, Temp, misuse};
use torch_plan::prims;

/// The options of a convolution. By default the stride and dilation are 1, with no padding and one group.
/// In one dimension, give each option one number.
///
/// ```
/// let (image, weight) = (torch::ones([3, 8, 8]), torch::ones([5, 3, 3, 3]));
/// let halved = image.conv2d(&weight, torch::Conv::default().stride(2).padding(1));
/// assert_eq!(halved.shape(), [5, 4, 4]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Conv {
    /// Its size comes from the weight.
    pub(super) window: Window,
    groups: usize,
    pub(super) output_padding: [usize; 2],
    /// Whether the padding follows from the sizes of the input and the weight.
    is_same: bool,
}

impl Default for Conv {
    fn default() -> Self {
        Self { window: Window::new(1), groups: 1, output_padding: [0; 2], is_same: false }
    }
}

impl Conv {
    /// How far the kernel moves each time.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { window: self.window.stride(stride), ..self }
    }

    /// The zeros added at each edge.
    pub fn padding(self, padding: impl Pair) -> Self {
        Self { window: self.window.padding(padding), is_same: false, ..self }
    }

    /// The zeros added before the top and the left, and after the bottom and the right.
    pub fn uneven_padding(self, before: impl Pair, after: impl Pair) -> Self {
        Self { window: self.window.uneven_padding(before, after), is_same: false, ..self }
    }

    /// Pads so that the result has the input's size over the stride, rounded up: PyTorch's
    /// `padding="same"`. An odd zero goes at the end. A transposed convolution cannot take it.
    pub fn padding_same(self) -> Self {
        Self { is_same: true, ..self }
    }

    /// The distance between the kernel's elements.
    pub fn dilation(self, dilation: impl Pair) -> Self {
        Self { window: self.window.dilation(dilation), ..self }
    }

    /// How many groups the channels are split into. Each output sees only its own group's inputs.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// For a transposed convolution, what is added to the far edges of the result.
    pub fn output_padding(self, output_padding: impl Pair) -> Self {
        Self { output_padding: output_padding.both(), ..self }
    }

    /// The number of groups.
    pub fn group_count(&self) -> usize {
        self.groups
    }

    /// The windows of a kernel of this `size`, over the last two dimensions of `shape`.
    #[track_caller]
    pub(super) fn window_for(&self, size: [usize; 2], shape: Shape, transposed: bool) -> Window {
        if !transposed && self.output_padding != [0; 2] {
            misuse!("only a transposed convolution can take `output_padding`");
        }
        let window = self.window.with_size(size);
        if !self.is_same {
            return window;
        }
        if transposed {
            misuse!("a transposed convolution cannot take `padding_same`");
        }
        let both =
            [0, 1].map(|axis| window.slide(axis).same_padding(shape[shape.len() - 2 + axis]));
        window.uneven_padding(both.map(|it| it / 2), both.map(|it| it.div_ceil(2)))
    }

    pub(super) fn primitive(&self) -> prims::Conv {
        let Window { stride, padding, end_padding, dilation, .. } = self.window;
        let [stride, padding, end_padding, dilation] =
            [stride, padding, end_padding, dilation].map(narrowed);
        prims::Conv::new(stride, [padding, end_padding], dilation)
    }

    #[track_caller]
    fn widths_only(self) -> Self {
        let output_padding = width_only("output padding", self.output_padding, 0);
        Self { window: self.window.widths_only(), output_padding, ..self }
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Convolves `[batch, in, height, width]`, or one such image, with a `weight` of
    /// `[out, in / groups, kernel height, kernel width]`. A bias added to the result joins its kernel.
    pub fn conv2d(self, weight: impl Operand<'s>, conv: Conv) -> Self {
        if self.dim() == 3 {
            return self.unsqueeze(0).conv2d(weight, conv).squeeze(0);
        }
        let (x, weight, conv) = self.convolution_operands(weight, conv, false);
        x.convolved(weight, conv)
    }

    /// The transpose of [`conv2d`](Self::conv2d), with a `weight` of
    /// `[in, out / groups, kernel height, kernel width]`.
    pub fn conv_transpose2d(self, weight: impl Operand<'s>, conv: Conv) -> Self {
        if self.dim() == 3 {
            return self.unsqueeze(0).conv_transpose2d(weight, conv).squeeze(0);
        }
        let (x, weight, conv) = self.convolution_operands(weight, conv, true);
        let size = |axis| {
            shapes::transposed_size(
                &x.shape(),
                2 + axis,
                conv.window.slide(axis),
                conv.output_padding[axis],
                &conv,
            )
        };
        x.convolved_back(weight, conv, [fitted(size(0)), fitted(size(1))])
    }

    /// Convolves `[batch, in, length]` with a `weight` of `[out, in / groups, kernel]`.
    pub fn conv1d(self, weight: impl Operand<'s>, conv: Conv) -> Self {
        self.unsqueeze(-2)
            .conv2d(self.scope().lift(weight).unsqueeze(-2), conv.widths_only())
            .squeeze(-2)
    }

    /// The transpose of [`conv1d`](Self::conv1d), with a `weight` of `[in, out / groups, kernel]`.
    pub fn conv_transpose1d(self, weight: impl Operand<'s>, conv: Conv) -> Self {
        self.unsqueeze(-2)
            .conv_transpose2d(self.scope().lift(weight).unsqueeze(-2), conv.widths_only())
            .squeeze(-2)
    }

    /// Both in one scope, checked against each other, and `conv` with the kernel's size.
    fn convolution_operands(
        self,
        weight: impl Operand<'s>,
        mut conv: Conv,
        transposed: bool,
    ) -> (Self, Self, Conv) {
        let scope = self.scope().innermost(&[weight.arg()]);
        let (x, weight, groups) =
            (scope.bring(self.into()), scope.bring(weight.arg()), conv.groups);
        if x.dtype() != weight.dtype() || !x.dtype().is_floating_point() {
            misuse!(
                "it takes two tensors of one float dtype, not {} and {}",
                x.dtype(),
                weight.dtype()
            );
        }
        let (input, kernel) = (x.shape(), weight.shape());
        fitted(shapes::convolution(&input, &kernel, 2, groups, transposed));
        conv.window = conv.window_for([kernel[2], kernel[3]], input, transposed);
        (x, weight.as_weight(), conv)
    }

    pub(super) fn convolved(self, weight: Self, conv: Conv) -> Self {
        let (batch, [rows, cols]) = (self.size(0), conv.window.counts(self.shape()));
        let shape = Shape::from([batch, weight.size(0), rows, cols]);
        if self.numel() == 0 {
            return self.scope().record(
                prims::Constant::ZERO,
                self.dtype(),
                shape,
                &[self, weight],
            );
        }
        conv.window.expect_short_sides(self.shape());
        self.scope().record(
            conv.primitive(),
            self.dtype(),
            shape,
            &[self.in_memory(), weight.in_memory()],
        )
    }
}
