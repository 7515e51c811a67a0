//! A network as a function for the user's own shader.

use std::fmt;

use crate::{Capture, Device, Param, Result, Temp, Tensor, capture};

/// How [`shader_fn_with`] writes a function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct ShaderFnOptions {
    half: bool,
    results: Vec<String>,
}

impl ShaderFnOptions {
    /// Whether the matrices of products and the tables of lookups are packed as halves. Biases and scales stay `F32`, and
    /// so does the arithmetic, so the shader still needs no feature. A weight that is too large for a half raises a
    /// [fault](crate::Fault).
    pub fn half(self, half: bool) -> Self {
        Self { half, ..self }
    }

    /// Names the fields of the struct that holds several results. By default they are `a`, `b` and so on.
    pub fn results(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { results: names.into_iter().map(Into::into).collect(), ..self }
    }
}

/// The WGSL of a function of one row, and its packed weights, from [`shader_fn()`].
pub struct ShaderFn {
    name: String,
    source: String,
    /// Writes `buffer` from the parameters as they are when it is replayed.
    packing: Capture,
    buffer: Param,
    /// The value of `buffer`. It is let go during an update, which can then write in place.
    weights: Option<Tensor>,
}

/// Writes `f` as a WGSL function called `name`, which computes one row of what `f` computes for a batch.
///
/// `f` is called once, with a `Temp` of `[rows, width]` for each of `inputs`, of which only the name, the shape and the
/// dtype matter. Each becomes a parameter: a scalar, a vector of up to four, or an array. So does the result, and several
/// results are a struct. Give examples of two rows or more, since with one row no op can be seen to mix them.
///
/// The function needs one storage binding and no feature, and every name that it declares starts with `name`.
///
/// ```
/// use torch::prelude::*;
///
/// let net = nn::Sequential::new().then(nn::Frequencies::new(4)).then(nn::Linear::new(16, 3));
/// let examples = torch::zeros([8, 2]);
/// let mut shader = torch::shader_fn("material", &[("uv", &examples)], |inputs| [net.forward(inputs[0])])?;
/// assert!(shader.wgsl(0, 1).contains("fn material(uv: vec2f) -> vec3f"));
///
/// shader.update()?; // after training
/// let weights = shader.weights().export()?; // for the binding `material_weights`
/// # Ok::<(), torch::Error>(())
/// ```
///
/// # Errors
/// [`Error::ShaderFn`](crate::Error::ShaderFn), with the op and its line, if an op mixes rows or has no code for one row;
/// also if a name is not one that WGSL takes. Otherwise those of a [`capture`].
#[track_caller]
pub fn shader_fn<const N: usize>(
    name: &str,
    inputs: &[(&str, &Tensor)],
    f: impl for<'s> FnOnce(&[Temp<'s>]) -> [Temp<'s>; N],
) -> Result<ShaderFn> {
    shader_fn_with(name, inputs, ShaderFnOptions::default(), f)
}

/// Like [`shader_fn()`], with options.
#[track_caller]
pub fn shader_fn_with<const N: usize>(
    name: &str,
    inputs: &[(&str, &Tensor)],
    ShaderFnOptions { half, results }: ShaderFnOptions,
    f: impl for<'s> FnOnce(&[Temp<'s>]) -> [Temp<'s>; N],
) -> Result<ShaderFn> {
    let device = inputs.first().map_or_else(Device::current, |(_, it)| Ok(it.device()))?;
    let mut traced = None;
    let packing = device.with(|| {
        capture(&[], |_| {
            traced = Some(device.trace_shader_fn((name, &results), inputs, half, f));
            []
        })
    });
    let (traced, packing) = (traced.transpose()?, packing?);
    let (source, buffer) = traced.expect("a capture calls its function");
    let mut shader = ShaderFn { name: name.to_owned(), source, packing, buffer, weights: None };
    shader.update()?;
    Ok(shader)
}

impl ShaderFn {
    /// The function and all that it needs, with its weights at this `@group` and `@binding`. Put it before or after the
    /// shader that calls it. It stays the same as the weights change.
    pub fn wgsl(&self, group: u32, binding: u32) -> String {
        let Self { name, source, .. } = self;
        format!(
            "@group({group}) @binding({binding}) var<storage, read> {name}_weights: {name}_layout;\n\n{source}\n"
        )
    }

    /// The packed weights, as `U32`. [`export`](Tensor::export) them after each [`update`](Self::update), and bind them
    /// read-only.
    pub fn weights(&self) -> &Tensor {
        self.weights.as_ref().expect("an update has put them back")
    }

    /// Packs the weights again, from the [`Param`]s and [`Setting`](crate::Setting)s as they are now. It does not wait for
    /// the GPU, and inside [`Device::record`] it goes into the engine's encoder.
    ///
    /// # Errors
    /// Those of a [replay](Capture::replay). So if the closure would now do something else, as after `train()` or once a
    /// plain tensor that it used has been assigned to, the error names that. The weights are then as they were.
    #[track_caller]
    pub fn update(&mut self) -> Result<()> {
        self.weights = None;
        let outcome = self.packing.replay(&[]).map(drop);
        self.weights = Some(self.buffer.tensor());
        outcome
    }
}

impl fmt::Debug for ShaderFn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ShaderFn");
        fields.field("name", &self.name).field("weights", &self.buffer).finish_non_exhaustive()
    }
}
