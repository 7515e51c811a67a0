//! Which of a file's tensors make each weight, and in what order of rows.

use std::collections::HashSet;
use std::ops::Range;

use torch::DType;
use torch::weights::{Loading, Storage, WeightFile};

use crate::Precision;
use crate::source::{Need, Weights, harmless};

/// A position among the weights.
pub(crate) type Id = usize;

/// Tensors of the file that make one weight, end to end.
pub(crate) struct Request {
    names: Vec<String>,
    storage: Storage,
    pairing: Pairing,
}

/// Puts rows whose results are used together side by side, where one kernel can multiply and combine them. In each
/// block of the first `rows`, those of its two halves come to alternate.
#[derive(Clone, Copy)]
pub(crate) struct Pairing {
    pub(crate) block: usize,
    pub(crate) rows: usize,
}

impl Pairing {
    pub(crate) const NONE: Self = Self { block: 2, rows: 0 };

    fn place(self, row: usize) -> usize {
        let (within, half) = (row % self.block, self.block / 2);
        if row < self.rows { row - within + within % half * 2 + within / half } else { row }
    }
}

impl Request {
    pub(crate) fn start(&self, file: &dyn WeightFile) -> torch::Result<Loading> {
        let loading = Loading::new(file, &self.names, self.storage)?;
        Ok(match self.pairing.rows {
            0 => loading,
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

/// Checks each tensor's shape as it asks for it.
pub(crate) struct Planner<'a> {
    pub(crate) file: &'a Weights,
    pub(crate) precision: Precision,
    pub(crate) requests: Vec<Request>,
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

    /// What to load. A tensor that nothing has asked for is refused, since the model would not be its maker's without it.
    pub(crate) fn finish(self) -> Result<Vec<Request>, String> {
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
            None => Ok(self.requests),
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
        self.requests.push(Request {
            names: tensors.into_iter().map(|(name, _)| name).collect(),
            storage,
            pairing,
        });
        Ok(self.requests.len() - 1)
    }

    pub(crate) fn vector(
        &mut self,
        layer: Option<usize>,
        part: &str,
        length: usize,
        pairing: Pairing,
    ) -> Result<Id, String> {
        self.request(
            vec![(self.name(layer, part, "weight"), vec![length])],
            Storage::Float(DType::F32),
            pairing,
        )
    }

    pub(crate) fn bias(&mut self, part: &str, length: usize) -> Result<Id, String> {
        let tensor = (self.name(None, part, "bias"), vec![length]);
        self.request(vec![tensor], Storage::Float(DType::F32), Pairing::NONE)
    }

    pub(crate) fn table(&mut self, part: &str, shape: [usize; 2]) -> Result<Id, String> {
        self.request(
            vec![(self.name(None, part, "weight"), shape.into())],
            self.precision.storage(shape[1], true),
            Pairing::NONE,
        )
    }

    /// `parts` has the name and the rows of each matrix. `pairing` is given the rows of each projection.
    pub(crate) fn projections(
        &mut self,
        layer: Option<usize>,
        inputs: usize,
        parts: &[(&str, usize)],
        biases: Need,
        pairing: impl Fn(&Range<usize>) -> Pairing,
    ) -> Result<Vec<Projection>, String> {
        let described = parts.iter().map(|&(part, width)| {
            let [weight, bias] = ["weight", "bias"].map(|kind| self.name(layer, part, kind));
            (
                (self.file.format(&weight), self.wants(layer, part, "bias", biases)),
                weight,
                bias,
                width,
            )
        });
        let (mut projections, mut rows) = (Vec::new(), 0..0);
        for run in described.collect::<Vec<_>>().chunk_by(|a, b| a.0 == b.0) {
            rows = rows.end..rows.end + run.iter().map(|it| it.3).sum::<usize>();
            let (storage, pairing) = (self.precision.storage(inputs, false), pairing(&rows));
            let matrices =
                run.iter().map(|(_, name, _, width)| (name.clone(), vec![*width, inputs]));
            let weight = self.request(matrices.collect(), storage, pairing)?;
            let biases = run.iter().map(|(_, _, name, width)| (name.clone(), vec![*width]));
            let bias = || self.request(biases.collect(), Storage::Float(DType::F32), pairing);
            let bias = run[0].0.1.then(bias).transpose()?;
            projections.push(Projection { weight, bias, rows: rows.clone() });
        }
        Ok(projections)
    }
}
