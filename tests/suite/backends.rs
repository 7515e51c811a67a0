//! Sends every kernel that the suite compiles through naga's writers for Metal, DX12 and Vulkan, and
//! checks it for what is known to go wrong there.
//!
//! The runtime logs each kernel's source as it compiles it, so a kernel that is refused fails the
//! test that made it. With `TORCH_SCOPE_KERNELS=DIR` the sources and their SPIR-V are also saved, for
//! real compilers and `scripts/spirv`.

#[path = "../../torch-runtime/src/gpu/barriers.rs"]
mod barriers;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::sync::Mutex;

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{self, ShaderStage};
use torch::prelude::*;

use crate::support::assert_says;

static TRANSLATED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
/// The library's own warnings, and its other notes to the user.
pub(crate) static NOTICES: Mutex<Vec<String>> = Mutex::new(Vec::new());

thread_local! {
    /// Names the files of the kernel that this thread is compiling.
    static KERNEL: Cell<u64> = const { Cell::new(0) };
}

const WGSL: &str = "torch::wgsl";
/// Where wgpu logs the HLSL that it gives to its compiler.
const HLSL: &str = "wgpu_hal::dx12::device";

struct Translator;

impl log::Log for Translator {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        [WGSL, HLSL, "torch"].contains(&metadata.target())
    }

    fn log(&self, record: &log::Record) {
        crate::adapter::ON_ANY_LOG.get().inspect(|hook| hook(record));
        if !self.enabled(record.metadata()) {
            return;
        }
        let text = record.args().to_string();
        match record.target() {
            WGSL => {
                crate::reentry::ON_LOG.take().into_iter().for_each(|hook| hook());
                KERNEL.set(BuildHasherDefault::<DefaultHasher>::new().hash_one(&text));
                if !TRANSLATED.lock().unwrap().contains(&text) {
                    if !is_emulated(&text) {
                        save("wgsl", &text);
                    }
                    translate(&text).unwrap_or_else(|error| panic!("{error:?} in:\n{text}"));
                    TRANSLATED.lock().unwrap().insert(text);
                }
            }
            HLSL => {
                let heading = text.split_once("\" at Compute:\n");
                if let Some(((_, entry), source)) =
                    heading.and_then(|(start, source)| Some((start.split_once('"')?, source)))
                    && KERNEL.get() != 0
                {
                    save(&format!("{entry}.fxc"), source);
                    KERNEL.set(0);
                }
            }
            _ => NOTICES.lock().unwrap().push(text),
        }
    }

    fn flush(&self) {}
}

#[ctor::ctor(unsafe)]
fn listen() {
    log::set_logger(&Translator).expect("it is the suite's only logger");
    log::set_max_level(log::LevelFilter::Trace);
}

/// The WGSL of every kernel that has been compiled so far.
pub(crate) fn sources() -> BTreeSet<String> {
    TRANSLATED.lock().unwrap().clone()
}

fn save(extension: &str, contents: impl AsRef<[u8]>) {
    if let Some(folder) = std::env::var_os("TORCH_SCOPE_KERNELS") {
        let name = format!("{:016x}.{extension}", KERNEL.get());
        std::fs::write(Path::new(&folder).join(name), contents).unwrap();
    }
}

/// What stands in for matrix units in tests never meets another backend's compiler.
fn is_emulated(source: &str) -> bool {
    source.contains("own_thread")
}

/// The SPIR-V of a kernel, with the options that wgpu has for ours on Vulkan 1.3.
fn spirv(mut module: naga::Module) -> Result<Vec<u32>, Box<dyn Error>> {
    barriers::narrow(&mut module, false);
    let mut validator = Validator::new(ValidationFlags::all(), spv::supported_capabilities());
    let info = validator.validate(&module).map_err(Box::new)?;
    let options = spv::Options {
        lang_version: (1, 6),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        ..Default::default()
    };
    Ok(spv::write_vec(&module, &info, &options, None)?)
}

