//! Pooling, and its gradients.

use torch_shaders::{Vars, register_type, wgsl};

use super::{Instance, Primitive, describe_planes, has_rows_of_quads, lower_planes};
use crate::FastPath;
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, LARGE_WORK, Step, params};

/// Each pair is for the height and the width. A window's elements are its taps, numbered row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pool {
    pub pooling: Pooling,
    pub size: [u32; 2],
    pub stride: [u32; 2],
    /// The padding before the first pixel.
    pub padding: [u32; 2],
    pub dilation: [u32; 2],
    /// The size of the result.
    pub to: [u32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Sum,
    Max,
    /// The tap that is largest, as `I32`: the first of equals, or the last NaN.
    ArgMax,
    /// The gradient of pooling: each pixel gets the sum of the operand over the windows that it is in. A second operand
    /// of the same shape, from `ArgMax`, leaves out the windows that it did not win.
    Spread,
}

impl Pool {
    /// Up to this many taps, a window's sizes are compiled into its kernel. Past it, a team for each window
    /// does better than a thread.
    const SMALL_WINDOW: usize = 64;

    pub fn taps(self) -> usize {
        (self.size[0] as usize).saturating_mul(self.size[1] as usize)
    }

    pub(crate) fn is_small(self) -> bool {
        self.taps() <= Self::SMALL_WINDOW
    }

    /// The most windows that one pixel is in, along each axis.
    fn cover(self) -> [u32; 2] {
        [0, 1].map(|at| ((self.size[at] - 1) * self.dilation[at] + 1).div_ceil(self.stride[at]))
    }
}

impl Primitive for Pool {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        describe_planes(node);
        if node.operands() == 2 {
            node.in_memory(&[node.layout(1).merged()]);
        }
        ((), *self)
    }

    fn class((): ()) -> Class {
        Class::EPILOGUE
    }

    fn flops(node: Instance<Self>) -> u64 {
        let pool = node.sizes;
        let [rows, cols] = if pool.pooling == Pooling::Spread { pool.cover() } else { pool.size };
        u64::from(node.numel()).saturating_mul(u64::from(rows) * u64::from(cols))
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let Self { pooling, size, stride, padding: [padding_y, padding_x], dilation, to } =
            node.sizes;
        let [[size_y, size_x], [stride_y, stride_x], [dilation_y, dilation_x]] =
            [size, stride, dilation];
        // No more windows than there are can cover a pixel.
        let windows = node.trace.strides(node.id, 0)[1].each::<2>();
        let [cover_y, cover_x] = [0, 1].map(|at| node.sizes.cover()[at].min(windows[at].0));
        let window =
            params![size_y, size_x, stride_y, stride_x, dilation_y, dilation_x, cover_y, cover_x];
        // Dilated windows span many pixels that they never read.
        let [taps, cover] = [size, [cover_y, cover_x]].map(|[y, x]| u64::from(y) * u64::from(x));
        let is_compiled_in = node.sizes.is_small() && cx.target.has(FastPath::UnrolledLoops);
        let spelt = window.map(|(name, value)| match is_compiled_in {
            true => format!("{value}u"),
            false => format!("args.{name}"),
        });

        // Where four windows lie in a few quads, those take fewer loads than their pixels.
        let lead = padding_x.wrapping_neg() % 4;
        let row_quads = (u64::from(lead)
            + 3 * u64::from(stride_x)
            + u64::from(size_x - 1) * u64::from(dilation_x))
            / 4
            + 1;
        let in_quads = is_compiled_in
            && pooling != Pooling::Spread
            && row_quads <= 4
            && node.numel() >= LARGE_WORK / 4
            && has_rows_of_quads(node);

        let mut builder = Builder::new(cx);
        let last = node.trace.node(node.id).operands.len() - 1;
        let vars = Vars::default()
            .set_each(window.map(|(name, _)| name), spelt)
            .set_each(
                ["SUM", "MAX", "SPREAD"],
                [Pooling::Sum, Pooling::Max, Pooling::Spread].map(|it| it == pooling),
            )
            .set_each(
                ["HAS_WINNERS", "BY_TAPS"],
                [last == 1, pooling == Pooling::Spread && taps < cover],
            )
            .set("IN_QUADS", in_quads)
            .set_each(
                ["LEAD", "ROW_QUADS", "COPIES"],
                if in_quads { [lead, row_quads as u32, size_x] } else { [0, 0, 1] },
            )
            .set("WINNERS", builder.bind_node(node.operand(last)))
            .set("WINNER_ADDRESS", builder.addresses(node.id, last, 0).wgsl("at"))
            .set("RESULT", register_type(node.dtype()));
        let params = [&window[..], &params![padding_y, padding_x]].concat();
        lower_planes(node, builder, (wgsl::image::POOL, vars), to, [false, in_quads], &params)
    }
}
