//! A model's LoRA adapters on the GPU, and what they add to its projections.
//!
//! The adapters of one projection are stacked, so a step picks each seat's by its number and stays the same work.
//! Where a projection joins matrices, their adapters lie side by side. With ranks of 2 for the queries and 1 for the
//! values, and none for the keys:
//!
//! ```text
//! down = [ Aq ]    up = [ Bq Bq 0  ]  queries
//!        [ Aq ]         [ 0  0  0  ]  keys
//!        [ Av ]         [ 0  0  Bv ]  values
//! ```

use std::collections::{BTreeSet, HashMap};

use torch::prelude::*;

use crate::caches::zeros;
use crate::network::Network;
use crate::requests::{Id, Modules};
use crate::source::hugging_face::Names;
use crate::{Adapter, Error, Result};

#[derive(Default)]
pub(crate) struct Adapters {
    pub(crate) names: Vec<String>,
    /// For the weight of each projection that any adapter changes.
    stacks: HashMap<Id, Stack>,
}

/// Zeros fill what an adapter lacks.
struct Stack {
    /// `[adapters, rank, inputs]`.
    down: Tensor,
    /// `[adapters, outputs, rank]`, with the adapter's scaling, and its rows in the projection's order.
    up: Tensor,
}

/// One module's two matrices in an adapter's file.
struct Factors {
    names: [String; 2],
    /// Where the module's rows start in its projection.
    first_row: usize,
    rank: usize,
    scaling: f64,
}

/// The adapters that some tokens go through.
#[derive(Clone, Copy)]
pub(crate) struct Adapted<'a, 's> {
    pub(crate) adapters: &'a Adapters,
    pub(crate) choice: Choice<'s>,
}

#[derive(Clone, Copy)]
pub(crate) enum Choice<'s> {
    /// One adapter for all tokens.
    All(usize),
    /// The number of each token's adapter, or -1 for none.
    Each(Temp<'s>),
}

impl Adapter {
    /// What it has for each of the network's projections. A tensor that fits none is refused.
    fn factors(&self, network: &Network) -> Result<Vec<Vec<Factors>>, String> {
        let (of_modules, mut all) = (Names::of_modules(network.config.family), Vec::new());
        let mut left: BTreeSet<_> = self.file.names().collect();
        if left.is_empty() {
            return Err("it has no tensors".to_owned());
        }
        for Modules { layer, inputs, parts, .. } in &network.modules {
            let (mut own, mut first_row) = (Vec::new(), 0);
            for &(part, rows) in parts {
                let module = of_modules.name(*layer, part);
                let names =
                    ["A", "B"].map(|it| format!("base_model.model.{module}.lora_{it}.weight"));
                if names.iter().any(|name| left.contains(name.as_str())) {
                    let rank = self.rank(&names, [rows, *inputs])?;
                    left.retain(|name| !names.iter().any(|it| it == name));
                    let scaling = self.scaling.factor(&module, rank)?;
                    own.push(Factors { names, first_row, rank, scaling });
                }
                first_row += rows;
            }
            all.push(own);
        }
        match left.first() {
            Some(name) => {
                Err(format!("it has the tensor {name:?}, which the model has no place for"))
            }
            None => Ok(all),
        }
    }

    /// The rank of two matrices whose product has this shape.
    fn rank(&self, names: &[String; 2], [rows, inputs]: [usize; 2]) -> Result<usize, String> {
        let rank = self.file.shape(&names[0]).and_then(<[_]>::first).map_or(1, |&it| it.max(1));
        for (name, wanted) in names.iter().zip([[rank, inputs], [rows, rank]]) {
            match self.file.shape(name) {
                None => return Err(format!("it lacks the tensor {name:?}")),
                Some(shape) if shape != wanted => {
                    return Err(format!(
                        "the tensor {name:?} has the shape {shape:?}, and the model needs {wanted:?}; \
                         it may be for another model"
                    ));
                }
                _ if !self.file.dtype(name).is_some_and(DType::is_floating_point) => {
                    return Err(format!("the tensor {name:?} holds no floats"));
                }
                _ => {}
            }
        }
        Ok(rank)
    }
}

