//! A published vocoder, whose length changes with every line of speech. `scripts/onnx/vocoder.py` runs this.

use torch::{Device, LateCompilePolicy};

const CHANNELS: usize = 192;
const SAMPLES_A_FRAME: usize = 256;

#[test]
#[ignore = "needs the vocoder of a Piper voice"]
fn after_a_ranged_warm_up_no_length_from_40_to_600_compiles_anything() -> torch_onnx::Result<()> {
    let path = std::env::var_os("VOCODER").expect("VOCODER names the file");
    for half in [false, true] {
        let device = Device::new()?;
        let model = device.with(|| torch_onnx::Options::default().half(half).open(&path))?;
        let speak = |latents| model.run([(&model.inputs()[0].name, &latents)]);
        let rehearse = |frames| speak(torch::zeros([1, CHANNELS, frames]));
        let ends = device.with(|| torch::warm_up([40, 600], rehearse)).finish()?;
        let rest = device.with(|| torch::warm_up_in_parallel(40..=600, rehearse)).finish()?;
        println!(
            "half {half}: {} kernels for the ends, and {} between",
            ends.kernels, rest.kernels
        );

        device.set_late_compile_policy(LateCompilePolicy::Forbid);
        let compiled = device.counters().pipelines_compiled;
        for frames in 40..=600 {
            let latents = vec![0.1f32; CHANNELS * frames];
            let latents = device.with(|| torch::tensor(&latents, [1, CHANNELS, frames]));
            // A software adapter would take hours over all of them. Work in a dropped encoder is compiled, and never run.
            let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
            let sound = match device.is_software() && frames > 41 {
                true => device.record(&mut encoder, || speak(latents))?,
                false => speak(latents)?,
            };
            assert_eq!(sound[0].shape().numel(), SAMPLES_A_FRAME * frames);
        }
        device.try_synchronize()?;
        assert_eq!(device.counters().pipelines_compiled, compiled);
    }
    Ok(())
}
