//! Which of a file's tensors make each weight, and in what order of rows.

use std::collections::HashSet;
use std::ops::Range;

use torch::DType;
use torch::weights::{Loading, Storage, WeightFile};

use crate::Precision;
use crate::source::{Need, Parts, Weights, harmless};

/// A position among the weights.
pub(crate) type Id = usize;

/// Tensors of the file that make one weight, end to end.
pub(crate) struct Request {
    names: Vec<String>,
    storage: Storage,
    pairing: Pairing,
}

/// Puts rows whose results are used together side by side, where one kernel can multiply and combine them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pairing {
    None,
    /// In each head of the first `rows`, the two halves of the first `turned` rows come to alternate.
    Rotary {
        head: usize,
        turned: usize,
        rows: usize,
    },
    /// This many rows of a gate come to alternate with as many of an up projection.
    Gated(usize),
}

impl Pairing {
    pub(crate) fn place(self, row: usize) -> usize {
        let (within, half) = match self {
            Self::Rotary { head, turned, rows } if row < rows && row % head < turned => {
                (row % head, turned / 2)
            }
            Self::Gated(rows) => (row, rows),
            _ => return row,
        };
        row - within + within % half * 2 + within / half
    }
}

impl Request {
    pub(crate) fn start(&self, file: &dyn WeightFile) -> torch::Result<Loading> {
        let loading = Loading::new(file, &self.names, self.storage)?;
        Ok(match self.pairing {
            Pairing::None => loading,
            _ => loading.reordered(|row| self.pairing.place(row)),
        })
    }
}

/// Neighbours that take the same input, and that a file has in one format, as one matrix.
pub(crate) struct Projection {
    pub(crate) weight: Id,
    pub(crate) bias: Option<Id>,
    /// Its rows among those of all the neighbours.
    pub(crate) rows: Range<usize>,
}

impl Projection {
    /// Its heads of this `size`, among those of all the neighbours.
    pub(crate) fn heads(&self, size: usize) -> Range<usize> {
        self.rows.start / size..self.rows.end / size
    }
}

/// A projection as transformers has it, which is what an adapter is trained on.
pub(crate) struct Modules {
    pub(crate) weight: Id,
    pub(crate) layer: Option<usize>,
    pub(crate) inputs: usize,
    /// The name and the rows of each matrix that it joins.
    pub(crate) parts: Vec<(&'static str, usize)>,
    pub(crate) pairing: Pairing,
}

/// Checks each tensor's shape as it asks for it.
pub(crate) struct Planner<'a> {
    pub(crate) file: &'a Weights,
    pub(crate) precision: Precision,
    /// Whether the file already has the elements that turn together side by side.
    pub(crate) is_interleaved: bool,
    pub(crate) requests: Vec<Request>,
    /// The weights of the norms.
    pub(crate) norms: Vec<Id>,
    /// One for each projection.
    pub(crate) modules: Vec<Modules>,
}

