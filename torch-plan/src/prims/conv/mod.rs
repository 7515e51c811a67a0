//! Convolution in two dimensions: direct, on matrix units, or as an implicit GEMM, whose right matrix is the
//! image's windows.

mod cooperative;
mod direct;
mod method;
mod sites;
mod small;
mod staged;
mod winograd;

use smallvec::SmallVec;
use torch_shaders::{DType, MatmulParams, Vars, Width, wgsl};

pub use self::method::Method;
use super::matmul::{Elements, Gemm, Matrix};
use super::{Instance, PadMode, Primitive, Prologue};
use crate::error::Result;
use crate::ir::{Class, Describer, Sharing, Strides};
use crate::lower::{Builder, Context, Step, bundle, params};
use crate::{Shape, Target, product};

/// Operands: the images and the weight, neither of them empty. Each pair is for the height and the width.
///
/// Where the convolution has its own kernel, further operands may hold the later channels of the images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv {
    pub stride: [u32; 2],
    /// The pixels before the first, and after the last. In a strip of a convolution that has its own kernel, they may be
    /// negative numbers that have wrapped.
    pub padding: [u32; 2],
    pub end_padding: [u32; 2],
    /// What the padding holds: never a number other than 0.
    pub border: PadMode,
    pub dilation: [u32; 2],
    /// For each part, how many times each side is doubled by repeating pixels. Other images have 0.
    pub growth: [[u8; 2]; Self::MAX_PARTS],
    pub interleave: Interleave,
    /// The kind of kernel, if selection has chosen another than the likeliest.
    pub method: Option<Method>,
    /// Whether it may share a dispatch with others of that method.
    pub is_branch: bool,
    /// Whether the result is `[images, pixels, channels]`. It then has no interleave, and its channels come in eights.
    pub has_channels_last: bool,
    /// Work on the images, which are then one part.
    pub prologue: Option<Prologue>,
}

/// Makes a convolution the phases of a transposed one: each `steps[0] * steps[1]` outputs are one channel of
/// the result, and take turns along its rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interleave {
    pub steps: [u8; 2],
    /// The rows and columns that are then left out at the start, and at the end.
    pub crop: [[u8; 2]; 2],
}

impl Interleave {
    pub const NONE: Self = Self { steps: [1; 2], crop: [[0; 2]; 2] };
}

impl Conv {
    /// Each part has its own loads in the kernel.
    pub const MAX_PARTS: usize = 4;

    /// A convolution that reads one image with zeros around it.
    pub fn new(
        stride: [u32; 2],
        [padding, end_padding]: [[u32; 2]; 2],
        dilation: [u32; 2],
    ) -> Self {
        let (border, growth) = (PadMode::Zeros, [[0; 2]; Self::MAX_PARTS]);
        Self {
            stride,
            padding,
            end_padding,
            border,
            dilation,
            growth,
            interleave: Interleave::NONE,
            method: None,
            is_branch: false,
            has_channels_last: false,
            prologue: None,
        }
    }

    /// Whether the kernel that suits these shapes is no product. Only such a kernel can read its images in parts or
    /// with another border than zeros, and interleave its results.
    pub(crate) fn has_own_kernel(
        self,
        [images, weight]: [Shape; 2],
        parts: usize,
        dtype: DType,
        target: &Target,
    ) -> bool {
        let problem = Problem::new(self, sizes(images), sizes(weight), parts);
        Method::ranked(&problem, dtype, target)[0] != Method::Product
    }

    /// The name of the work, and the methods that can take a node with this many operands.
    pub(crate) fn methods(
        self,
        [images, weight]: [Shape; 2],
        operands: usize,
        dtype: DType,
        target: &Target,
    ) -> (impl FnOnce() -> String + use<>, SmallVec<[Method; 4]>) {
        let problem = Problem::of_operands(self, [images, weight].map(sizes), operands);
        let mut ranked = Method::ranked(&problem, dtype, target);
        ranked.retain(|it| *it != Method::Product || self.is_plain(operands));
        // A strip can be too small for the kernel that the whole had.
        ranked.extend(ranked.is_empty().then_some(Method::Small));
        if target.forces_matrix_units && ranked.first() == Some(&Method::Cooperative) {
            ranked.truncate(1);
        }
        (move || format!("method-{}", problem.name(dtype)), ranked)
    }

