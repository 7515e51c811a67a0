//! Users' own WGSL, as ops. `reflect` finds what a shader binds, `rewrite` fits it to our bindings,
//! and `dispatch` checks one call against it and records that.

mod dispatch;
mod reflect;
mod resources;
mod rewrite;
mod types;

use std::fmt;
use std::sync::{Arc, Mutex};

pub use self::dispatch::{Dispatch, Uniform};
use self::reflect::Checked;
pub(crate) use self::resources::binding_types;
use crate::device::Device;
use crate::error::Result;
use crate::replay::assumptions::{self, Assumption};
use crate::tensor::Scope;
use crate::util::lock;

/// A compute shader of your own, which a scope runs like any op: planned, replayed, and profiled
/// under its name.
///
/// The shader is ordinary WGSL. Its storage bindings are tensors and the members of its one uniform
/// are numbers. It can have textures and samplers too. All are given by name, so `@group` and `@binding` numbers do not matter. `arrayLength`
/// is the length of the tensor, even if that is 0.
///
/// Clones are the same kernel. It runs on any device that has what the shader needs.
///
/// ```
/// use torch::prelude::*;
///
/// let double = torch::Kernel::new("double", "
///     @group(0) @binding(0) var<storage, read_write> x: array<i32>;
///     @compute @workgroup_size(64)
///     fn main(@builtin(global_invocation_id) id: vec3u) {
///         if id.x < arrayLength(&x) { x[id.x] *= 2; }
///     }")?;
/// let x = torch::arange(3);
/// let [y] = scope!(<x> { escape!(double.on(x.scope()).update("x", x).run([3])) });
/// assert_eq!(y.to_vec::<i32>(), [0, 2, 4]);
/// # Ok::<(), torch::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Mutex<Arc<Checked>>>);

impl Kernel {
    /// Checks a shader that has one `@compute` function, and compiles it for the default device.
    ///
    /// # Errors
    /// [`Error::Kernel`](crate::Error::Kernel), with the line and column of the fault.
    pub fn new(name: &'static str, source: &str) -> Result<Self> {
        Self::build(name, source, None)
    }

    /// Like [`new`](Self::new), for one of several `@compute` functions. A call then gives only the
    /// bindings which that function uses.
    pub fn with_entry_point(name: &'static str, source: &str, entry_point: &str) -> Result<Self> {
        Self::build(name, source, Some(entry_point))
    }

    fn build(name: &'static str, source: &str, entry_point: Option<&str>) -> Result<Self> {
        let checked = compile(name, source, entry_point, None)?;
        Ok(Self(Arc::new(Mutex::new(checked))))
    }

    /// Replaces the shader, for this kernel and its clones. Calls that are already recorded keep the
    /// old one, and a [`Capture`](crate::Capture) that has one must be made again.
    ///
    /// # Errors
    /// As for [`new`](Self::new), and if the bindings or the uniform's members have changed, since the
    /// program's calls would no longer fit. The kernel is then as it was.
    pub fn reload(&self, source: &str) -> Result<()> {
        let old = self.checked();
        let new = compile(old.shader.name, source, Some(&old.shader.entry_point), Some(&old))?;
        *lock(&self.0) = new;
        Ok(())
    }

    /// The name that profiles and errors give it.
    pub fn name(&self) -> &'static str {
        self.checked().shader.name
    }

    /// Starts a call in `scope`.
    pub fn on<'s>(&self, scope: Scope<'s>) -> Dispatch<'s> {
        let checked = self.checked();
        assumptions::assume(Arc::as_ptr(&self.0) as usize, || {
            let (this, then) = (self.clone(), checked.clone());
            Assumption::new(move || {
                (!Arc::ptr_eq(&this.checked(), &then)).then(|| {
                    format!("the kernel {:?} was reloaded since it was captured", this.name())
                })
            })
        });
        Dispatch::new(checked, scope)
    }

    fn checked(&self) -> Arc<Checked> {
        lock(&self.0).clone()
    }
}

fn compile(
    name: &'static str,
    source: &str,
    entry_point: Option<&str>,
    replaces: Option<&Checked>,
) -> Result<Arc<Checked>> {
    let device = Device::current()?;
    let executor = device.executor();
    let request = reflect::Request {
        name,
        source,
        entry_point,
        replaces,
        features: executor.gpu.features,
        limits: &executor.gpu.limits,
        max_tensors: executor.target().max_bindings,
    };
    let checked = request.check()?;
    executor.compile_shader(&checked.shader)?;
    Ok(Arc::new(checked))
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("name", &self.name()).finish_non_exhaustive()
    }
}
