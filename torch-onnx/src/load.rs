//! From a file to a model whose weights are on the GPU.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use torch::{DType, Device, Param, Quantization, Quantized, Temp, Tensor, escape, try_scope};

use crate::custom::CustomOp;
use crate::file::{BlockUse, Blocks, DataSource, File, Raw, beside, read_model};
use crate::measure::{Measured, measure_each};
use crate::model::Loaded;
use crate::values::{Array, Constant, HOST_ELEMENTS, Magnitude, Operand, UploadError, upload};
use crate::{CustomCall, ElementType, Error, Model, Port, Result, Unsupported, ops};

type Choice = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// How a model is loaded. The default runs it as its file says.
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    half: bool,
    rounds_activations: bool,
    quantization: Option<Quantization>,
    fit: Option<u64>,
    learnt: Option<Choice>,
    outputs: Option<Vec<String>>,
    custom_ops: HashMap<String, CustomOp>,
}

impl Options {
    /// Stores the model's `float32` weights as `F16`, and makes its large products in halves. Its other steps, and
    /// any that could overflow, stay in `F32`, as its outputs do.
    pub fn half(self, half: bool) -> Self {
        Self { half, ..self }
    }

    /// Keeps the weights of `MatMul` and `Gemm`, and tables for `Gather`, in 8 or 4 bits. That takes those
    /// of over 4,096 floats whose rows are a multiple of 32 long.
    pub fn quantize(self, quantization: Quantization) -> Self {
        Self { quantization: Some(quantization), ..self }
    }

    /// Rounds the activations of large, dynamically quantised products to bytes, as ONNX Runtime does on a CPU. That
    /// takes more dispatches and is further from the float model, so it is for finding where two runtimes part.
    pub fn round_activations(self, rounds_activations: bool) -> Self {
        Self { rounds_activations, ..self }
    }

    /// Has a run take at most this much memory besides its weights and inputs, as a scope's option `fit` does. A model that
    /// reads back in its middle has that much for each stretch between reads. Inside a scope, a run is part of that
    /// scope, so give the option to the scope.
    pub fn fit(self, bytes: u64) -> Self {
        Self { fit: Some(bytes), ..self }
    }

    /// Makes each float weight whose name is chosen a [`Param`]. [`Model::params`] gives them.
    pub fn learn(self, is_chosen: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { learnt: Some(Arc::new(is_chosen)), ..self }
    }

    /// Gives these values of the main graph in place of the declared outputs. Nodes that they do not
    /// need are dropped, supported or not.
    pub fn outputs(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { outputs: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Supplies the op `name`, or replaces ours. An op outside ONNX's own domain is named as in
    /// `com.example.Blur`.
    ///
    /// `record` is called at each run, once for each output, and once before that to learn their shapes.
    /// It must not read values.
    pub fn op(
        mut self,
        name: impl Into<String>,
        record: impl for<'s> Fn(&CustomCall<'_, 's>) -> Result<Vec<Temp<'s>>, String>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.custom_ops.insert(name.into(), Arc::new(record));
        self
    }

    /// Loads a file onto the default device. External data must lie in its folder.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Model> {
        let (path, name) = (path.as_ref(), path.as_ref().display().to_string());
        self.load(&name, self.parse(&name, read_model(path), &mut beside(path))?)
    }

    /// Loads the contents of a file, which errors and arenas call `name`. `external_data` gives the
    /// contents of each other file that it names, such as `model.onnx.data`.
    pub fn from_bytes(
        &self,
        name: &str,
        bytes: impl Into<Vec<u8>>,
        mut external_data: impl FnMut(&str) -> io::Result<Vec<u8>>,
    ) -> Result<Model> {
        self.load(name, self.parse(name, Ok(bytes.into()), &mut external_data)?)
    }

    pub(crate) fn parse(
        &self,
        name: &str,
        bytes: io::Result<Vec<u8>>,
        source: DataSource,
    ) -> Result<File> {
        let file = bytes
            .map_err(|error| error.to_string())
            .and_then(|bytes| File::parse(bytes.into(), source, self.outputs.as_deref()));
        file.map_err(|reason| Error::File { name: name.to_owned(), reason })
    }

    pub(crate) fn unsupported(&self, file: &File) -> Vec<Unsupported> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        file.graph.for_each_node(&mut |node| {
            if let (false, Err(op)) = (self.custom_ops.contains_key(&node.op), ops::find(node)) {
                found.entry(op).or_default().push(node.label.to_string());
            }
        });
        found.into_iter().map(|(op, nodes)| Unsupported { op, nodes }).collect()
    }