impl Planner<'_> {
    fn name(&self, layer: Option<usize>, part: &str, kind: &str) -> String {
        format!("{}.{kind}", self.file.name(layer, part))
    }

    /// Whether to load a tensor that only some models have.
    pub(crate) fn wants(&self, layer: Option<usize>, part: &str, kind: &str, need: Need) -> bool {
        let is_there = self.file.shape(&self.name(layer, part, kind)).is_some();
        need == Need::Required || (need == Need::Optional && is_there)
    }

    /// Whether a matrix of this many `inputs` will be in blocks on the GPU.
    pub(crate) fn is_in_blocks(&self, layer: Option<usize>, part: &str, inputs: usize) -> bool {
        self.file.format(&self.name(layer, part, "weight")).is_some()
            || matches!(self.precision.storage(inputs, false), Storage::Quantized(_))
    }

    /// Refuses a tensor that nothing has asked for, since the model would not be its maker's without it.
    pub(crate) fn refuse_others(&self) -> Result<(), String> {
        let asked: HashSet<_> =
            self.requests.iter().flat_map(|it| &it.names).map(String::as_str).collect();
        let mut left = self.file.names();
        left.retain(|name| !asked.contains(name) && !harmless::is_tensor(name));
        let others =
            if left.len() > 1 { format!(" and {} more", left.len() - 1) } else { String::new() };
        match left.first() {
            Some(name) => Err(format!(
                "it has the tensor {name:?}{others}, which its settings have no place for"
            )),
            None => Ok(()),
        }
    }

    /// The rows and the columns of a matrix.
    pub(crate) fn sizes(&self, layer: Option<usize>, part: &str) -> Result<[usize; 2], String> {
        let name = self.name(layer, part, "weight");
        let shape =
            self.file.shape(&name).ok_or_else(|| format!("it lacks the tensor {name:?}"))?;
        shape
            .try_into()
            .map_err(|_| format!("the tensor {name:?} has the shape {shape:?}, and is no matrix"))
    }

    fn request(
        &mut self,
        tensors: Vec<(String, Vec<usize>)>,
        storage: Storage,
        pairing: Pairing,
    ) -> Result<Id, String> {
        for (name, wanted) in &tensors {
            match self.file.shape(name) {
                None => return Err(format!("it lacks the tensor {name:?}")),
                Some(shape) if shape != wanted => {
                    return Err(format!(
                        "the tensor {name:?} has the shape {shape:?}, and the model needs {wanted:?}"
                    ));
                }
                Some(_) => {}
            }
        }
        let is_paired = self.is_interleaved && matches!(pairing, Pairing::Rotary { .. });
        let pairing = if is_paired { Pairing::None } else { pairing };
        self.requests.push(Request {
            names: tensors.into_iter().map(|(name, _)| name).collect(),
            storage,
            pairing,
        });
        Ok(self.requests.len() - 1)
    }

    fn floats(&mut self, name: String, shape: &[usize], pairing: Pairing) -> Result<Id, String> {
        self.request(vec![(name, shape.to_vec())], Storage::Float(DType::F32), pairing)
    }

    pub(crate) fn vector(&mut self, part: &str, length: usize) -> Result<Id, String> {
        self.floats(self.name(None, part, "weight"), &[length], Pairing::None)
    }

    pub(crate) fn norm(
        &mut self,
        layer: Option<usize>,
        part: &str,
        length: usize,
        pairing: Pairing,
    ) -> Result<Id, String> {
        let id = self.floats(self.name(layer, part, "weight"), &[length], pairing)?;
        self.norms.push(id);
        Ok(id)
    }

    /// The weight of a depthwise convolution, and its length. Transformers gives it a dimension more than GGUF does.
    pub(crate) fn taps(
        &mut self,
        layer: Option<usize>,
        part: &str,
        channels: usize,
    ) -> Result<(Id, usize), String> {
        /// Each tap is a read of its own, which suits only a short convolution.
        const MOST: usize = 16;
        let name = self.name(layer, part, "weight");
        let found = self.file.shape(&name).unwrap_or_default();
        let (has_three, taps) = (found.len() == 3, found.last().map_or(1, |&it| it.clamp(1, MOST)));
        let shape: &[_] = if has_three { &[channels, 1, taps] } else { &[channels, taps] };
        Ok((self.floats(name, shape, Pairing::None)?, taps))
    }

    pub(crate) fn table(&mut self, part: &str, shape: [usize; 2]) -> Result<Id, String> {
        self.request(
            vec![(self.name(None, part, "weight"), shape.into())],
            self.precision.storage(shape[1], true),
            Pairing::None,
        )
    }

    /// The projection to the scores. Its matrix is the `table` of tokens, unless the file has one apart.
    pub(crate) fn output(
        &mut self,
        table: Id,
        [vocabulary, width]: [usize; 2],
        parts: Parts,
    ) -> Result<Projection, String> {
        let is_apart = self.file.name(None, "output") != self.file.name(None, "token_embd")
            && self.wants(None, "output", "weight", parts.output);
        let weight = if is_apart { self.table("output", [vocabulary, width])? } else { table };
        let bias = self
            .wants(None, "output", "bias", parts.output_bias)
            .then(|| self.floats(self.name(None, "output", "bias"), &[vocabulary], Pairing::None));
        let (parts, pairing) = (vec![("output", vocabulary)], Pairing::None);
        self.modules.push(Modules { weight, layer: None, inputs: width, parts, pairing });
        Ok(Projection { weight, bias: bias.transpose()?, rows: 0..vocabulary })
    }

    /// One matrix of `[rows, inputs]`.
    pub(crate) fn projection(
        &mut self,
        layer: Option<usize>,
        part: &'static str,
        [rows, inputs]: [usize; 2],
        bias: Need,
    ) -> Result<Projection, String> {
        Ok(self.projections(layer, inputs, &[&[(part, rows)]], bias, |_| Pairing::None)?.remove(0))
    }

    /// `groups` has the name and the rows of each matrix, and only those of one group may be joined.
    /// `pairing` is given the rows of each projection.
    pub(crate) fn projections(
        &mut self,
        layer: Option<usize>,
        inputs: usize,
        groups: &[&[(&'static str, usize)]],
        biases: Need,
        pairing: impl Fn(&Range<usize>) -> Pairing,
    ) -> Result<Vec<Projection>, String> {
        let parts =
            groups.iter().enumerate().flat_map(|(at, own)| own.iter().map(move |it| (at, it)));
        let described = parts.map(|(group, &(part, width))| {
            let [weight, bias] = ["weight", "bias"].map(|kind| self.name(layer, part, kind));
            (
                (self.file.format(&weight), self.wants(layer, part, "bias", biases), group),
                weight,
                bias,
                width,
                part,
            )
        });
        let (mut projections, mut rows) = (Vec::new(), 0..0);
        for run in described.collect::<Vec<_>>().chunk_by(|a, b| a.0 == b.0) {
            rows = rows.end..rows.end + run.iter().map(|it| it.3).sum::<usize>();
            let (storage, pairing) = (self.precision.storage(inputs, false), pairing(&rows));
            let matrices =
                run.iter().map(|(_, name, _, width, _)| (name.clone(), vec![*width, inputs]));
            let weight = self.request(matrices.collect(), storage, pairing)?;
            let biases = run.iter().map(|(_, _, name, width, _)| (name.clone(), vec![*width]));
            let bias = || self.request(biases.collect(), Storage::Float(DType::F32), pairing);
            let bias = run[0].0.1.then(bias).transpose()?;
            let parts = run.iter().map(|&(.., width, part)| (part, width)).collect();
            self.modules.push(Modules { weight, layer, inputs, parts, pairing });
            projections.push(Projection { weight, bias, rows: rows.clone() });
        }
        Ok(projections)
    }
}
