#![doc = include_str!("../README.md")]

#[cfg(all(feature = "bevy-0-19", feature = "bevy-0-20"))]
compile_error!(
    "the feature `bevy-0-20` replaces `bevy-0-19`; set `default-features = false` for torch-bevy"
);
#[cfg(not(any(feature = "bevy-0-19", feature = "bevy-0-20")))]
compile_error!("turn on torch-bevy's feature `bevy-0-19` or `bevy-0-20`");

#[cfg(all(feature = "bevy-0-20", not(feature = "bevy-0-19")))]
extern crate bevy20 as bevy;

mod assets;
mod device;
mod diagnostics;
#[cfg(feature = "dialogue")]
mod dialogue;
mod exchange;
#[cfg(feature = "onnx")]
mod onnx;
mod pauses;
mod surfaces;

use bevy::app::{App, Plugin};
#[cfg(feature = "dialogue")]
pub use torch_llm;
#[cfg(feature = "onnx")]
pub use torch_onnx;

pub use self::assets::GpuAssets;
pub use self::device::{RecordTensors, TorchDevice};
pub use self::diagnostics::TorchDiagnosticsPlugin;
#[cfg(feature = "dialogue")]
pub use self::dialogue::{
    DialoguePlugin, Joined, Refused, Replied, Said, Say, Speaker, TorchDialogue,
};
#[cfg(feature = "onnx")]
pub use self::onnx::{OnnxModel, OnnxPlugin};

/// Makes Bevy's GPU the default device, from `Startup` on, and provides [`TorchDevice`] and
/// [`GpuAssets`]. Add it after `DefaultPlugins`.
///
/// An app that has no renderer, such as a server, has no [`TorchDevice`]. Its tensors go on a device of
/// their own, and its assets never reach the GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct TorchPlugin;

impl Plugin for TorchPlugin {
    fn build(&self, app: &mut App) {
        device::build(app);
        assets::build(app);
        surfaces::build(app);
    }

    fn finish(&self, app: &mut App) {
        device::finish(app);
    }
}
