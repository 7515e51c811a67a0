//! Learns to tell two spirals apart, in a page. Only start-up and reads differ from a native program:
//! they are awaited.

#[cfg(feature = "checks")]
mod checks;

use torch::prelude::*;
use torch::profiler::Profiler;
use torch::{Device, DeviceOptions};
use wasm_bindgen::prelude::*;
// The suite's helpers find each other at the crate's root.
#[cfg(feature = "checks")]
use self::checks::{reference, sampler, support};

const POINTS: usize = 256;
/// The side of the picture of the plane, in pixels.
const SIDE: usize = 64;

#[wasm_bindgen]
extern "C" {
    /// What draws, in `page.js`.
    pub type Page;

    #[wasm_bindgen(method)]
    fn step(this: &Page, loss: f32, active_bytes: f64, pooled_bytes: f64, buffers_created: f64);
    #[wasm_bindgen(method)]
    fn picture(this: &Page, side: usize, classes: &[f32], points: &[f32]);
    #[wasm_bindgen(method)]
    fn profile(this: &Page, table: &str, timed_kernels: usize, html: &str);
}

/// Points, and the spiral that each is on.
#[scoped]
fn spirals() -> (Tensor, Tensor) {
    let at = torch::arange(POINTS);
    let (classes, radius) = (at % 2, at.to_dtype(DType::F32) / POINTS as f32 * 0.85 + 0.1);
    let angle = radius * 9.0 + classes.to_dtype(DType::F32) * std::f32::consts::PI;
    escape!((torch::stack(&[radius * angle.cos(), radius * angle.sin()], 1), classes))
}

#[scoped]
#[profiled]
fn step(net: &nn::Sequential, adam: &mut optim::Adam, points: &Tensor, classes: &Tensor) -> Tensor {
    let loss = net.forward(points).cross_entropy(classes, Reduction::Mean);
    loss.backward();
    adam.step();
    adam.zero_grad();
    escape!(loss.detach())
}

/// The chance of the second spiral, at each pixel.
#[scoped]
#[profiled]
fn picture(net: &nn::Sequential) -> Tensor {
    let axis = (torch::arange(SIDE).to_dtype(DType::F32) + 0.5) * (2.0 / SIDE as f32) - 1.0;
    let [x, y] = [0, 1].map(|dim| axis.unsqueeze(dim).expand([SIDE, SIDE]));
    let pixels = torch::stack(&[x, y], 2).reshape([SIDE * SIDE, 2]);
    escape!(net.forward(pixels).softmax(1).select(1, 1).detach())
}

/// Trains for `steps`, and tells `page` of each.
#[wasm_bindgen]
pub async fn train(page: Page, steps: usize) -> Result<(), JsError> {
    console_error_panic_hook::set_once();
    Device::open(DeviceOptions::default()).await?.set_default();
    torch::manual_seed(0);
    let net = nn::Sequential::new()
        .then(nn::Linear::new(2, 64))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(64, 64))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(64, 2));
    let (mut adam, (points, classes)) = (optim::Adam::new(&net, 0.02), spirals());
    let dots = points.read::<f32>().await?;

    let profiler = Profiler::start();
    for number in 1..=steps {
        let loss = step(&net, &mut adam, &points, &classes).read::<f32>().await?[0];
        let memory = torch::memory_stats();
        let [active, pooled, buffers] =
            [memory.active_bytes, memory.pooled_bytes, memory.device_allocs].map(|n| n as f64);
        page.step(loss, active, pooled, buffers);
        if number % 50 == 0 {
            page.picture(SIDE, &picture(&net).read().await?, &dots);
        }
    }
    let profile = profiler.stop_async().await;
    let timed = profile.kernels.iter().filter(|kernel| kernel.gpu.is_some()).count();
    page.profile(&profile.key_averages().table(), timed, &profile.to_html());
    Ok(())
}