fn translate(source: &str) -> Result<(), Box<dyn Error>> {
    if source.contains("subgroupBarrier") {
        return Err("`subgroupBarrier` orders no memory; call `subgroup_barrier`".into());
    }
    let module = naga::front::wgsl::parse_str(source)?;
    // The writers need their values, and only a user's kernel has any.
    if !module.overrides.is_empty() {
        return Ok(());
    }
    // Metal's fast maths deletes the code around an infinity or a NaN that it can see.
    for bits in ["0x7f800000u", "0x7fc00000u"] {
        let mut uses = source.match_indices(bits).map(|(at, _)| source[..at].trim_end());
        if uses.any(|before| !before.ends_with("opaque(") && !before.ends_with(" >")) {
            return Err(format!("{bits} is a constant, and not `opaque`").into());
        }
    }
    let checked = |offered: Capabilities| {
        Validator::new(ValidationFlags::all(), offered).validate(&module).map_err(Box::new)
    };
    let words = spirv(module.clone())?;
    if is_emulated(source) {
        return Ok(());
    }
    save("spv", words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    // Metal's matrix units have tiles of 8.
    if source.contains("coop_mat16x16") {
        return Ok(());
    }

    let options =
        msl::Options { lang_version: (2, 4), fake_missing_bindings: true, ..Default::default() };
    let info = checked(msl::supported_capabilities())?;
    let (metal, written) = msl::write_string(&module, &info, &options, &Default::default())?;
    written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;

    if source.contains("coop_mat") && points_at_vectors(&module) {
        return Err(
            format!("Metal moves a tile only through a pointer to scalars:\n{metal}").into()
        );
    }

    // DX12 has no float atomics, and no matrix units.
    if source.contains("atomic<f32>") || source.contains("coop_mat") {
        return Ok(());
    }
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_2,
        immediates_target: Some(hlsl::BindTarget { space: 2, ..Default::default() }),
        special_constants_binding: Some(hlsl::BindTarget { space: 3, ..Default::default() }),
        ..Default::default()
    };
    let (info, mut text) = (checked(hlsl::supported_capabilities())?, String::new());
    let written =
        hlsl::Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None)?;
    for (entry, name) in module.entry_points.iter().zip(written.entry_point_names) {
        let name = name?;
        if entry.stage == ShaderStage::Compute {
            save(&format!("{name}.dxc"), &text);
        }
    }
    // naga names an array's constructor after its type, and takes an alias for another type.
    let mut constructors = BTreeSet::new();
    let mut declared = text.lines().filter(|line| line.contains(" ret_Construct"));
    match declared.find(|line| line.starts_with("typedef") && !constructors.insert(*line)) {
        Some(line) => Err(format!("the HLSL has `{line}` twice").into()),
        None => Ok(()),
    }
}

/// Whether a tile is loaded from an array of vectors. naga takes that, and writes what Metal's compiler refuses.
fn points_at_vectors(module: &naga::Module) -> bool {
    use naga::{Expression, TypeInner};
    module.functions.iter().any(|(_, function)| {
        let all = &function.expressions;
        all.iter().any(|(_, expression)| {
            let Expression::CooperativeLoad { data, .. } = expression else { return false };
            let Expression::Access { base, .. } = all[data.pointer] else { return true };
            let Expression::GlobalVariable(array) = all[base] else { return true };
            let array = &module.types[module.global_variables[array].ty].inner;
            !matches!(*array, TypeInner::Array { base, .. } if matches!(module.types[base].inner, TypeInner::Scalar(_)))
        })
    })
}

#[test]
fn an_alias_that_would_break_the_hlsl_is_noticed() {
    let aliased = "alias Quad = vec4f;
        @group(0) @binding(0) var<storage, read_write> x: vec4f;
        fn twice() -> array<Quad, 2> { return array<Quad, 2>(x, x); }
        @compute @workgroup_size(1) fn main() { x = twice()[0] + array(x, x + 1)[1]; }";
    assert_says(&translate(aliased).unwrap_err().to_string(), &["ret_Construct", "twice"]);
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
