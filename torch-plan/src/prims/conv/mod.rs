//! Convolution in two dimensions: direct, or as an implicit GEMM, whose right matrix is the image's windows.

mod direct;

use torch_shaders::MatmulParams;

use super::matmul::{Elements, Gemm, Matrix};
use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer, Strides};
use crate::lower::{Context, Step};

/// Operands: the images and the weight, neither of them empty. Each pair is for the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv {
    pub stride: [u32; 2],
    /// The zeros before the first pixel, and after the last.
    pub padding: [u32; 2],
    pub end_padding: [u32; 2],
    pub dilation: [u32; 2],
}

impl Primitive for Conv {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        let run = if node.target.has_matrix_units_for(node.dtype) { 8 } else { 4 };
        for view in [0, 1].map(|position| node.layout(position)) {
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
        match direct::suits(&problem, cx.target) {
            true => direct::lower(node, &problem, cx),
            false => implicit_gemm(node, &problem).lower(cx),
        }
    }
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
    image_strides: [u32; 4],
    weight_strides: [u32; 4],
}

impl Problem {
    fn of(node: Instance<Conv>) -> Self {
        let [image, weight] =
            [0, 1].map(|position| node.trace.strides(node.id, position)[0].each::<4>());
        let [images, channels, size @ ..] = image.map(|(size, _)| size);
        let [all_outputs, inputs, window @ ..] = weight.map(|(size, _)| size);
        let (conv, groups) = (node.sizes, channels / inputs);
        let out_size = [0, 1].map(|axis| {
            let padded = size[axis] + conv.padding[axis] + conv.end_padding[axis];
            (padded - conv.dilation[axis] * (window[axis] - 1) - 1) / conv.stride[axis] + 1
        });
        let [image_strides, weight_strides] =
            [image, weight].map(|axes| axes.map(|(_, stride)| stride));
        let outputs = all_outputs / groups;
        Self {
            conv,
            images,
            groups,
            inputs,
            outputs,
            size,
            window,
            out_size,
            image_strides,
            weight_strides,
        }
    }
}

/// One product for each image and group: the weight's rows times a column for each window.
fn implicit_gemm(node: Instance<Conv>, problem: &Problem) -> Gemm {
    let &Problem { conv, images, groups, inputs, outputs, size, window, out_size, .. } = problem;
    let ([image_n, image_c, pixel @ ..], [weight_n, weight_c, tap @ ..]) =
        (problem.image_strides, problem.weight_strides);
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
