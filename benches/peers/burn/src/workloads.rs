//! Each function makes a workload's inputs, and gives one call of it.

use burn::tensor::activation::{gelu, log_softmax, relu, softmax as softmax_along};
use burn::tensor::module::{attention, conv2d, layer_norm, linear};
use burn::tensor::ops::{AttentionModuleOptions, ConvOptions};
use burn::tensor::{DType, Device, Distribution, Int, Tensor, TensorData};

fn random<const D: usize>(shape: [usize; D], scale: f64, device: &Device) -> Tensor<D> {
    Tensor::random(shape, Distribution::Normal(0.0, scale), device)
}

/// A weight and a bias.
type Layer = (Tensor<2>, Tensor<1>);

fn mlp(sizes: &[usize], device: &Device) -> Vec<Layer> {
    let layer = |pair: &[usize]| {
        let scale = (pair[0] as f64).powf(-0.5);
        (random([pair[0], pair[1]], scale, device), random([pair[1]], 0.1, device))
    };
    sizes.windows(2).map(layer).collect()
}

fn affine<const D: usize>(x: Tensor<D>, (weight, bias): &Layer) -> Tensor<D> {
    linear(x, weight.clone(), Some(bias.clone()))
}

fn forward(layers: &[Layer], x: Tensor<2>) -> Tensor<2> {
    let (last, hidden) = layers.split_last().expect("there is a layer");
    affine(hidden.iter().fold(x, |x, layer| relu(affine(x, layer))), last)
}

pub fn policy(device: &Device) -> impl FnMut() -> TensorData {
    let layers = mlp(&[64, 256, 256, 256, 16], device);
    let observations: Vec<f32> = (0..256 * 64).map(|at| (at as f32).sin()).collect();
    move || {
        let x = Tensor::from_data(TensorData::new(observations.clone(), [256, 64]), device);
        softmax_along(forward(&layers, x), 1).into_data()
    }
}

pub fn particles(device: &Device) -> impl FnMut() -> [Tensor<2>; 2] {
    let start = [(); 2].map(|()| random([4096, 4], 1.0, device));
    move || {
        let [mut p, mut v] = start.clone();
        for _ in 0..20 {
            let d = p.clone() - p.clone().mean_dim(0);
            let r = (d.clone() * d.clone()).sum_dim(1) + 0.1;
            v = v * 0.99 - d / (r.clone() * r.sqrt()) * 0.01;
            p = p + v.clone() * 0.01;
        }
        [p, v]
    }
}

pub fn train(device: &Device) -> impl FnMut() {
    let (mut layers, x) = (mlp(&[784, 1024, 1024, 10], device), random([256, 784], 1.0, device));
    let classes = TensorData::new((0..256).map(|at| at % 10).collect::<Vec<i32>>(), [256, 1]);
    let classes = Tensor::<2, Int>::from_data(classes, &device.clone().autodiff());
    move || {
        let learn = |(weight, bias)| {
            (Tensor::from_inner(weight).require_grad(), Tensor::from_inner(bias).require_grad())
        };
        let learning: Vec<Layer> = layers.drain(..).map(learn).collect();
        let logs = log_softmax(forward(&learning, Tensor::from_inner(x.clone())), 1);
        let grads = logs.gather(1, classes.clone()).mean().neg().backward();
        layers.extend(learning.into_iter().map(|(weight, bias)| {
            let steps = weight.grad(&grads).zip(bias.grad(&grads)).expect("both learn");
            (weight.inner() - steps.0 * 0.01, bias.inner() - steps.1 * 0.01)
        }));
    }
}