    fn load(&self, name: &str, mut file: File) -> Result<Model> {
        let ops = self.unsupported(&file);
        if !ops.is_empty() {
            return Err(Error::Unsupported { ops });
        }
        let is_learnt = |name: &str| self.learnt.as_ref().is_some_and(|is_chosen| is_chosen(name));
        let optional: HashSet<_> =
            file.optional_inputs.iter().map(|(_, port)| port.name.clone()).collect();
        let may_change = |name: &str| is_learnt(name) || optional.contains(name);
        let are_ours = |ops: &str| {
            let is_listed =
                |op: &str| ops.split(' ').any(|it| it == op.trim_start_matches("com.microsoft."));
            !self.custom_ops.keys().any(|op| is_listed(op))
        };
        if are_ours("Conv BatchNormalization") {
            file.fold_batch_norms(&may_change);
        }
        let mut blocks = Vec::new();
        if are_ours(File::QUANTISED_OPS) {
            if !self.rounds_activations {
                file.keep_activations_in_floats();
            }
            file.spell_out_rounding(self.rounds_activations);
            blocks = file.take_blocks(HOST_ELEMENTS, &|name| !may_change(name));
        }

        file.share_equal_reads(&may_change, &|op| self.custom_ops.contains_key(op));

        let (device, matrices) = (Device::current()?, file.matrices());
        let (mut constants, mut params) = (vec![None; file.names.len()], Vec::new());
        for (blocks, uses) in blocks {
            let (magnitude, [rows, cols]) = (Magnitude::fixed(blocks.largest()), blocks.shape);
            let weight =
                block_weight(blocks).map_err(|error| error.about(name, "a quantised weight"))?;
            for BlockUse { name, ty, transposed } in uses {
                let shape = if transposed { [cols, rows] } else { [rows, cols] }.into();
                let operand = Operand::Quantized { weight: weight.clone(), transposed };
                constants[name] =
                    Some(Arc::new(Constant::Weight { ty, shape, operand, magnitude }));
            }
        }
        let weights = file.names.iter().enumerate().filter_map(|(at, text)| {
            let raw = file.weights.get(&at)?;
            Some((at, text, raw, raw.ty.is_float() && is_learnt(text)))
        });
        let weights: Vec<_> = weights.collect();
        let to_measure: Vec<_> = weights
            .iter()
            .map(|&(.., raw, learns)| (!learns && self.may_be_halves(raw)).then_some(raw))
            .collect();
        for ((at, text, raw, learns), measured) in
            weights.into_iter().zip(measure_each(&to_measure))
        {
            let constant = self
                .constant(raw, learns, matrices.get(&at).copied(), measured)
                .map_err(|error| error.about(name, &format!("the weight {text:?}")))?;
            if let Constant::Weight { operand: Operand::Param(param), .. } = &constant {
                params.push((text.clone(), param.clone()));
            }
            constants[at] = Some(Arc::new(constant));
        }
        for (name, port) in file.graph.outputs.iter().filter(|(_, port)| port.is_unmade) {
            constants[*name] = Some(Arc::new(unmade_output(port)?));
        }
        let File { graph, metadata, optional_inputs, .. } = file;
        let (input_names, inputs) = graph.inputs.iter().cloned().chain(optional_inputs).unzip();
        Ok(Model::new(Loaded {
            name: name.into(),
            fit: self.fit,
            device,
            inputs,
            input_names,
            outputs: graph.outputs.iter().map(|(_, port)| port.clone()).collect(),
            graph: Arc::new(graph),
            constants,
            params,
            metadata,
            half: self.half,
            widening: Default::default(),
            custom_ops: self.custom_ops.clone(),
            first_stages: Default::default(),
        }))
    }

    fn may_be_halves(&self, Raw { ty, shape, .. }: &Raw) -> bool {
        let is_chosen = *ty == ElementType::F16 || (self.half && *ty == ElementType::F32);
        is_chosen && shape.numel() > HOST_ELEMENTS
    }