    /// The method that selection has chosen, or else will.
    pub(crate) fn likeliest_method(
        self,
        shapes: [Shape; 2],
        operands: usize,
        dtype: DType,
        target: &Target,
    ) -> Method {
        self.method.unwrap_or_else(|| self.methods(shapes, operands, dtype, target).1[0])
    }

    /// Whether a product can do the work.
    fn is_plain(self, operands: usize) -> bool {
        !self.has_parts(operands)
            && (self.interleave, self.border) == (Interleave::NONE, PadMode::Zeros)
    }

    /// Whether a node with this many operands reads anything but one image as it lies.
    pub(crate) fn has_parts(self, operands: usize) -> bool {
        operands > 2 || self.growth[0] != [0; 2]
    }
}

impl Primitive for Conv {
    type Structure = Sharing;
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> (Sharing, Self) {
        let run = if node.target.has_matrix_units_for(node.dtype) { 8 } else { 4 };
        for position in 0..Prologue::others(self.prologue, node.operands()) {
            let view = node.layout(position);
            node.in_memory(&[view.unmerged(4).aligned_to(view.offset, run)]);
        }
        self.prologue.inspect(|prologue| prologue.describe(node));
        (self.method.filter(|_| self.is_branch).map_or(Sharing::Never, Sharing::Branch), *self)
    }

    fn class(sharing: Sharing) -> Class {
        Class::Epilogue { prologue: false, sharing }
    }

    fn flops(node: Instance<Self>) -> u64 {
        let Problem { inputs, window: [rows, cols], .. } = Problem::of(node);
        2 * u64::from(node.numel()) * u64::from(inputs * rows * cols)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        if cx.group.parts().len() > 1 {
            return bundle::branches(cx);
        }
        let problem = Problem::of(node);
        let is_plain = node.sizes.is_plain(own_operands(node));
        let (has_work, is_turned) = (node.sizes.prologue.is_some(), node.sizes.has_channels_last);
        // The weight's copy takes a binding.
        let is_possible = |method: &Method| match method {
            Method::Winograd | Method::Direct if has_work || is_turned => false,
            Method::Staged if is_turned => false,
            Method::Cooperative | Method::Winograd => cx.pages() < cx.target.max_bindings,
            Method::Staged | Method::Direct | Method::Small => true,
            Method::Product => is_plain,
        };
        let mut ranked = Method::ranked(&problem, node.dtype(), cx.target);
        ranked.sort_by_key(|&method| Some(method) != node.sizes.method);
        match ranked.into_iter().find(is_possible).unwrap_or(Method::Small) {
            Method::Cooperative => cooperative::lower(node, &problem, cx),
            Method::Winograd => winograd::lower(node, &problem, cx),
            Method::Staged => staged::lower(node, &problem, cx),
            Method::Direct => direct::lower(node, &problem, cx),
            Method::Small => small::lower(node, &problem, cx),
            Method::Product => implicit_gemm(node, &problem).lower(cx),
        }
    }
}

fn sizes(shape: Shape) -> [u32; 4] {
    std::array::from_fn(|at| shape[at] as u32)
}

/// The number of operands, without those of a prologue.
fn own_operands(node: Instance<Conv>) -> usize {
    Prologue::others(node.sizes.prologue, node.trace.node(node.id).operands.len())
}

fn is_in_parts(node: Instance<Conv>) -> bool {
    node.sizes.has_parts(own_operands(node))
}

/// The positions of the operands that hold the images' channels.
fn parts(node: Instance<Conv>) -> impl Iterator<Item = usize> {
    (0..own_operands(node)).filter(|&position| position != 1)
}

/// The size and the stride of each axis of an operand.
fn axes(node: Instance<Conv>, position: usize) -> [(u32, u32); 4] {
    node.trace.strides(node.id, position)[0].each()
}

/// The WGSL that tells each part's channels and chunks. `chunks` gives how many chunks a number of channels takes.
fn bounds(node: Instance<Conv>, builder: &mut Builder, chunks: impl Fn(u32) -> u32) -> String {
    let (mut start, mut so_far) = ("vec2u()".to_owned(), [0, 0]);
    let section = |(number, position)| {
        let channels =
            if is_in_parts(node) { axes(node, position)[1].0 } else { axes(node, 1)[1].0 };
        so_far = [so_far[0] + channels, so_far[1] + chunks(channels)];
        let at = builder.push_args(&so_far);
        let end = format!("vec2(args.a{at}, args.a{})", at + 1);
        let start = std::mem::replace(&mut start, end.clone());
        let section = Vars::default().set("PART", number);
        section.set_each(["START", "END"], [start, end]).render(wgsl::conv::BOUNDS)
    };
    parts(node).enumerate().map(section).collect()
}

