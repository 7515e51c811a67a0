//! The direct convolution body.

use std::fmt;

use super::{epilogue, params};
use crate::template::Vars;
use crate::{Features, Program};

const THREADS: u32 = 128;

/// The most weights in workgroup memory at once.
const STAGED_WEIGHTS: u32 = 2560;

params! {
    /// The sizes of a [`Body::Conv`](super::Body::Conv). Channels are counted within a group.
    #[allow(missing_docs)]
    ConvParams {
        images, groups, inputs, outputs,
        height, width, out_height, out_width, padding_y, padding_x,
        /// The strides of the images' four axes.
        image_n, image_c, image_y, image_x,
        /// The strides of the weight's four axes.
        weight_n, weight_c, weight_y, weight_x,
    }
}

/// The pixels that a convolution combines, along the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Stencil {
    pub size: [u32; 2],
    pub stride: [u32; 2],
    pub dilation: [u32; 2],
}

/// What one thread of a direct convolution computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Patch {
    stencil: Stencil,
    channels: u32,
    /// Each has four pixels.
    rows: u32,
}

impl Patch {
    /// The patches for `outputs` channels that fit in registers, and whose unrolled code is of a size
    /// that compiles quickly, from the largest. There is none if the stencil is too large.
    pub fn ranked(stencil: Stencil, outputs: u32) -> impl Iterator<Item = Self> {
        const PIXELS: u64 = 100;
        const PRODUCTS: u64 = 1600;
        let taps = u64::from(stencil.size[0]) * u64::from(stencil.size[1]);
        let most = (PRODUCTS / 4 / taps).min(16) as u32;
        let channels = [most, most / 2].map(|most| outputs.div_ceil(outputs.div_ceil(most.max(1))));
        let distinct = channels.into_iter().take(if channels[0] == channels[1] { 1 } else { 2 });
        let all = distinct
            .flat_map(move |channels| [4, 2, 1].map(|rows| Self { stencil, channels, rows }));
        all.filter(move |patch| {
            let [rows, cols] = patch.span();
            rows.saturating_mul(cols) <= PIXELS && patch.channels * patch.rows <= most
        })
    }

    /// Whether its sums and a row of pixels for each of its rows leave too few of 128 registers.
    pub fn is_crowded(self) -> bool {
        u64::from(self.rows) * (u64::from(4 * self.channels) + self.span()[1]) > 88
    }

    /// The threads that have work in one plane of the result.
    pub fn per_plane(self, height: u32, width: u32) -> u32 {
        height.div_ceil(self.rows) * width.div_ceil(4)
    }

    /// The workgroups of a dispatch.
    pub fn workgroups(self, sizes: &ConvParams) -> u32 {
        let per_plane = self.per_plane(sizes.out_height, sizes.out_width).div_ceil(THREADS);
        sizes.images * sizes.groups * per_plane * sizes.outputs.div_ceil(self.channels)
    }

    /// The height and width of the input that it reads.
    fn span(self) -> [u64; 2] {
        let Stencil { size, stride, dilation } = self.stencil;
        [(0, self.rows), (1, 4)].map(|(axis, count)| {
            u64::from(count - 1) * u64::from(stride[axis])
                + u64::from(size[axis] - 1) * u64::from(dilation[axis])
                + 1
        })
    }
}

impl fmt::Display for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "channels{}-rows{}", self.channels, self.rows)
    }
}

pub(super) fn wgsl(
    vars: &Vars,
    program: &Program,
    patch: Patch,
    bindings: [u8; 2],
    offsets: u16,
    features: Features,
) -> String {
    let Patch { stencil: Stencil { size, stride, dilation }, channels, rows } = patch;
    let chunk = STAGED_WEIGHTS / (size[0] * size[1] * channels.next_multiple_of(4));
    let by_rows = (features.lean || features.rolled_loops) && size[0] > 1;
    let taps_y = if by_rows { 1 } else { size[0] };
    let held = Patch { stencil: Stencil { size: [taps_y, size[1]], stride, dilation }, ..patch };
    let vars = vars
        .clone()
        .set("THREADS", THREADS)
        .set("IMAGE", bindings[0])
        .set("WEIGHT", bindings[1])
        .set("OFFSETS", offsets)
        .set("WEIGHT_OFFSET", offsets + 1)
        .set("CHANNELS", channels)
        .set("CHANNEL_QUADS", channels.div_ceil(4))
        .set("CHUNK", chunk.clamp(1, 32))
        .set("ROWS", rows)
        .set_both(["KERNEL_Y", "KERNEL_X"], size)
        .set_both(["STRIDE_Y", "STRIDE_X"], stride)
        .set_both(["DILATION_Y", "DILATION_X"], dilation)
        .set("BY_ROWS", by_rows)
        .set("TAPS_Y", taps_y)
        .set_both(["WINDOW_Y", "SPAN_X"], held.span());
    epilogue(program) + &vars.render(include_str!("../wgsl/conv.wgsl"))
}