    /// `transposed` is there if it is among the [`File::matrices`].
    fn constant(
        &self,
        raw: &Raw,
        learns: bool,
        transposed: Option<bool>,
        Measured { magnitude, halves }: Measured,
    ) -> Result<Constant, UploadError> {
        let Raw { ty, shape, .. } = *raw;
        let has_blocks = |&transposed: &bool| {
            ty.is_float() && shape.len() == 2 && shape[usize::from(!transposed)].is_multiple_of(32)
        };
        let operand = match self.quantization.zip(transposed.filter(has_blocks)) {
            _ if learns => Operand::Param(Param::new(uploaded(raw, ty.dtype())?)),
            _ if shape.numel() <= HOST_ELEMENTS => return Ok(Constant::host(Array::of(raw))),
            _ if ty.is_integer() && ty.bits() <= 8 => {
                let mut bytes = raw.bytes.to_vec();
                bytes.resize(bytes.len().next_multiple_of(4), 0);
                let words = Tensor::from_le_bytes::<u32>(&bytes, [bytes.len() / 4])
                    .map_err(UploadError::Torch)?;
                return Ok(Constant::Packed { ty, shape, words });
            }
            Some((quantization, transposed)) => {
                let matrix = uploaded(raw, ty.dtype())?;
                let weight = try_scope!(<matrix> {
                    Quantized::new(&escape!(if transposed { matrix.t() } else { matrix }), quantization)
                });
                Operand::Quantized { weight: weight.map_err(UploadError::Torch)?, transposed }
            }
            None => Operand::Tensor(match halves {
                Some(halves) => {
                    Tensor::from_le_bytes::<torch::f16>(bytemuck::cast_slice(&halves), shape)
                        .map_err(UploadError::Torch)?
                }
                None => uploaded(raw, ty.dtype())?,
            }),
        };
        Ok(Constant::Weight { ty, shape, operand, magnitude })
    }
}

/// What stands for an output that no node makes: a number with a fault that names the output. Whatever is computed
/// from it has the fault too, and a run that does not use it is none the worse.
fn unmade_output(port: &Port) -> Result<Constant> {
    let ty = port.element.unwrap_or(ElementType::F32);
    let tensor = try_scope!({
        let zero = torch::zeros([]).to_dtype(ty.dtype());
        escape!(torch::labelled(&port.name.as_str().into(), || {
            zero.fault_where(zero.eq(zero), 0, "no node of the model makes this output")
        }))
    })?;
    // This read takes the fault from those of `Device::take_faults`, since nothing has gone wrong yet.
    let _ = tensor.to_dtype(DType::F32).try_to_vec::<f32>();
    let (shape, operand) = (tensor.shape(), Operand::Tensor(tensor));
    Ok(Constant::Weight { ty, shape, operand, magnitude: Magnitude::UNKNOWN })
}

fn block_weight(blocks: Blocks) -> Result<Quantized, UploadError> {
    let Blocks { shape, quantization, codes, scales, zero_points } = blocks;
    let scales = uploaded(&scales, scales.ty.dtype())?;
    Quantized::affine(shape, quantization, &codes, scales, &zero_points).map_err(UploadError::Torch)
}

fn uploaded(raw: &Raw, dtype: DType) -> Result<Tensor, UploadError> {
    let verbatim = match (raw.ty, dtype) {
        (ElementType::F32, DType::F32) => Tensor::from_le_bytes::<f32>(&raw.bytes, raw.shape),
        (ElementType::F16, _) => Tensor::from_le_bytes::<torch::f16>(&raw.bytes, raw.shape),
        _ => return upload(raw.ty, dtype, raw.shape, raw.numbers()),
    };
    verbatim.map_err(UploadError::Torch)
}

/// Uploads the tensor in a `.pb` file, such as ONNX's tests keep their data in. Errors call it `name`.
pub fn tensor_from_bytes(name: &str, bytes: impl Into<Vec<u8>>) -> Result<Tensor> {
    let raw = Raw::parse(bytes.into().into())
        .map_err(|reason| Error::File { name: name.to_owned(), reason })?;
    uploaded(&raw, raw.ty.dtype()).map_err(|error| error.about(name, "its data"))
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { half, quantization, outputs, .. } = self;
        let mut fields = f.debug_struct("Options");
        fields.field("half", half).field("quantization", quantization).field("outputs", outputs);
        fields.finish_non_exhaustive()
    }
}
