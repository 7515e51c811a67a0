//! The work to spread over frames, with random weights.

use torch::prelude::*;

pub(crate) type Model = Box<dyn Fn() -> Tensor>;

/// GPT-2's twelve blocks on a prompt: many short kernels.
pub(crate) fn gpt2(tokens: usize) -> Model {
    let blocks: Vec<Block> = (0..12).map(|_| random_block(768)).collect();
    let prompt = torch::randn([1, tokens, 768]);
    Box::new(move || prefill(&prompt, &blocks))
}

/// A denoiser's U-Net on a frame of 16:9: a few kernels, each longer than a small budget.
pub(crate) fn unet(height: usize) -> Model {
    let channels = [(9, 32), (32, 48), (48, 64), (64, 96), (160, 64), (112, 48), (80, 32), (32, 3)];
    let layers = channels.map(|(inputs, outputs)| {
        let scale = (9.0 * inputs as f32).powf(-0.5);
        [torch::randn([outputs, inputs, 3, 3]) * scale, torch::randn([outputs, 1, 1])]
    });
    let frame =
        torch::randn([1, 9, height.next_multiple_of(8), (height * 16 / 9).next_multiple_of(8)]);
    Box::new(move || denoise(&frame, &layers))
}

#[scoped]
fn denoise(frame: &Tensor, layers: &[[Tensor; 2]; 8]) -> Tensor {
    fn conv<'s>(x: Temp<'s>, [weight, bias]: &[Tensor; 2]) -> Temp<'s> {
        x.conv2d(weight, Conv::default().padding(1)) + bias
    }
    let (mut x, mut skips) = (conv(frame, &layers[0]).relu(), Vec::new());
    for layer in &layers[1..4] {
        skips.push(x);
        x = conv(x.max_pool2d(Window::new(2)), layer).relu();
    }
    for (layer, &skip) in layers[4..7].iter().zip(skips.iter().rev()) {
        let doubled = x.upsample_nearest2d([skip.size(2), skip.size(3)]);
        x = conv(torch::cat(&[doubled, skip], 1), layer).relu();
    }
    escape!(conv(x, &layers[7]))
}

/// The weight and bias of each norm and linear layer, in order.
type Block = [[Tensor; 2]; 6];

fn random_block(width: usize) -> Block {
    let small = |shape: &[usize]| torch::randn(shape) * 0.02;
    let affine =
        |outputs, inputs| [small(&[outputs * width, inputs * width]), small(&[outputs * width])];
    let norm = || [small(&[width]) + 1, small(&[width])];
    [norm(), affine(3, 1), affine(1, 1), norm(), affine(4, 1), affine(1, 4)]
}

#[scoped]
fn prefill(prompt: &Tensor, blocks: &[Block]) -> Tensor {
    fn linear<'s>(x: Temp<'s>, [weight, bias]: &[Tensor; 2]) -> Temp<'s> {
        x.linear(weight) + bias
    }
    fn normalise<'s>(x: Temp<'s>, [weight, bias]: &[Tensor; 2]) -> Temp<'s> {
        x.layer_norm(weight, bias, 1e-5)
    }
    let (mut x, tokens, width) = (prompt, prompt.shape()[1], prompt.shape()[2]);
    for [norm1, qkv, out, norm2, up, down] in blocks {
        let parts = linear(normalise(x, norm1), qkv).split(width, 2);
        let [q, k, v] =
            [0, 1, 2].map(|at| parts[at].reshape([1, tokens, width / 64, 64]).transpose(1, 2));
        let mixed = q.scaled_dot_product_attention(k, v, Attention::causal());
        x += linear(mixed.transpose(1, 2).reshape(x.shape()), out);
        x += linear(linear(normalise(x, norm2), up).gelu(), down);
    }
    escape!(x)
}
