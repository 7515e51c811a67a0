//! Convolution in two dimensions: direct, or as an implicit GEMM, whose right matrix is the image's windows.

mod direct;

use torch_shaders::{DType, MatmulParams};

use super::matmul::{Elements, Gemm, Matrix};
use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer, Strides};
use crate::lower::{Context, Step};
use crate::{Shape, Target, product};

/// Operands: the images and the weight, neither of them empty. Each pair is for the height and the width.
///
/// Where it [takes parts](Self::takes_parts), a third operand may hold the later channels of the images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv {
    pub stride: [u32; 2],
    /// The zeros before the first pixel, and after the last.
    pub padding: [u32; 2],
    pub end_padding: [u32; 2],
    pub dilation: [u32; 2],
    /// For each part, how many times each side is doubled by repeating pixels. Other images have 0.
    pub growth: [[u8; 2]; 2],
}

impl Conv {
    /// Whether the kernel that suits these shapes can read its images in parts, which take this many `pages`
    /// with the weight.
    pub fn takes_parts(
        self,
        images: Shape,
        weight: Shape,
        dtype: DType,
        pages: u64,
        target: &Target,
    ) -> bool {
        let [images, weight] =
            [images, weight].map(|shape| std::array::from_fn(|at| shape[at] as u32));
        let problem = Problem::new(self, images, weight);
        let results = [problem.images, problem.outputs, problem.out_size[0], problem.out_size[1]];
        let pages = pages + target.pages(product(results.map(|size| size as usize)), dtype);
        problem.groups == 1
            && pages <= target.max_bindings.into()
            && direct::suits(&problem, target)
    }
}

impl Primitive for Conv {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        let run = if node.target.has_matrix_units_for(node.dtype) { 8 } else { 4 };
        for position in 0..node.operands() {
            let view = node.layout(position);
            node.in_memory(&[view.unmerged(4).aligned_to(view.offset, run)]);
        }
        ((), *self)
    }

    fn class((): ()) -> Class {
        Class::Epilogue { prologue: false }
    }

    fn flops(node: Instance<Self>) -> u64 {
        let Problem { inputs, window: [rows, cols], .. } = Problem::of(node);
        2 * u64::from(node.numel()) * u64::from(inputs * rows * cols)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let problem = Problem::of(node);
        match is_in_parts(node) || direct::suits(&problem, cx.target) {
            true => direct::lower(node, &problem, cx),
            false => implicit_gemm(node, &problem).lower(cx),
        }
    }
}

fn is_in_parts(node: Instance<Conv>) -> bool {
    node.trace.node(node.id).operands.len() == 3 || node.sizes.growth[0] != [0; 2]
}

/// The size and the stride of each axis of an operand.
fn axes(node: Instance<Conv>, position: usize) -> [(u32, u32); 4] {
    node.trace.strides(node.id, position)[0].each()
}

/// The sizes of one convolution. Channels are counted within a group.
struct Problem {
    conv: Conv,
    images: u32,
    groups: u32,
    inputs: u32,
    outputs: u32,
    /// The height and width of an image, of the weight, and of the result.
    size: [u32; 2],
    window: [u32; 2],
    out_size: [u32; 2],
}

impl Problem {
    fn of(node: Instance<Conv>) -> Self {
        let [[images, mut channels, height, width], weight] =
            [0, 1].map(|position| axes(node, position).map(|(size, _)| size));
        if is_in_parts(node) {
            channels = weight[1];
        }
        let [down, across] = node.sizes.growth[0];
        Self::new(node.sizes, [images, channels, height << down, width << across], weight)
    }

    fn new(conv: Conv, [images, channels, size @ ..]: [u32; 4], weight: [u32; 4]) -> Self {
        let [all_outputs, inputs, window @ ..] = weight;
        let groups = channels / inputs;
        let out_size = [0, 1].map(|axis| {
            let padded = size[axis] + conv.padding[axis] + conv.end_padding[axis];
            (padded - conv.dilation[axis] * (window[axis] - 1) - 1) / conv.stride[axis] + 1
        });
        Self { conv, images, groups, inputs, outputs: all_outputs / groups, size, window, out_size }
    }
}

/// One product for each image and group: the weight's rows times a column for each window.
fn implicit_gemm(node: Instance<Conv>, problem: &Problem) -> Gemm {
    let &Problem { conv, images, groups, inputs, outputs, size, window, out_size } = problem;
    let [[image_n, image_c, pixel @ ..], [weight_n, weight_c, tap @ ..]] =
        [0, 1].map(|position| axes(node, position).map(|(_, stride)| stride));
    let both = |sizes: [u32; 2], strides: [u32; 2], apart: [u32; 2]| {
        [0, 1].map(|axis| (sizes[axis], strides[axis].wrapping_mul(apart[axis])))
    };
    let batch = |position: usize, image: u32, group: u32| {
        Strides::merging([(images, image), (groups, group)])
            .aligned_as(&node.trace.strides(node.id, position)[0])
    };
    let steps = |channel: u32, [y, x]: [(u32, u32); 2]| Strides::merging([(inputs, channel), y, x]);
    let weight = Matrix {
        position: 1,
        strides: [
            batch(1, 0, weight_n.wrapping_mul(outputs)),
            Strides::merging([(outputs, weight_n)]),
            steps(weight_c, both(window, tap, [1; 2])),
        ],
        elements: Elements::Plain,
    };
    let args = [[out_size[1], image_c], conv.stride, conv.padding, conv.dilation, size, pixel];
    let windows = Matrix {
        position: 0,
        strides: [
            batch(0, image_n, image_c.wrapping_mul(inputs)),
            Strides::merging(both(out_size, pixel, conv.stride)),
            steps(image_c, both(window, pixel, conv.dilation)),
        ],
        elements: match [conv.padding, conv.end_padding] {
            [[0, 0], [0, 0]] => Elements::Plain,
            _ => Elements::Padded(window, std::array::from_fn(|at| args[at / 2][at % 2])),
        },
    };
    let sizes = MatmulParams {
        batch: images * groups,
        m: outputs,
        n: out_size[0] * out_size[1],
        k: inputs * window[0] * window[1],
    };
    Gemm { id: node.id, dtype: node.dtype(), sizes, matrices: [weight, windows] }
}
