//! The adjoints of a convolution. That in its input is also the transposed convolution.

use smallvec::SmallVec;
use torch_macros::tensor_ops;
use torch_plan::{Layout, prims};
use torch_shaders::DType;

use super::{Conv, Window};
use crate::shape::{Shape, ShapeEdits};
use crate::tensor::{Scope, Temp};

/// One axis of a strided convolution, taken backwards.
///
/// The input `i` and the tap `k` meet at `i * stride + k * dilation`. Taps that are `period` apart reach the
/// same places, and are one phase. Each phase is a convolution of its own with a stride of 1, so no work is
/// spent on the zeros that would lie between the inputs.
#[derive(Clone, Copy)]
struct Phases {
    /// The first tap of the first of them, and how many there are.
    first: usize,
    count: usize,
    period: usize,
    /// The taps of the longest, and the inputs between two of them.
    taps: usize,
    dilation: usize,
}

impl Phases {
    fn of(window: Window, axis: usize) -> Self {
        let (size, stride, dilation) =
            (window.size[axis], window.stride[axis], window.dilation[axis]);
        let (mut common, mut rest) = (stride, dilation);
        while rest > 0 {
            (common, rest) = (rest, common % rest);
        }
        let (period, dilation) = (stride / common, dilation / common);
        Self { first: 0, count: period.min(size), period, taps: size.div_ceil(period), dilation }
    }

    /// Those of a kernel of this `size` that have every tap, and those that have one fewer.
    fn by_length(self, size: usize) -> impl Iterator<Item = Self> + Clone {
        let long = size - (self.taps - 1) * self.period;
        let short = Self { first: long, count: self.count - long, taps: self.taps - 1, ..self };
        [Self { count: long, ..self }, short].into_iter().filter(|it| it.count > 0)
    }

    /// Splits `axis` of a kernel into these phases, which are equally long, and their taps from the last.
    fn pick(self, kernel: Layout, axis: usize) -> Layout {
        let mut picked = kernel.narrow(axis, self.first, self.count).insert(axis + 1, self.taps);
        picked.strides[axis + 1] = kernel.strides[axis].wrapping_mul(self.period as u32);
        picked.flip(axis + 1)
    }

    fn reach(self) -> usize {
        (self.taps - 1) * self.dilation
    }

    /// For each of `size` places along `axis`, where its value lies among `len` results of each phase, which
    /// are these `strides` apart. It is -1 where no tap reaches.
    #[track_caller]
    fn sources(
        self,
        scope: Scope<'_>,
        window: Window,
        axis: usize,
        [len, size]: [usize; 2],
        strides: [usize; 2],
    ) -> Temp<'_> {
        let grid = scope.zeros([self.count, len]);
        let (phase, at) = (grid.positions(0), grid.positions(1));
        // One that is larger still is never taken.
        let [stride, dilation] =
            [window.stride, window.dilation].map(|pair| pair[axis].min(i32::MAX as usize));
        let places = at * stride + phase * dilation - window.padding[axis];
        let sources = phase * strides[0] + at * strides[1];
        scope.full([size], -1).scatter_or_skip(0, places.flatten(0, 1), sources.flatten(0, 1))
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// From the gradient of a convolution's result, that of its operand at `position`.
    pub(crate) fn convolution_gradient(
        self,
        prim: prims::Conv,
        [x, weight]: [Self; 2],
        position: usize,
    ) -> Self {
        let wide = |pair: [u32; 2]| pair.map(|size| size as usize);
        let mut conv = Conv::default()
            .stride(wide(prim.stride))
            .uneven_padding(wide(prim.padding), wide(prim.end_padding))
            .dilation(wide(prim.dilation))
            .groups(x.size(1) / weight.size(1));
        conv.window.size = [weight.size(2), weight.size(3)];
        match position {
            0 => self.convolved_back(weight, conv, [x.size(2), x.size(3)]),
            _ => x.weight_gradient(self, conv).to_dtype(weight.dtype()),
        }
    }

    /// The adjoint of [`Self::convolved`] in its input, which had this `size`.
    pub(super) fn convolved_back(self, weight: Self, conv: Conv, size: [usize; 2]) -> Self {
        self.phase_by_phase(weight, conv, size).with_backward(
            [self, weight],
            move |grad, [x, weight], _| {
                [grad.convolved(weight, conv), grad.weight_gradient(x, conv)]
            },
        )
    }

    /// The values of [`Self::convolved_back`], with no gradient.
    fn phase_by_phase(self, weight: Self, conv: Conv, size: [usize; 2]) -> Self {
        let (window, scope) = (conv.window, self.scope());
        let [rows, cols] = [0, 1].map(|axis| Phases::of(window, axis));
        let mut sides = [[rows.reach(), cols.reach()]; 2];
        // With one phase the result is in order already, so the padding can crop it.
        if window.stride == [1, 1] {
            let mut x = self;
            for axis in 0..2 {
                let (len, first) = (self.size(2 + axis), window.padding[axis]);
                let (start, end) =
                    (first.saturating_sub(sides[0][axis]), len.min(first + size[axis]));
                x = x.narrow(2 + axis, start, end - start);
                sides[0][axis] = sides[0][axis].saturating_sub(first);
                sides[1][axis] = first + size[axis] - end;
            }
            return x.through_phases(weight, conv, [rows, cols], sides);
        }
        if let Some(interleaved) = self.interleaved(weight, conv, [rows, cols], size) {
            return interleaved;
        }

        let (height, width) = (self.size(2) + rows.reach(), self.size(3) + cols.reach());
        let (channels, area) = (conv.group_count() * weight.size(1), height * width);
        let all = Shape::from([self.size(0), channels, rows.count, cols.count, height, width]);
        let mut pieces = SmallVec::<[(Layout, Self); 4]>::new();
        for down in rows.by_length(window.size[0]) {
            for across in cols.by_length(window.size[1]) {
                let region = Layout::contiguous(all).narrow(2, down.first, down.count).narrow(
                    3,
                    across.first,
                    across.count,
                );
                sides[0] = [down.reach(), across.reach()];
                pieces.push((
                    region,
                    self.through_phases(weight, conv, [down, across], sides).reshape(region.shape),
                ));
            }
        }
        let phases = match pieces[..] {
            [(_, only)] => only,
            _ => scope.assemble(self.dtype(), all, pieces.into_iter()),
        };
        let shape = Shape::from([self.size(0), channels, size[0], size[1]]);
        let down = rows.sources(scope, window, 0, [height, size[0]], [cols.count * area, width]);
        let across = cols.sources(scope, window, 1, [width, size[1]], [area, 1]);
        let (down, across) = (down.unsqueeze(1).expand(shape), across.expand(shape));
        // An index of -1 reads as 0.
        let sources = (down | across).lt(0).where_cond(-1, down + across);
        let planes = Shape::from([shape[0], shape[1], rows.count * cols.count * area]);
        phases.reshape(planes).gather_or_zero(2, sources.flatten(2, 3)).reshape(shape)
    }

