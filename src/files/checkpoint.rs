//! A model's state in a safetensors file, under PyTorch's names, with what it takes to resume training.
//!
//! ```
//! use torch::checkpoint::Checkpoint;
//! use torch::prelude::*;
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let path = directory.path().join("run.safetensors");
//! let model = nn::Linear::new(4, 2);
//! let adam = optim::Adam::new(&model, 1e-3);
//! Checkpoint::new(&model).optimizer(&adam).note("step", 100).save(&path)?;
//!
//! let notes = Checkpoint::new(&model).optimizer(&adam).load(&path)?;
//! assert_eq!(notes["step"], "100");
//! # Ok::<(), torch::Error>(())
//! ```

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt::{self, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;

use super::safetensors::{self, SafeTensors};
use crate::nn::Module;
use crate::nn::module::child;
use crate::optim::{GradScaler, MASTER_WEIGHT, Optimizer};
use crate::{Device, Error, Param, Result, Tensor, try_scope};

/// The version of our own keys and names. A file without one is plain weights.
const VERSION: u32 = 1;
const VERSION_KEY: &str = "torch-scope.version";
const RNG_KEY: &str = "torch-scope.rng";
const NOTE_PREFIX: &str = "note.";
/// The optimiser's tensors are named under this.
const OPTIMIZER: &str = "optimizer";

/// What to save or load.
#[derive(Debug)]
#[must_use = "a checkpoint does nothing until it is saved or loaded"]
pub struct Checkpoint {
    state: Vec<(String, Param)>,
    /// The name that the optimiser's `F32` weight for each of its parameters has, if that is halves.
    masters: BTreeMap<String, Param>,
    resumes: bool,
    ignores_extra: bool,
    notes: BTreeMap<String, String>,
    /// In the order that they apply.
    renames: Vec<Rename>,
}

struct Rename(Box<dyn Fn(&str) -> String + Send + Sync + RefUnwindSafe + UnwindSafe>);

impl fmt::Debug for Rename {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Rename")
    }
}

impl Checkpoint {
    /// The parameters and buffers of `model`.
    pub fn new(model: &(impl Module + ?Sized)) -> Self {
        Self {
            state: model.state_dict(),
            masters: BTreeMap::new(),
            resumes: false,
            ignores_extra: false,
            notes: BTreeMap::new(),
            renames: Vec::new(),
        }
    }

    /// Adds the optimiser's state, and that of the device's random numbers, so that a resumed run
    /// goes on as an unbroken one would. Settings such as the learning rate stay with the program.
    pub fn optimizer(mut self, optimizer: &(impl Optimizer + ?Sized)) -> Self {
        optimizer
            .visit(OPTIMIZER, &mut |name, param| self.state.push((name.to_owned(), param.clone())));
        for (name, param) in optimizer.params() {
            self.masters.insert(child(&child(OPTIMIZER, name), MASTER_WEIGHT), param.clone());
        }
        Self { resumes: true, ..self }
    }

    /// Adds text of your own, which [`load`](Self::load) gives back.
    pub fn note(mut self, key: impl Into<String>, value: impl Display) -> Self {
        self.notes.insert(key.into(), value.to_string());
        self
    }

    /// Lets the file hold tensors that the model does not have.
    pub fn ignore_extra(self) -> Self {
        Self { ignores_extra: true, ..self }
    }

    /// Adds a loss scaler's state.
    pub fn scaler(mut self, scaler: &GradScaler) -> Self {
        let path = format!("{OPTIMIZER}.scaler");
        scaler.visit(&path, &mut |name, param| self.state.push((name.to_owned(), param.clone())));
        self
    }

    /// Changes the file's names into the model's as it loads, as in `|name| name.replace("module.", "")`.
    /// Several apply in turn. Saving uses the model's names.
    pub fn rename(
        mut self,
        rename: impl Fn(&str) -> String + Send + Sync + RefUnwindSafe + UnwindSafe + 'static,
    ) -> Self {
        self.renames.push(Rename(Box::new(rename)));
        self
    }

