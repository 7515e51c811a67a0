//! A user's kernel, as far as planning and running it go.

use std::sync::Arc;

/// A checked shader whose bindings are numbered our way: its tensors from 0, all read-write, then
/// one uniform for their lengths and one for its scalars.
pub(crate) struct Shader {
    /// Equal for equal shaders, which then share plans and pipelines.
    pub(crate) id: u64,
    pub(crate) name: &'static str,
    pub(crate) source: String,
    pub(crate) entry_point: String,
    pub(crate) tensors: u32,
    /// The number of argument words: [`Self::LENGTH_WORDS`], and then its scalars.
    pub(crate) arg_words: u32,
    /// Whether two runs on the same inputs may differ, as they do in the order of atomics.
    pub(crate) racy: bool,
}

impl Shader {
    /// The words that come before the scalars, which have to start at a binding's alignment.
    pub(crate) const LENGTH_WORDS: usize = 64;
}

/// One call of a shader.
#[derive(Clone)]
pub(crate) struct Invocation {
    pub(crate) shader: Arc<Shader>,
    /// In workgroups.
    pub(crate) grid: [u32; 3],
    pub(crate) args: Arc<[u32]>,
}
