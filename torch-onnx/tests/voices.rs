//! Published models for hearing and speaking, against ONNX Runtime's values. `scripts/onnx/voices.py` runs this.
#![cfg(feature = "command")]

use std::path::PathBuf;
use std::time::Duration;

use torch::{Device, Tensor};
use torch_onnx::{Cache, Feed, Model, Result};

fn path(file: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("VOICES").expect("VOICES names the folder")).join(file)
}

fn array(name: &str) -> Tensor {
    torch::npy::load(path(&format!("{name}.npy"))).unwrap()
}

#[track_caller]
fn assert_near(name: &str, ours: &Tensor, error: f32) {
    assert_eq!(ours.shape(), array(name).shape());
    let found = (ours - array(name)).abs().max().item::<f32>();
    println!("{name}: off by {found:e}");
    assert!(found <= error);
}

/// Does `work` as a job, where nothing can be read.
fn unread<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    torch::job(work)?.advance(Duration::MAX)?.expect("it has no budget")
}

#[test]
#[ignore = "needs Silero"]
fn silero_reads_nothing_if_its_rate_is_a_host_value() -> Result<()> {
    let (model, windows) = (Model::open(path("silero.onnx"))?, array("windows"));
    let (mut state, mut probabilities) = (torch::zeros([2, 1, 128]), Vec::new());
    for at in 0..windows.size(0) {
        let inputs = [
            ("input", Feed::from(windows.select(0, at))),
            ("state", state.into()),
            ("sr", 16_000.into()),
        ];
        let outputs = unread(|| model.run(inputs))?;
        probabilities.push(outputs["output"].clone());
        state = outputs["stateN"].clone();
    }
    assert_near("probabilities", &torch::stack(&probabilities, 0), 1e-4);
    assert_near("state", &state, 1e-3);
    Ok(())
}

#[test]
#[ignore = "needs Whisper"]
fn whispers_merged_decoder_reads_nothing_and_keeps_its_past_in_a_cache() -> Result<()> {
    let mut cache = Cache::new(&Model::open(path("whisper.onnx"))?, 1, 8)?;
    let (tokens, encoded, mut logits) = (array("tokens"), array("encoded"), Vec::new());
    while cache.len() < tokens.size(1) {
        let inputs = [
            (
                "input_ids",
                Feed::from(tokens.narrow(1, cache.len(), 1 + usize::from(cache.is_empty()))),
            ),
            ("encoder_hidden_states", (&encoded).into()),
            ("use_cache_branch", (!cache.is_empty()).into()),
        ];
        logits.push(unread(|| cache.run(inputs))?["logits"].clone());
    }
    assert_near("logits", &torch::cat(&logits, 1), 1e-3);
    Ok(())
}

#[test]
#[ignore = "needs a Piper voice"]
fn piper_reads_once_with_padded_phonemes_and_compiles_nothing_after_a_rehearsal() -> Result<()> {
    // Its own device counts no other test's kernels.
    Device::new()?.with(speak)
}

fn speak() -> Result<()> {
    let (model, ids, device) = (Model::open(path("piper.onnx"))?, array("ids"), Device::current()?);
    let inputs = [
        ("input", ids.pad(&[0, 15], 0)),
        ("input_lengths", torch::tensor(&[ids.numel()], [1])),
        ("scales", torch::tensor(&[0.0, 1.0, 0.0], [3])),
    ];
    let frames = array("speech").numel() / 256;
    torch::warm_up([frames], |frames| model.rehearse(inputs.clone(), [frames as f64])).finish()?;
    let (mut job, compiled) = (model.job(inputs)?, device.counters().pipelines_compiled);
    let mut frame = || -> Result<_> {
        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        let outputs = device.record(&mut encoder, || job.advance(Duration::MAX))?;
        device.wgpu_queue().submit([encoder.finish()]);
        device.try_synchronize()?;
        Ok(outputs)
    };
    assert!(frame()?.is_none());
    let outputs = frame()?.expect("each read takes a frame");
    assert_eq!(device.counters().pipelines_compiled, compiled);
    assert_near("speech", &outputs[0], 1e-3);
    Ok(())
}