impl Adapters {
    /// Checks every adapter, and then uploads them to the default device as `dtype`.
    pub(crate) fn new(network: &Network, all: &[(String, Adapter)], dtype: DType) -> Result<Self> {
        let names: Vec<_> = all.iter().map(|(name, _)| name.clone()).collect();
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
            return Err(Error::request(format!("two adapters have the name {name:?}")));
        }
        let factors = all.iter().map(|(_, adapter)| {
            adapter.factors(network).map_err(|reason| Error::model(&adapter.name, reason))
        });
        let (factors, mut stacks) = (factors.collect::<Result<Vec<_>>>()?, HashMap::new());
        for (at, modules) in network.modules.iter().enumerate() {
            let own: Vec<_> =
                all.iter().zip(&factors).map(|(it, of)| (&it.1, &of[at][..])).collect();
            if own.iter().any(|(_, factors)| !factors.is_empty()) {
                stacks.insert(modules.weight, Stack::new(modules, &own, dtype)?);
            }
        }
        Ok(Self { names, stacks })
    }
}

impl Stack {
    fn new(modules: &Modules, all: &[(&Adapter, &[Factors])], dtype: DType) -> torch::Result<Self> {
        let rows = modules.parts.iter().map(|part| part.1).sum();
        let ranks = all.iter().map(|(_, own)| own.iter().map(|it| it.rank).sum::<usize>());
        // Every adapter then starts where vector loads can, and so all share their kernels.
        let rank = ranks.max().unwrap_or(0).next_multiple_of(8);

        let mut down = zeros(&[all.len() * rank, modules.inputs], dtype)?;
        let mut up = zeros(&[all.len() * rows, rank], dtype)?;
        for (at, (adapter, own)) in all.iter().enumerate() {
            let mut done = 0;
            for Factors { names, first_row, rank: own_rank, scaling } in *own {
                let (a, b) = (adapter.file.load(&names[0])?, adapter.file.load(&names[1])?);
                let places = (*first_row..first_row + b.size(0))
                    .map(|row| (at * rows + modules.pairing.place(row)) as i32);
                let places: Vec<_> = places.collect();
                try_scope!({
                    down.assign_at(0, at * rank + done, lift!(a).to_dtype(dtype));
                    let b = (lift!(b).to_dtype(DType::F32) * *scaling).to_dtype(dtype);
                    let b = b.pad(&[done, rank - done - own_rank], 0.0);
                    up.assign(lift!(up).index_copy(0, torch::tensor(&places, [places.len()]), b));
                })?;
                done += own_rank;
            }
        }
        try_scope!({
            let down = escape!(lift!(down).unflatten(0, [all.len(), rank]));
            Self { down, up: escape!(lift!(up).unflatten(0, [all.len(), rows])) }
        })
    }
}

impl<'s> Adapted<'_, 's> {
    /// What is added to the product of `x` and a projection's `weight`, as `F32`.
    pub(crate) fn change(self, x: Temp<'s>, weight: Id) -> Option<Temp<'s>> {
        let Stack { down, up } = self.adapters.stacks.get(&weight)?;
        let times = |x: Temp<'s>, stack: &Tensor| {
            let stack = x.scope().lift(stack);
            match self.choice {
                Choice::All(adapter) => x.linear(stack.select(0, adapter).to_dtype(DType::F32)),
                // A sum reads through its gather, so that no seat's matrix is copied.
                Choice::Each(adapters) => {
                    let own = stack.index_select_or_zero(0, adapters).to_dtype(DType::F32);
                    (own * x.unsqueeze(1)).sum_dim(2, false)
                }
            }
        };
        Some(times(times(x.to_dtype(DType::F32), down), up))
    }
}