    /// The same as one node, which puts each phase's results in their places. That takes phases of one length.
    fn interleaved(
        self,
        weight: Self,
        conv: Conv,
        phases: [Phases; 2],
        size: [usize; 2],
    ) -> Option<Self> {
        let (window, mut interleave) = (conv.window, prims::Interleave::NONE);
        let mut sides = [[0; 2]; 2];
        for (axis, own) in phases.into_iter().enumerate() {
            let (stride, padding) = (window.stride[axis], window.padding[axis]);
            let (first, end) = (padding / stride, (padding + size[axis]).div_ceil(stride));
            if window.dilation[axis] > 1 || !window.size[axis].is_multiple_of(stride) {
                return None;
            }
            sides[0][axis] = own.reach().checked_sub(first)?;
            sides[1][axis] = end.checked_sub(self.size(2 + axis))?;
            interleave.steps[axis] = stride.try_into().ok()?;
            interleave.crop[0][axis] = (padding % stride) as u8;
            interleave.crop[1][axis] = (end * stride - padding - size[axis]) as u8;
        }
        let (turned, plain) = weight.in_phases(conv, phases, sides);
        let (x, prim) =
            (self.detach().in_memory(), prims::Conv { interleave, ..plain.primitive() });
        plain.window.expect_short_sides(x.shape());
        let shape = Shape::from([x.size(0), conv.group_count() * weight.size(1), size[0], size[1]]);
        (x.numel() > 0)
            .then(|| self.scope().record(prim, x.dtype(), shape, &[x, turned.in_memory()]))
    }

    /// One plain convolution, with these zeros before and after, that gives a channel for each of `weight`'s
    /// and each of these phases.
    fn through_phases(
        self,
        weight: Self,
        conv: Conv,
        phases: [Phases; 2],
        sides: [[usize; 2]; 2],
    ) -> Self {
        let (turned, plain) = weight.in_phases(conv, phases, sides);
        self.detach().convolved(turned, plain)
    }

    /// The weight and the options of that convolution, from this weight.
    fn in_phases(
        self,
        conv: Conv,
        [rows, cols]: [Phases; 2],
        [before, after]: [[usize; 2]; 2],
    ) -> (Self, Conv) {
        let (groups, outputs) = (conv.group_count(), self.size(1));
        let inputs = self.size(0) / groups;
        let weight = self.detach().unflatten(0, [groups, inputs]);
        let turned = weight
            .relayout(rows.pick(cols.pick(weight.layout(), 4), 3))
            .permute([0, 2, 3, 5, 1, 4, 6])
            .reshape([groups * outputs * rows.count * cols.count, inputs, rows.taps, cols.taps]);
        let mut plain = Conv::default()
            .dilation([rows.dilation, cols.dilation])
            .groups(groups)
            .uneven_padding(before, after);
        plain.window.size = [rows.taps, cols.taps];
        (turned, plain)
    }

    /// The adjoint of [`Self::convolved`] in its weight, as `F32` so that its sum is rounded once. It is one product for each
    /// sample, so that even a small kernel's gradient fills the GPU.
    fn weight_gradient(self, grad: Self, conv: Conv) -> Self {
        let groups = conv.group_count();
        let patches = self.in_groups(groups).in_memory().windows(conv.window, 0.0);
        // `[batch, groups, rows, columns, in / groups, kernel rows, kernel columns]`.
        let patches = patches.permute([0, 1, 5, 6, 2, 3, 4]);
        let rows = grad.in_memory().in_groups(groups).detach();
        let taps = patches.shape()[4..].iter().product();
        let shape = Shape::from([self.size(0), groups, rows.size(2), taps]);
        let [height, width] = conv.window.size;
        let each = self.scope().record(
            prims::Matmul::over([1, 2, 2, 3]),
            DType::F32,
            shape,
            &[rows, patches],
        );
        if self.size(0) == 1 { each } else { each.sum_dim(0, false) }
            .reshape([grad.size(1), self.size(1) / groups, height, width])
            .with_backward([self, grad], move |weight, [x, grad], _| {
                let (weight, size) = (weight.to_dtype(x.dtype()), [x.size(2), x.size(3)]);
                [grad.convolved_back(weight, conv, size), x.convolved(weight, conv)]
            })
    }

    fn in_groups(self, groups: usize) -> Self {
        let mut shape = self.shape();
        shape[1] /= groups;
        shape.insert(1, groups);
        self.reshape(shape)
    }
}
