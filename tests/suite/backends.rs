//! Sends every kernel that the suite compiles through naga's writers for Metal, DX12 and Vulkan.
//!
//! The runtime logs each kernel's source as it compiles it, so a kernel that a writer refuses fails
//! the test that made it.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::Mutex;

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use torch::prelude::*;

static TRANSLATED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

struct Translator;

impl log::Log for Translator {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target() == "torch::wgsl"
    }

    fn log(&self, record: &log::Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let source = record.args().to_string();
        if !TRANSLATED.lock().unwrap().contains(&source) {
            translate(&source).unwrap_or_else(|error| panic!("{error:?} in:\n{source}"));
            TRANSLATED.lock().unwrap().insert(source);
        }
    }

    fn flush(&self) {}
}

#[ctor::ctor(unsafe)]
fn listen() {
    log::set_logger(&Translator).expect("it is the suite's only logger");
    log::set_max_level(log::LevelFilter::Trace);
}

fn translate(source: &str) -> Result<(), Box<dyn Error>> {
    let module = naga::front::wgsl::parse_str(source)?;
    let checked = |offered: Capabilities| {
        Validator::new(ValidationFlags::all(), offered).validate(&module).map_err(Box::new)
    };
    spv::write_vec(&module, &checked(spv::supported_capabilities())?, &Default::default(), None)?;
    // Of the three, only Vulkan has matrix units of the size that we use.
    if source.contains("wgpu_cooperative_matrix") {
        return Ok(());
    }

    let options =
        msl::Options { lang_version: (2, 4), fake_missing_bindings: true, ..Default::default() };
    let info = checked(msl::supported_capabilities())?;
    let (_, written) = msl::write_string(&module, &info, &options, &Default::default())?;
    written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;

    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_2,
        immediates_target: Some(hlsl::BindTarget { space: 1, ..Default::default() }),
        special_constants_binding: Some(hlsl::BindTarget { space: 2, ..Default::default() }),
        ..Default::default()
    };
    let info = checked(hlsl::supported_capabilities())?;
    let written = hlsl::Writer::new(String::new(), &options, &Default::default())
        .write(&module, &info, None)?;
    Ok(written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?)
}

#[test]
fn kernels_reach_the_writers_and_one_that_a_backend_lacks_is_refused() {
    crate::support::alone(|| {
        let x = torch::ones([3]);
        drop(scope!(<x> { escape!(x.erf().atan2(x.expm1())) }));
    });
    let is_ours = |source: &String| {
        ["erf_f32", "atan2_f32", "expm1_f32"].iter().all(|name| source.contains(name))
    };
    assert!(TRANSLATED.lock().unwrap().iter().any(is_ours));

    let doubles = "@group(0) @binding(0) var<storage, read_write> x: f64;
        @compute @workgroup_size(1) fn main() { x += 1.0lf; }";
    assert!(translate(doubles).is_err(), "Metal has no f64");
}
