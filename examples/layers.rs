//! Walks a model's layers, and prints each one's GPU time and peak memory.
//!
//! `layers [DIR]` also writes `profile.html` and `trace.json` for the whole model into `DIR`.

use torch::prelude::*;
use torch::profiler::profile;

fn model() -> nn::Sequential {
    let block = |inputs, outputs| {
        nn::Sequential::new()
            .named("conv", nn::Conv2d::new(inputs, outputs, [3, 3], Conv::default().padding(1)))
            .named("norm", nn::GroupNorm::new(4, outputs))
            .then_fn(|x| x.relu().max_pool2d(Window::new(2)))
    };
    let mut model = nn::Sequential::new()
        .named("block1", block(3, 32))
        .named("block2", block(32, 64))
        .named("block3", block(64, 64))
        .named("flatten", nn::Func::new(|x| x.flatten(1, -1)))
        .named("head", nn::Linear::new(64 * 4 * 4, 10));
    model.name_layers();
    model
}

#[scoped]
#[profiled]
fn infer(layer: &dyn Forward, x: &Tensor) -> Tensor {
    let y = layer.forward(x);
    escape!(y)
}

fn main() -> torch::Result<()> {
    let (model, images) = (model(), torch::randn([8, 3, 32, 32]));
    println!("{:<8} {:<16} {:>12} {:>12}", "Layer", "Output", "GPU time", "Peak memory");
    let mut x = images.clone();
    for (name, layer) in model.layers() {
        // The first call compiles.
        infer(layer, &x);
        torch::reset_peak_memory_stats();
        let before = torch::memory_stats().active_bytes;
        let (output, profile) = profile(|| infer(layer, &x));
        let time =
            profile.gpu_time().map_or("unavailable".to_owned(), |time| format!("{time:.1?}"));
        let peak = (torch::memory_stats().peak_active_bytes - before) as f64 / 1024.0;
        println!("{name:<8} {:<16} {time:>12} {peak:>9.1} KB", output.shape());
        x = output;
    }

    // As one scope, the layers share an arena, and the profiler still tells them apart.
    infer(&model, &images);
    let (_, whole) = profile(|| (0..3).map(|_| infer(&model, &images)).collect::<Vec<_>>());
    println!("\n{}", whole.key_averages_by(torch::profiler::GroupBy::Span).table());
    if let Some(directory) = std::env::args_os().nth(1).map(std::path::PathBuf::from) {
        whole.export_html(directory.join("profile.html"))?;
        whole.export_chrome_trace(directory.join("trace.json"))?;
    }
    Ok(())
}
