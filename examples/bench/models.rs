//! Whole models, in inference.

use torch::prelude::*;

use crate::compared::random;
use crate::workload::{Prepared, Size, Workload};

pub(crate) const MODELS: &[Workload] = &[
    Workload::new("resnet18_b1_f32", 10, |size| resnet(1, size, DType::F32)),
    Workload::new("resnet18_b1_f16", 10, |size| resnet(1, size, DType::F16)).half(),
    Workload::new("resnet18_b32_f16", 4, |size| resnet(32, size, DType::F16)).half(),
    Workload::new("unet_1080p_f32", 2, |size| unet(size, DType::F32)),
    Workload::new("unet_1080p_f16", 2, |size| unet(size, DType::F16)).half().fitting(64),
    Workload::new("mobile_512_f16", 20, mobile).half(),
    Workload::new("pixel_mlp_f16", 10, pixel_mlp).half(),
    Workload::new("lstm_64_steps", 10, lstm),
];

/// A layer that keeps the size of its input, over the stride.
fn conv(inputs: usize, outputs: usize, size: usize, options: Conv) -> nn::Conv2d {
    nn::Conv2d::new(inputs, outputs, [size; 2], options.padding(size / 2))
}

/// Runs `model` on one random input, whose elements are the work.
fn infer<M: Module + 'static>(
    model: M,
    input: &[usize],
    dtype: DType,
    forward: for<'s> fn(&M, Temp<'s>) -> Temp<'s>,
) -> Prepared {
    // With its first weights, a deep model gives little but its last biases, which would check nothing.
    for weight in model.parameters().iter().filter(|it| it.tensor().dim() > 1) {
        weight.assign(weight.tensor() * 2.0);
    }
    if dtype == DType::F16 {
        model.half();
    }
    let x = random(input, 1.0, dtype);
    Prepared::elements(x.numel(), move || {
        torch::no_grad(|| scope!(<x> { escape!(forward(&model, x)) }))
    })
}

#[derive(Module)]
struct Residual {
    first: nn::Conv2d,
    second: nn::Conv2d,
    shortcut: Option<nn::Conv2d>,
}

/// ResNet-18, with its batch norms folded away.
#[derive(Module)]
struct ResNet {
    stem: nn::Conv2d,
    blocks: Vec<Residual>,
    head: nn::Linear,
}

fn resnet(batch: usize, size: Size, dtype: DType) -> Prepared {
    let block = |widths: &[usize]| {
        let (inputs, outputs) = (widths[0], widths[1]);
        let strided = Conv::default().stride(outputs / inputs);
        Residual {
            first: conv(inputs, outputs, 3, strided),
            second: conv(outputs, outputs, 3, Conv::default()),
            shortcut: (inputs != outputs).then(|| conv(inputs, outputs, 1, strided)),
        }
    };
    let model = ResNet {
        stem: conv(3, 64, 7, Conv::default().stride(2)),
        blocks: [64, 64, 64, 128, 128, 256, 256, 512, 512].windows(2).map(block).collect(),
        head: nn::Linear::new(512, 1000),
    };
    infer(model, &[batch, 3, size.of(224), size.of(224)], dtype, |model, x| {
        let mut x = model.stem.forward(x).relu().max_pool2d(Window::new(3).stride(2).padding(1));
        for Residual { first, second, shortcut } in &model.blocks {
            let skip = shortcut.as_ref().map_or(x, |layer| layer.forward(x));
            x = (second.forward(first.forward(x).relu()) + skip).relu();
        }
        model.head.forward(x.mean_dim([2, 3], false))
    })
}

/// A denoiser with three levels.
fn unet(size: Size, dtype: DType) -> Prepared {
    let widths = [(9, 32), (32, 48), (48, 64), (64, 96), (160, 64), (112, 48), (80, 32), (32, 3)];
    let layers = widths.map(|(inputs, outputs)| conv(inputs, outputs, 3, Conv::default()));
    infer(Vec::from(layers), &[1, 9, size.of(1080), size.of(1920)], dtype, |layers, mut x| {
        let mut skips = Vec::new();
        for layer in &layers[..3] {
            let features = layer.forward(x).relu();
            skips.push(features);
            x = features.max_pool2d(Window::new(2));
        }
        x = layers[3].forward(x).relu();
        for (layer, &skip) in layers[4..].iter().zip(skips.iter().rev()) {
            let grown = x.upsample_nearest2d([skip.size(2), skip.size(3)]);
            x = layer.forward(torch::cat(&[grown, skip], 1)).relu();
        }
        layers[7].forward(x)
    })
}

/// Nine of MobileNetV2's inverted blocks.
fn mobile(size: Size) -> Prepared {
    let plain = Conv::default();
    let mut model =
        nn::Sequential::new().then(conv(3, 16, 3, plain.stride(2))).then_fn(|x| x.relu6());
    let widths = [16, 24, 24, 32, 32, 64, 64, 96, 160, 160];
    for (pair, stride) in widths.windows(2).zip([2, 1, 2, 1, 2, 1, 1, 2, 1]) {
        let wide = 6 * pair[0];
        model = model
            .then(conv(pair[0], wide, 1, plain))
            .then_fn(|x| x.relu6())
            .then(conv(wide, wide, 3, plain.stride(stride).groups(wide)))
            .then_fn(|x| x.relu6())
            .then(conv(wide, pair[1], 1, plain));
    }
    infer(model, &[1, 3, size.of(512), size.of(512)], DType::F16, |model, x| model.forward(x))
}

/// A neural texture: four narrow layers for each pixel of a frame.
fn pixel_mlp(size: Size) -> Prepared {
    let weights =
        [[64, 32], [64, 64], [64, 64], [4, 64]].map(|shape| random(&shape, 0.125, DType::F16));
    let x = random(&[size.of(1920) * size.of(1080), 32], 1.0, DType::F16);
    Prepared::elements(x.numel(), move || {
        let [hidden @ .., last] = &weights;
        scope!(<x> { escape!(hidden.iter().fold(x, |x, weight| x.linear(weight).relu()).linear(last).sigmoid()) })
    })
}

fn lstm(size: Size) -> Prepared {
    let model = nn::Lstm::new(128, 256, nn::Rnn::default());
    infer(model, &[64, size.of(64), 128], DType::F32, |model, x| model.forward(x, None).0)
}