    /// Blocks, and replaces the file only once the new one is whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut metadata: BTreeMap<_, _> = self
            .notes
            .iter()
            .map(|(key, value)| (format!("{NOTE_PREFIX}{key}"), value.clone()))
            .collect();
        metadata.insert(VERSION_KEY.to_owned(), VERSION.to_string());
        if self.resumes {
            metadata.insert(RNG_KEY.to_owned(), self.device()?.get_rng_state().to_string());
        }
        safetensors::write(
            path.as_ref(),
            self.state.iter().map(|(name, param)| (name.clone(), param.tensor())).collect(),
            metadata,
        )
    }

    /// Loads whatever [`SafeTensors::open`] takes, converting to the model's dtypes, and gives the
    /// file's notes. Tied weights need to be there under one of their names.
    ///
    /// If anything is wrong, one error lists it all and the model is left as it was. To make that
    /// so, the new values are all on the GPU before the old ones go.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        self.load_from(&SafeTensors::open(path)?)
    }

    /// Like [`load`](Self::load), from weights that are open already, or
    /// [in memory](SafeTensors::from_bytes).
    pub fn load_from(&self, file: &SafeTensors) -> Result<BTreeMap<String, String>> {
        let (path, device) = (&file.path, self.device()?);
        let metadata = file.metadata();
        if let Some(version) = metadata
            .get(VERSION_KEY)
            .filter(|version| !version.parse().is_ok_and(|version: u32| version <= VERSION))
        {
            return Err(Error::file(
                path,
                format!(
                    "it is a checkpoint of version {version}, and this torch-scope reads up to {VERSION}; upgrade it"
                ),
            ));
        }
        let rng = metadata.get(RNG_KEY).filter(|_| self.resumes).map(|state| state.parse());
        let rng = rng
            .transpose()
            .map_err(|_| Error::file(path, format!("its `{RNG_KEY}` is not a number")))?;
        let sources = self
            .sources(file, metadata.contains_key(VERSION_KEY))
            .map_err(|problems| Error::file(path, problems))?;

        let values = device.with(|| {
            sources.iter().map(|(name, _)| file.load(name)).collect::<Result<Vec<Tensor>>>()
        })?;
        try_scope!(device = device, crate = crate, {
            sources.iter().zip(values).for_each(|((_, param), value)| param.assign(value))
        })?;
        rng.into_iter().for_each(|state| device.manual_seed(state));
        Ok(metadata
            .into_iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(NOTE_PREFIX)?.to_owned(), value)))
            .collect())
    }

    fn device(&self) -> Result<Device> {
        self.state.first().map_or_else(Device::current, |(_, param)| Ok(param.tensor().device()))
    }

    /// Lets a run resume in another dtype. Where only the file has an `F32` weight beside a parameter, the parameter
    /// is loaded from that. Where only the optimiser has one, it is loaded from the parameter.
    #[allow(clippy::mutable_key_type, reason = "a `Param` is hashed by its address")]
    fn match_masters(&self, stored: &mut BTreeMap<String, &str>, known: &BTreeSet<&str>) {
        let mut names = HashMap::<_, Vec<_>>::new();
        for (name, param) in self.state.iter().filter(|(name, _)| stored.contains_key(name)) {
            names.entry(param).or_default().push(name);
        }
        for (master, param) in &self.masters {
            let names = names.get(param).map_or(&[][..], Vec::as_slice);
            if !known.contains(master.as_str()) {
                let Some(exact) = stored.remove(master) else { continue };
                stored.extend(names.iter().map(|&name| (name.clone(), exact)));
            } else if let Some(&name) = names.first() {
                let own = stored[name];
                stored.entry(master.clone()).or_insert(own);
            }
        }
    }

    /// The name in `file` of each parameter, or every way in which the file does not fit.
    #[allow(clippy::mutable_key_type, reason = "a `Param` is hashed by its address")]
    fn sources<'f>(
        &self,
        file: &'f SafeTensors,
        is_ours: bool,
    ) -> Result<Vec<(&'f str, &Param)>, String> {
        let (mut sources, mut problems): (Vec<(&str, &Param)>, _) = (Vec::new(), String::new());
        let mut problem =
            |name: &str, text: &dyn Display| problems += &format!("\n  {name:?} {text}");
        let known: BTreeSet<&str> = self.state.iter().map(|(name, _)| name.as_str()).collect();
        // The file's name for each of the model's.
        let mut stored = BTreeMap::new();
        for name in file.names() {
            let renamed = self.renames.iter().fold(name.to_owned(), |name, rename| rename.0(&name));
            let is_wanted = known.contains(&*renamed);
            if let Some(other) = stored.insert(renamed, name).filter(|_| is_wanted) {
                problem(name, &format_args!("is renamed to the same as {other:?}"));
            }
        }
        self.match_masters(&mut stored, &known);
        // Tied parameters are equal, so one name serves for all of theirs.
        let there = self.state.iter().filter(|(name, _)| stored.contains_key(name));
        let there: HashSet<&Param> = there.map(|(_, param)| param).collect();
        let mut unloaded = there.clone();
        for (name, param) in &self.state {
            let Some(&name) = stored.get(name) else {
                if !there.contains(param) {
                    problem(name, &"is missing");
                }
                continue;
            };
            match (file.shape(name), file.dtype(name)) {
                (Some(shape), _) if param.shape() != shape => problem(
                    name,
                    &format_args!("is {shape:?} in the file and {} in the model", param.shape()),
                ),
                (_, None) => problem(name, &"is stored as a type that is not supported"),
                (_, Some(dtype))
                    if dtype.is_floating_point() != param.dtype().is_floating_point() =>
                {
                    problem(
                        name,
                        &format_args!("is {dtype} in the file and {} in the model", param.dtype()),
                    );
                }
                _ => match file.first_misfit(name, param.dtype()) {
                    Some(value) => problem(
                        name,
                        &format_args!(
                            "holds {value:?}, which the model's {} cannot",
                            param.dtype()
                        ),
                    ),
                    None => sources.extend(unloaded.take(param).map(|param| (name, param))),
                },
            }
        }
        let unwanted_state = |name: &str| {
            is_ours
                && !self.resumes
                && name.strip_prefix(OPTIMIZER).is_some_and(|rest| rest.starts_with('.'))
        };
        let extra = stored
            .keys()
            .map(String::as_str)
            .filter(|name| !self.ignores_extra && !known.contains(name) && !unwanted_state(name));
        extra.for_each(|name| problem(name, &"is not in the model; `ignore_extra` allows that"));
        if problems.is_empty() {
            Ok(sources)
        } else {
            Err(format!("it does not fit the model:{problems}"))
        }
    }
}
