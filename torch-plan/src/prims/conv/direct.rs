//! Direct convolution: each thread keeps some pixels of some output channels in registers.

use std::fmt;

use torch_shaders::{DType, Template, Vars, wgsl};

use super::{Conv, Instance, Interleave, Problem, bind_images, bind_weight, bounds};
use crate::error::Result;
use crate::lower::{Builder, Context, Step, params};
use crate::{FastPath, Target};

const THREADS: u32 = 128;
/// The most weights in workgroup memory at once.
const STAGED_WEIGHTS: u32 = 2560;

/// A product is better with many channels, unless there are pixels enough to fill the GPU.
pub(super) fn is_better_than_a_product(problem: &Problem, dtype: DType, target: &Target) -> bool {
    let &Problem { images, groups, inputs, outputs, window, out_size, .. } = problem;
    let pixels = images * out_size[0] * out_size[1];
    let is_better = match window {
        // With a 1×1 window, a thread would wait for one input at a time.
        [1, 1] => {
            inputs <= 4
                || (outputs <= 32 && pixels >= 1 << 17 && !target.has_matrix_units_for(dtype))
        }
        _ => {
            let few_channels =
                (outputs <= 32 || inputs <= 4) && (inputs <= 64 || pixels >= 1 << 14);
            few_channels || pixels * outputs / 2048 >= target.profile.full_grid()
        }
    };
    groups > 1 || is_better
}

/// Whether the window is small enough for a thread's registers.
pub(super) fn takes(problem: &Problem) -> bool {
    ThreadTile::ranked(problem.conv, problem.window, problem.outputs).next().is_some()
}

pub(super) fn lower(node: Instance<Conv>, problem: &Problem, cx: Context) -> Result<Step> {
    let &Problem { conv, images, groups, outputs, .. } = problem;
    let Conv { stride, dilation, .. } = conv;
    let ([rows, cols], [out_height, out_width]) = (problem.window, problem.out_size);

    let is_lean = !cx.target.has(FastPath::ManyRegisters);
    let mut tiles: Vec<_> = ThreadTile::ranked(conv, [rows, cols], outputs).collect();
    let workgroups = |tile: &ThreadTile| {
        let per_plane = (out_height.div_ceil(tile.rows) * out_width.div_ceil(4)).div_ceil(THREADS);
        images * groups * per_plane * outputs.div_ceil(tile.channels)
    };
    // Several rows share their loads, but a core needs several workgroups to hide its waits.
    let is_too_tall = |tile: &ThreadTile| tile.rows > 1 && workgroups(tile) < 4 * cx.cores();
    tiles.sort_by_key(|tile| (is_lean && tile.is_crowded(), is_too_tall(tile)));
    let (tile, trial) = cx.choices.pick(|| problem.name(node.dtype()), &tiles);

    let mut builder = Builder::new(cx);
    let by_rows = (is_lean || !cx.target.has(FastPath::UnrolledLoops)) && rows > 1;
    let held = ThreadTile { size: [if by_rows { 1 } else { rows }, cols], ..tile };
    let chunk = STAGED_WEIGHTS / (rows * cols * tile.channels.next_multiple_of(4));
    let vars = Vars::default()
        .set_each(["THREADS", "ROWS", "CHUNK"], [THREADS, tile.rows, chunk.clamp(1, 32)])
        .set_each(["CHANNELS", "CHANNEL_QUADS"], [tile.channels, tile.channels.div_ceil(4)])
        .set_each(["KERNEL_Y", "KERNEL_X", "TAPS_Y"], [rows, cols, held.size[0]])
        .set_each(["STRIDE_Y", "STRIDE_X"], stride)
        .set_each(["DILATION_Y", "DILATION_X"], dilation)
        .set_each(["WINDOW_Y", "SPAN_X"], held.span())
        .set("BOUNDS", bounds(node, &mut builder, |_| 0))
        .set_each(["BY_ROWS", "INTERLEAVED"], [by_rows, conv.interleave != Interleave::NONE]);
    let (vars, strides) = bind_weight(node, &mut builder, vars);
    let (vars, mut params) = bind_images(node, problem, &mut builder, vars);
    let template = Template::new(wgsl::conv::DIRECT, vars);
    params.extend(params![groups, out_height, out_width].into_iter().chain(strides));
    builder.add_program(cx.group, problem.width());
    builder.takes_tiles(FastPath::DirectConvolution.into());
    Ok(Step { trial, ..builder.finish_template(template, &params, workgroups(&tile))?.into() })
}

/// What one thread computes: some output channels, for some rows of four pixels.
#[derive(Clone, Copy)]
struct ThreadTile {
    conv: Conv,
    /// The height and width of the weight.
    size: [u32; 2],
    channels: u32,
    rows: u32,
}

impl ThreadTile {
    /// The tiles for `outputs` channels that fit in registers, and whose unrolled code is of a size
    /// that compiles quickly, from the largest. There is none if the weight is too large.
    fn ranked(conv: Conv, size: [u32; 2], outputs: u32) -> impl Iterator<Item = Self> {
        const PIXELS: u64 = 100;
        const PRODUCTS: u64 = 1600;
        let most = (PRODUCTS / 4 / (u64::from(size[0]) * u64::from(size[1]))).min(16) as u32;
        let channels = [most, most / 2].map(|most| outputs.div_ceil(outputs.div_ceil(most.max(1))));
        let distinct = channels.into_iter().take(if channels[0] == channels[1] { 1 } else { 2 });
        let all = distinct
            .flat_map(move |channels| [4, 2, 1].map(|rows| Self { conv, size, channels, rows }));
        all.filter(move |tile| {
            let [rows, cols] = tile.span();
            rows.saturating_mul(cols) <= PIXELS && tile.channels * tile.rows <= most
        })
    }

    /// Whether the tile's sums and a row of pixels for each of its rows leave too few of 128 registers.
    fn is_crowded(self) -> bool {
        u64::from(self.rows) * (u64::from(4 * self.channels) + self.span()[1]) > 88
    }

    /// The height and width of the input that the tile reads.
    fn span(self) -> [u64; 2] {
        [(0, self.rows), (1, 4)].map(|(axis, count)| {
            u64::from(count - 1) * u64::from(self.conv.stride[axis])
                + u64::from(self.size[axis] - 1) * u64::from(self.conv.dilation[axis])
                + 1
        })
    }
}

impl fmt::Display for ThreadTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "channels{}-rows{}", self.channels, self.rows)
    }
}
