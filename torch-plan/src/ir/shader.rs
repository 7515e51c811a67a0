//! A user's kernel, as far as planning and running it go.

use std::ops::Range;
use std::sync::Arc;

/// A checked shader whose bindings are numbered our way: its tensors from 0, then its textures and samplers, then
/// one uniform for their lengths and one for its scalars.
#[derive(PartialEq)]
pub struct Shader {
    /// Equal for equal shaders, which then share plans and pipelines.
    pub id: u64,
    pub name: &'static str,
    pub source: String,
    pub entry_point: String,
    /// How many tensors, textures and samplers there are, and whether any is no tensor.
    pub bindings: u32,
    pub has_resources: bool,
    /// A bit for each tensor that is bound read-only. The others are read-write.
    pub read_only: u16,
    /// The number of argument words: [`Self::LENGTH_WORDS`], and then its scalars.
    pub arg_words: u32,
    /// Whether a second run could differ from the first, as it does in the order of atomics, or after a texture has changed.
    pub racy: bool,
}

impl Shader {
    /// The words that come before the scalars, which have to start at a binding's alignment.
    pub const LENGTH_WORDS: usize = 64;
}

/// A call of a shader.
#[derive(Clone, Copy)]
pub struct Invocation<'a> {
    pub shader: &'a Arc<Shader>,
    /// The size of the dispatch, in workgroups.
    pub grid: [u32; 3],
    pub args: &'a [u32],
}

/// A list of calls. Their arguments lie in one vector, so that a reused list allocates nothing.
#[derive(Clone, Default)]
pub struct Invocations {
    calls: Vec<InvocationSpan>,
    args: Vec<u32>,
}

#[derive(Clone)]
struct InvocationSpan {
    shader: Arc<Shader>,
    grid: [u32; 3],
    args: Range<usize>,
}

impl Invocations {
    /// Appends a call, and gives its position.
    pub fn push(&mut self, Invocation { shader, grid, args }: Invocation) -> u32 {
        let start = self.args.len();
        self.args.extend_from_slice(args);
        self.calls.push(InvocationSpan {
            shader: shader.clone(),
            grid,
            args: start..self.args.len(),
        });
        self.calls.len() as u32 - 1
    }

    pub fn get(&self, at: u32) -> Invocation<'_> {
        let InvocationSpan { shader, grid, args } = &self.calls[at as usize];
        Invocation { shader, grid: *grid, args: &self.args[args.clone()] }
    }

    /// Keeps the first `count` calls.
    pub fn truncate(&mut self, count: u32) {
        self.calls.truncate(count as usize);
        self.args.truncate(self.calls.last().map_or(0, |call| call.args.end));
    }

    pub fn clear(&mut self) {
        self.truncate(0);
    }
}
