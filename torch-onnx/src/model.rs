//! A loaded model, and its cache of lowered graphs.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use torch::{Device, Param};

use crate::custom::CustomOp;
use crate::feed::Given;
use crate::file::{Graph, Name};
use crate::lowering::{Lowered, Lowering};
use crate::values::Constant;
use crate::widening::{Pass, Widened, Widening};
use crate::{Options, Port, Result};

/// How many sets of input shapes a model remembers.
const REMEMBERED_SHAPES: usize = 64;

/// A model whose weights are on the GPU. Clones share them, and any thread may run one.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>);

type Signature = Vec<Given>;

pub(crate) struct Loaded {
    pub(crate) name: Arc<str>,
    pub(crate) device: Device,
    pub(crate) graph: Arc<Graph>,
    /// The inputs that a run needs, and then the optional ones.
    pub(crate) inputs: Vec<Port>,
    pub(crate) input_names: Vec<Name>,
    pub(crate) outputs: Arc<[Port]>,
    /// For each name, its value if it is a weight.
    pub(crate) constants: Vec<Option<Arc<Constant>>>,
    pub(crate) params: Vec<(String, Param)>,
    pub(crate) metadata: Vec<(String, String)>,
    pub(crate) half: bool,
    pub(crate) fit: Option<u64>,
    pub(crate) widening: Widening,
    pub(crate) custom_ops: HashMap<String, CustomOp>,
    /// The latest first. Later stages depend on values, so they are lowered at each run.
    pub(crate) first_stages: Mutex<Vec<(Signature, Lowered)>>,
}

impl Model {
    pub(crate) fn new(loaded: Loaded) -> Self {
        Self(Arc::new(loaded))
    }

    /// Loads a file onto the default device. [`Options`] has the other ways.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Options::default().open(path)
    }

    /// Loads the contents of a file that has no external data. Errors and arenas call it `name`.
    pub fn from_bytes(name: &str, bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let advice = "give its contents to `Options::from_bytes`";
        Options::default().from_bytes(name, bytes, |_| Err(io::Error::other(advice)))
    }

    /// What it takes.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs[..self.0.graph.inputs.len()]
    }

    /// The inputs that the file has a value for. A run may give another.
    pub fn optional_inputs(&self) -> &[Port] {
        &self.0.inputs[self.0.graph.inputs.len()..]
    }

    /// What it gives.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    /// The weights that [`Options::learn`] chose, with their names, in the file's order.
    pub fn params(&self) -> &[(String, Param)] {
        &self.0.params
    }

    /// The value of one of the file's `metadata_props`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.0.metadata.iter().find(|(known, _)| known == key).map(|(_, value)| value.as_str())
    }
}

impl Loaded {
    /// The first stage for these inputs, in the file's order.
    pub(crate) fn first_stage(&self, signature: &[Given], pass: Pass) -> Result<Lowered> {
        let lower = |widened| self.device.with(|| Lowering::start(self, signature, widened));
        if pass == Pass::Survey {
            return lower(Widened::All);
        }

        let mut stages = self.known_stages();
        if let Some(at) = stages.iter().position(|(shapes, _)| shapes == signature) {
            stages[..=at].rotate_right(1);
            return Ok(stages[0].1.clone());
        }
        drop(stages);
        let lowered = lower(self.widening.widened())?;
        let mut stages = self.known_stages();
        stages.truncate(REMEMBERED_SHAPES - 1);
        stages.insert(0, (signature.to_vec(), lowered.clone()));
        Ok(lowered)
    }

    pub(crate) fn known_stages(&self) -> MutexGuard<'_, Vec<(Signature, Lowered)>> {
        self.first_stages.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.0.name).finish_non_exhaustive()
    }
}