/// Twelve GPT-2 blocks. One token is decoded against a cache of 256; more attend to each other.
pub fn transformer(tokens: usize, dtype: DType, device: &Device) -> impl FnMut() -> Tensor<3> {
    let vector = |len| random([len], 0.02, device).cast(dtype);
    let layer =
        |(inputs, outputs)| (random([inputs, outputs], 0.02, device).cast(dtype), vector(outputs));
    let block = |_| {
        let norms = [(); 2].map(|()| (vector(768) + 1.0, vector(768)));
        let cache = [(); 2].map(|()| Some(random([1, 12, 256, 64], 1.0, device).cast(dtype)));
        (norms, [(768, 2304), (768, 768), (768, 3072), (3072, 768)].map(layer), cache)
    };
    let mut blocks: Vec<_> = (0..12).map(block).collect();
    let input = random([1, tokens, 768], 1.0, device).cast(dtype);
    let normalise = |x: &Tensor<3>, (weight, bias): &(Tensor<1>, Tensor<1>)| {
        layer_norm(x.clone(), weight.clone(), Some(bias.clone()), 1e-5)
    };
    move || {
        let mut x = input.clone();
        for ([norm1, norm2], [qkv, out, up, down], cache) in &mut blocks {
            let parts = affine(normalise(&x, norm1), qkv);
            let [q, k, v] = [0, 1, 2].map(|at| {
                let part = parts.clone().narrow(2, at * 768, 768);
                let part = part.reshape([1, tokens, 12, 64]).swap_dims(1, 2);
                if at == 0 || tokens > 1 {
                    return part;
                }
                // Taking the cache lets Burn write it in place.
                let cached = cache[at - 1].take().expect("it was put back");
                cache[at - 1]
                    .insert(cached.slice_assign([0..1, 0..12, 255..256, 0..64], part))
                    .clone()
            });
            let options = AttentionModuleOptions { is_causal: tokens > 1, ..Default::default() };
            let mixed = attention(q, k, v, None, None, options);
            x = x + affine(mixed.swap_dims(1, 2).reshape([1, tokens, 768]), out);
            x = affine(gelu(affine(normalise(&x, norm2), up)), down) + x;
        }
        x
    }
}

pub fn gram(device: &Device) -> impl FnMut() -> f32 {
    || {
        let x = random([1024, 1024], 1.0, device);
        x.clone().matmul(x.transpose()).sum().into_scalar()
    }
}

pub fn conv(device: &Device) -> impl FnMut() -> Tensor<4> {
    let image = random([1, 3, 720, 1280], 1.0, device);
    let [hidden @ .., last] = [(3, 16), (16, 16), (16, 16), (16, 3)]
        .map(|(inputs, outputs)| random([outputs, inputs, 3, 3], 0.1, device));
    let same = |x, weight: &Tensor<4>| {
        conv2d(x, weight.clone(), None, ConvOptions::new([1, 1], [1, 1], [1, 1], 1))
    };
    move || same(hidden.iter().fold(image.clone(), |x, weight| relu(same(x, weight))), &last)
}

pub fn matmul(dtype: DType, device: &Device) -> impl FnMut() -> Tensor<2> {
    let [a, b] = [(); 2].map(|()| random([4096, 4096], 1.0, device).cast(dtype));
    move || a.clone().matmul(b.clone())
}

pub fn chain(device: &Device) -> impl FnMut() -> Tensor<1> {
    let [a, b] = [(); 2].map(|()| random([1 << 26], 1.0, device));
    move || relu((a.clone() * b.clone() + a.clone()).tanh() * 0.5 + b.clone()) * a.clone() - 1.0
}

pub fn sum(device: &Device) -> impl FnMut() -> Tensor<1> {
    let a = random([1 << 26], 1.0, device);
    move || a.clone().sum()
}

pub fn softmax(device: &Device) -> impl FnMut() -> Tensor<2> {
    let scores = random([8192, 4096], 1.0, device);
    move || softmax_along(scores.clone(), 1)
}

pub fn ragged(device: &Device) -> impl FnMut() {
    let weight = random([1024, 1024], 1.0, device);
    move || {
        for step in 0..300 {
            let hidden = Tensor::<2>::ones([64 + 27 * step, 1024], device).matmul(weight.clone());
            relu(hidden).matmul(weight.clone()).sum().into_scalar::<f32>();
        }
    }
}
