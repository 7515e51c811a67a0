//! A model on its way to the GPU.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use torch::{Device, Read, escape, try_scope, weights};

use crate::model::Loaded;
use crate::network::Network;
use crate::requests::Request;
use crate::source::{Source, Weights};
use crate::{Error, Model, Precision, Result};

/// A model on its way to the device that was the default when it started.
#[must_use]
pub struct Loading {
    model: Loaded,
    file: Weights,
    /// One for each weight.
    requests: Vec<Request>,
    current: Option<weights::Loading>,
}

/// Notices when an encoder that weights were loaded into is dropped. Each call reads a number through the same one.
#[derive(Default)]
pub(crate) struct Receipts {
    /// Each with the number of weights that were whole before its call.
    awaited: Vec<(Read<i32>, usize)>,
    /// The first weight that has lost a part.
    lost: Option<usize>,
}

impl Receipts {
    pub(crate) fn ask(&mut self, whole: usize) -> torch::Result<()> {
        self.awaited.push((try_scope!({ escape!(torch::arange(1)) })?.read(), whole));
        Ok(())
    }

    pub(crate) fn first_lost(&mut self) -> Option<usize> {
        self.awaited.retain_mut(|(read, whole)| {
            let outcome = read.try_take();
            if let Some(Err(_)) = outcome {
                self.lost = self.lost.into_iter().chain([*whole]).min();
            }
            outcome.is_none()
        });
        self.lost
    }
}

impl Loading {
    pub(crate) fn new(source: Source, precision: Precision) -> Result<Self> {
        let Source { name, config, weights, text, mut end_tokens, suppressed, sampling } = source;
        let (network, requests) = Network::plan(config, &weights, precision, suppressed)
            .map_err(|why| Error::model(&name, why))?;
        end_tokens.extend(text.iter().flat_map(|text| &text.end_tokens));
        end_tokens.retain(|&id| (id as usize) < network.vocabulary);
        let (device, in_f32) = (Device::current()?, Mutex::new(precision.in_f32()));
        let receipts = Mutex::default();
        let model = Loaded {
            name,
            device,
            precision,
            network,
            text,
            end_tokens,
            sampling,
            in_f32,
            receipts,
        };
        Ok(Self { model, file: weights, requests, current: None })
    }

    /// Loads about this many `bytes` of the file, and says whether that was the last. It does not wait for the GPU.
    /// What it has put in an encoder that is then dropped is loaded again.
    pub fn advance(&mut self, bytes: usize) -> Result<bool> {
        let (file, mut left) = (self.file.file(), bytes.max(1));
        let Loaded { device, network: Network { weights, .. }, receipts, .. } = &mut self.model;
        let receipts = receipts.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(first) = receipts.first_lost() {
            weights.truncate(first);
            receipts.awaited.retain(|&(_, whole)| whole < first);
            (self.current, receipts.lost) = (None, None);
        }
        device.with(|| {
            receipts.ask(weights.len())?;
            while let Some(request) = self.requests.get(weights.len()).filter(|_| left > 0) {
                let current = match &mut self.current {
                    Some(current) => current,
                    none => none.insert(request.start(file)?),
                };
                left = left.saturating_sub(current.advance(file, left)?);
                if let Some(done) = self.current.take_if(|it| it.is_done()) {
                    weights.push(done.finish(file)?);
                }
            }
            Ok(weights.len() == self.requests.len())
        })
    }

    /// The share of its weights that are there, from 0 to 1.
    pub fn progress(&self) -> f32 {
        self.model.network.weights.len() as f32 / self.requests.len() as f32
    }

    /// Loads what is left.
    pub fn finish(mut self) -> Result<Model> {
        self.advance(usize::MAX)?;
        self.model.device.clone().with(|| self.model.network.finish())?;
        Ok(Model(Arc::new(self.model), Arc::default()))
    }
}

impl fmt::Debug for Loading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loading").field("progress", &self.progress()).finish_non_exhaustive()
    }
}
