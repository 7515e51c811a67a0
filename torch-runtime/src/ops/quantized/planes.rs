//! The tensors that a weight in blocks is made of, and the ops on them. `shaders/src/wgsl/blocks.wgsl` unpacks
//! them in a product as [`Planes::values`] does here.

use smallvec::SmallVec;
use torch_plan::{Layout, prims};
use torch_shaders::{Blocks, Coding, DType};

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
        let prim = prims::Matmul { ranks: [1; 4], blocks: Some(self.blocks) };
        let weight = self.clone();
        let product = match operands.len() < x.scope().target().max_bindings as usize {
            true => x.scope().record(prim, x.dtype(), shape, &operands),
            false => planes.multiply_unpacked(rows).reshape(shape),
        };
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
    /// `rows · selfᵀ` on a device that cannot bind every plane to one kernel. The weight is unpacked in strips.
    #[track_caller]
    fn multiply_unpacked(&self, rows: Temp<'s>) -> Temp<'s> {
        const STRIP_ELEMENTS: usize = 1 << 22;
        let (count, step) = (self.codes.size(0), (STRIP_ELEMENTS / rows.size(1)).max(1));
        let strips = (0..count.max(1)).step_by(step).map(|first| {
            let strip = self.map(|plane| plane.narrow(0, first, step.min(count - first)));
            rows.widened().linear(strip.values()).to_dtype(rows.dtype())
        });
        crate::cat(&strips.collect::<Vec<_>>(), 1)
    }

    /// What they stand for, as an `F32` matrix.
    #[track_caller]
    fn values(&self) -> Temp<'s> {
        let (Blocks { bits, high_bits, coding, .. }, shape) =
            (self.blocks, self.shape(|it| it.shape()));
        // A number for each code, from one for each of its blocks.
        let spread = |each: Temp<'s>| {
            let blocks = [shape[0], each.size(1), shape[1] / each.size(1)];
            each.unsqueeze(2).expand(blocks).reshape(shape).to_dtype(DType::F32)
        };
        let mut codes = fields(self.codes, bits);
        if let Some(high) = self.high {
            codes |= fields(high, high_bits).bitwise_left_shift(u32::from(bits));
        }
        let steps = match (coding, self.zero_points) {
            (_, Some(zero_points)) => codes.to_dtype(DType::F32) - spread(zero_points),
            (Coding::Offset, _) => codes.to_dtype(DType::F32),
            (Coding::Levels, _) => {
                let levels = codes.scope().tensor(&Blocks::LEVELS.map(f32::from), [16]);
                levels.index_select_or_zero(0, codes.flatten(0, 1)).reshape(shape)
            }
            _ => codes.to_dtype(DType::F32) - self.blocks.middle(),
        };
        let subscales = self.subscales.map(|words| fields(words, 8));
        if coding != Coding::Offset {
            let signed = subscales.map(|bytes| (bytes ^ 128).to_dtype(DType::I32) - 128);
            return steps
                * signed.map_or(spread(self.scales), |it| spread(self.scales) * spread(it));
        }
        let [scale, offset] = [0, 1].map(|which| {
            let own = |pairs: Temp<'s>| {
                spread(pairs.unflatten(1, [pairs.size(1) / 2, 2]).select(2, which))
            };
            subscales.map_or(own(self.scales), |it| own(self.scales) * own(it))
        });
        steps * scale + offset
    }
}

/// Cuts each word of a matrix into fields of this many bits.
#[track_caller]
fn fields(words: Temp<'_>, bits: u8) -> Temp<'_> {
    let (bits, sizes) = (u32::from(bits), [words.size(0), words.size(1), 32 / usize::from(bits)]);
    let words = words.unsqueeze(2).expand(sizes);
    let shifts = (words.positions(2) * bits).to_dtype(DType::U32);
    (words.bitwise_right_shift(shifts) & ((1 << bits) - 1)).flatten(1, 2)
}