/// Binds the weight of a kernel that is no product, and gives the values and arguments that address it.
fn bind_weight(
    node: Instance<Conv>,
    builder: &mut Builder,
    vars: Vars,
) -> (Vars, [(&'static str, u32); 4]) {
    let [weight_n, weight_c, weight_y, weight_x] = axes(node, 1).map(|(_, stride)| stride);
    let vars = vars
        .set("WEIGHT", builder.bind_node(node.operand(1)))
        .set("WEIGHT_OFFSET", builder.offset_arg(node.id, 1));
    (vars, params![weight_n, weight_c, weight_y, weight_x])
}

/// Binds the images of a kernel that is no product, and gives the values and arguments that describe the images and the
/// result.
fn bind_images(
    node: Instance<Conv>,
    problem: &Problem,
    builder: &mut Builder,
    vars: Vars,
) -> (Vars, Vec<(&'static str, u32)>) {
    let &Problem { conv, images, inputs, outputs, size: [height, width], .. } = problem;
    let ([padding_y, padding_x], [result_height, result_width]) =
        (conv.padding, problem.result_size());
    let [crop_y, crop_x] = conv.interleave.crop[0].map(u32::from);
    let all_outputs = problem.groups * outputs;
    #[rustfmt::skip]
    let params = Vec::from(params![
        images, inputs, outputs, all_outputs, height, width, padding_y, padding_x, result_height, result_width, crop_y, crop_x,
    ]);
    let section = |(number, position): (usize, usize)| {
        let mut words = |words: &[u32]| {
            let first = usize::from(builder.push_args(words));
            (first..first + words.len())
                .map(|at| format!("args.a{at}"))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let strides = words(&axes(node, position).map(|(_, stride)| stride));
        let growth = if is_in_parts(node) {
            words(&conv.growth[number].map(u32::from))
        } else {
            String::new()
        };
        let (binding, offset) =
            (builder.bind_node(node.operand(position)), builder.offset_arg(node.id, position));
        Vars::default()
            .set_each(["PART", "IMAGE", "OFFSET"], [number, binding.into(), offset.into()])
            .set_each(["STRIDES", "GROWTH"], [strides, growth])
            .render(wgsl::conv::PART)
    };
    let sections: String = parts(node).enumerate().map(section).collect();
    let border = Vars::default()
        .set_each(
            ["REFLECTS", "WRAPS"],
            [PadMode::Reflect, PadMode::Circular].map(|it| conv.border == it),
        )
        .set_each(
            ["IS_ZEROS", "HAS_WORK"],
            [conv.border == PadMode::Zeros, conv.prologue.is_some()],
        );
    let border = match conv.prologue {
        Some(prologue) => (border.set("WORK", prologue.wgsl(node.id, builder)))
            .set("CHANNELS", builder.push_args(&[problem.groups * inputs])),
        None => border,
    };
    let count = parts(node).count();
    let vars = vars
        .set("IMAGES", sections + &border.render(wgsl::conv::BORDER))
        .set_each(["PARTS", "LAST_PART"], [count, count - 1])
        .set_each(["HAS_WORK", "CHANNELS_LAST"], [conv.prologue.is_some(), conv.has_channels_last])
        .set_each(["STEPS_Y", "STEPS_X"], conv.interleave.steps)
        .set_each(["IN_PARTS", "HAS_ZEROS"], [count > 1, conv.border == PadMode::Zeros]);
    (vars, params)
}

/// The sizes of one convolution. Channels are counted within a group.
struct Problem {
    conv: Conv,
    images: u32,
    groups: u32,
    inputs: u32,
    outputs: u32,
    /// How many operands hold the images' channels.
    parts: usize,
    /// The height and width of an image, of the weight, and of the result.
    size: [u32; 2],
    window: [u32; 2],
    out_size: [u32; 2],
}

impl Problem {
    fn of(node: Instance<Conv>) -> Self {
        let shapes = [0, 1].map(|position| axes(node, position).map(|(size, _)| size));
        Self::of_operands(node.sizes, shapes, own_operands(node))
    }

    /// From the sizes of a node's first two operands.
    fn of_operands(conv: Conv, [first, weight]: [[u32; 4]; 2], operands: usize) -> Self {
        let ([images, own, height, width], [down, across]) = (first, conv.growth[0]);
        let channels = if conv.has_parts(operands) { weight[1] } else { own };
        Self::new(conv, [images, channels, height << down, width << across], weight, operands - 1)
    }

    /// Lets the epilogue load what is the same for a whole channel by that channel.
    fn tell_channels(&self, builder: &mut Builder) {
        match self.conv.has_channels_last {
            true => builder.cols = Some(self.planes()[0]),
            false => builder.channels = Some(self.planes()),
        }
    }

    /// The channels of the result, and the pixels of each.
    fn planes(&self) -> [u32; 2] {
        let phases = self.conv.interleave.steps.map(u32::from).iter().product::<u32>();
        [self.groups * self.outputs / phases, self.result_size().iter().product()]
    }

    fn new(
        conv: Conv,
        [images, channels, size @ ..]: [u32; 4],
        weight: [u32; 4],
        parts: usize,
    ) -> Self {
        let [all_outputs, inputs, window @ ..] = weight;
        let groups = channels / inputs;
        let out_size = [0, 1].map(|axis| {
            let padded =
                size[axis].wrapping_add(conv.padding[axis]).wrapping_add(conv.end_padding[axis]);
            (padded - conv.dilation[axis] * (window[axis] - 1) - 1) / conv.stride[axis] + 1
        });
        Self {
            conv,
            images,
            groups,
            inputs,
            outputs: all_outputs / groups,
            parts,
            size,
            window,
            out_size,
        }
    }

    /// The height and width of the result, once it is interleaved.
    fn result_size(&self) -> [u32; 2] {
        let Interleave { steps, crop: [before, after] } = self.conv.interleave;
        [0, 1].map(|axis| {
            self.out_size[axis] * u32::from(steps[axis])
                - u32::from(before[axis])
                - u32::from(after[axis])
        })
    }

    /// How many neighbouring results the epilogue can take at once.
    fn width(&self) -> Width {
        let is_in_rows = self.conv.interleave == Interleave::NONE && !self.conv.has_channels_last;
        match is_in_rows && self.out_size[1].is_multiple_of(4) {
            true => Width::Quad,
            false => Width::Scalar,
        }
    }

    fn results(&self) -> u64 {
        let Self { images, groups, outputs, out_size, .. } = *self;
        product([images, groups, outputs, out_size[0], out_size[1]].map(|size| size as usize))
            as u64
    }

    /// What tells apart convolutions whose quickest variants may differ.
    fn name(&self, dtype: DType) -> String {
        let Self {
            images,
            groups,
            inputs,
            outputs,
            size: [height, width],
            window: [rows, cols],
            ..
        } = *self;
        let window = format!("{rows}x{cols}-stride{}x{}", self.conv.stride[0], self.conv.stride[1]);
        let (channels, all_outputs) = (groups * inputs, groups * outputs);
        format!("conv-{dtype}-{images}x{channels}x{height}x{width}-{all_outputs}x{inputs}x{window}")
    }
}

/// Lowers a convolution as a product for each image and group: the weight's rows times a column for each window.
fn implicit_gemm(node: Instance<Conv>, problem: &Problem) -> Gemm {
    let &Problem { conv, images, groups, inputs, outputs, size, window, out_size, .. } = problem;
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
        dtype: node.trace.node(node.operand(1)).dtype,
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
        dtype: node.trace.node(node.operand(0)).dtype,
    };
    let sizes = MatmulParams {
        batch: images * groups,
        m: outputs,
        n: out_size[0] * out_size[1],
        k: inputs * window[0] * window[1],
    };
    let (id, dtype) = (node.id, node.dtype());
    let prologue = conv.prologue.map(|it| (it, window[0] * window[1]));
    // The matrix-vector kernel wants the vector on the left.
    match conv.has_channels_last || (sizes.n == 1 && windows.elements == Elements::Plain) {
        true => {
            let sizes = MatmulParams { m: sizes.n, n: outputs, ..sizes };
            Gemm { id, dtype, sizes, matrices: [windows, weight], has_channels: false, prologue }
        }
        false => {
            let (matrices, has_channels) = ([weight, windows], groups == 1);
            Gemm { id, dtype, sizes, matrices, has_channels, prologue }
        }
    }
}
