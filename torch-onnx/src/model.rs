//! A loaded model, and its cache of lowered graphs.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use torch::{DType, Device, Param, Shape};

use crate::custom::CustomOp;
use crate::file::{Graph, Name, checked_shape};
use crate::lowering::{Lowered, Lowering};
use crate::values::Constant;
use crate::widening::{Pass, Widened, Widening};
use crate::{Axis, ElementType, Error, Options, Port, Result};

/// How many sets of input shapes a model remembers.
const REMEMBERED_SHAPES: usize = 64;

/// A model whose weights are on the GPU. Clones share them, and any thread may run one.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>);

/// One of the tensors that a run is given.
#[derive(PartialEq)]
pub(crate) struct Given {
    /// The position of its input among the model's.
    pub(crate) port: usize,
    pub(crate) ty: ElementType,
    pub(crate) shape: Shape,
}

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
    pub(crate) first_stages: Mutex<Vec<(Signature, Arc<Lowered>)>>,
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
    /// The first stage for these tensors, in the file's order. Each has its input's position, a dtype and a shape.
    pub(crate) fn first_stage(
        &self,
        inputs: impl Iterator<Item = (usize, DType, Shape)>,
        pass: Pass,
    ) -> Result<Arc<Lowered>> {
        let checked = inputs.map(|(port, dtype, shape)| {
            check_input(&self.inputs[port], dtype, shape).map(|ty| Given { port, ty, shape })
        });
        let signature: Signature = checked.collect::<Result<_>>()?;
        let lower =
            |widened| self.device.with(|| Lowering::start(self, &signature, widened)).map(Arc::new);
        if pass == Pass::Survey {
            return lower(Widened::All);
        }

        let mut stages = self.known_stages();
        if let Some(at) = stages.iter().position(|(shapes, _)| *shapes == signature) {
            stages[..=at].rotate_right(1);
            return Ok(stages[0].1.clone());
        }
        drop(stages);
        let lowered = lower(self.widening.widened())?;
        let mut stages = self.known_stages();
        stages.truncate(REMEMBERED_SHAPES - 1);
        stages.insert(0, (signature, lowered.clone()));
        Ok(lowered)
    }

    pub(crate) fn known_stages(&self) -> MutexGuard<'_, Vec<(Signature, Arc<Lowered>)>> {
        self.first_stages.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Floats of either width are taken for floats, and integers of either sign for integers.
fn check_input(port: &Port, dtype: DType, shape: Shape) -> Result<ElementType> {
    let kind = |dtype: DType| (dtype.is_floating_point(), dtype == DType::Bool);
    let fits = |(axis, &size): (&Axis, &usize)| !matches!(*axis, Axis::Fixed(own) if own != size);
    let has_shape =
        |axes: &Vec<Axis>| axes.len() == shape.len() && axes.iter().zip(shape.iter()).all(fits);
    let reason = match (port.element, checked_shape(&shape)) {
        (_, Err(reason)) => format!("is too large: {reason}"),
        (Some(ty), _)
            if kind(ty.dtype()) == kind(dtype) && port.axes.as_ref().is_none_or(has_shape) =>
        {
            return Ok(ty);
        }
        _ => format!("must be {}, not {dtype}{shape}", port.signature()),
    };
    Err(Error::Input { name: port.name.clone(), reason })
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.0.name).finish_non_exhaustive()
    }
}
