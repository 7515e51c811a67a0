//! The traits of layers and models, and the plain types that a model may hold.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use crate::{DType, Param, Quantized, Temp, Tensor, escape, f16, lift};

/// Anything that holds [`Param`]s under names. Derive it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a module",
    note = "derive `Module` for it, or mark the field `#[module(skip)]`; a tensor that should be saved goes in `Param::buffer`"
)]
pub trait Module {
    /// Calls `visitor` with each parameter and buffer, and its name under `path`.
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param));

    /// Applies `setting` to this module, which is named `path`, and to all those inside it.
    fn configure(&mut self, path: &str, setting: Setting) {
        let _ = (path, setting);
    }

    /// Every parameter and buffer by name. A tied one is there under each of its names.
    fn state_dict(&self) -> Vec<(String, Param)> {
        let mut state = Vec::new();
        self.visit("", &mut |name, param| state.push((name.to_owned(), param.clone())));
        state
    }

    /// Copies the values of a [`state_dict`](Self::state_dict) into this module, on the GPU, converting
    /// them to its dtypes. A value that is too large for halves raises a [fault](crate::Fault). Files are loaded by a `Checkpoint`.
    ///
    /// # Panics
    /// If the names or shapes differ, before anything is changed. The message lists them all.
    #[track_caller]
    fn load_state_dict(&self, state: &[(String, Param)]) {
        let own: BTreeMap<String, Param> = self.state_dict().into_iter().collect();
        let given: BTreeMap<&String, &Param> = state.iter().map(|(name, it)| (name, it)).collect();
        let misfits = own.iter().filter_map(|(name, param)| match given.get(name) {
            None => Some(format!("\n  {name:?} is missing")),
            Some(value) => (value.shape() != param.shape()).then(|| {
                format!("\n  {name:?} is {}, and {} in the module", value.shape(), param.shape())
            }),
        });
        let extra = given.keys().filter(|name| !own.contains_key(**name));
        let problems: String =
            misfits.chain(extra.map(|name| format!("\n  {name:?} is not in the module"))).collect();
        assert!(problems.is_empty(), "load_state_dict: it does not fit the module:{problems}");

        // All are read before any is written, since the two may share parameters.
        let values: Vec<_> =
            crate::no_grad(|| own.keys().map(|name| given[name].tensor()).collect());
        let Some(first) = values.first() else { return };
        crate::scope!(crate = crate, device = first.device(), {
            for (param, value) in own.values().zip(&values) {
                match (value.dtype(), param.dtype()) {
                    (DType::F32, DType::F16) => param.assign(checked_for_halves(lift!(value))),
                    _ => param.assign(value),
                }
            }
        });
    }

    /// The parameters, without buffers. A tied one is there once, under its first name.
    fn named_parameters(&self) -> Vec<(String, Param)> {
        // A `Param` is hashed by its identity, which never changes.
        #[allow(clippy::mutable_key_type)]
        let mut seen = HashSet::new();
        self.state_dict()
            .into_iter()
            .filter(|(_, param)| !param.is_buffer() && seen.insert(param.clone()))
            .collect()
    }

    /// [`named_parameters`](Self::named_parameters) without the names.
    fn parameters(&self) -> Vec<Param> {
        self.named_parameters().into_iter().map(|(_, param)| param).collect()
    }

    /// Converts each float parameter and buffer to `F16`, in place. Running statistics, the scales of blocks and
    /// whatever else [keeps its dtype](Param::keep_dtype) stay as they are. So do a tensor with a value that would
    /// become infinite, and a buffer that would become all zeros. To find those it waits for the GPU. A browser
    /// cannot wait, so there a value that is too large raises a [fault](crate::Fault).
    #[track_caller]
    fn half(&self) {
        let mut state = self.state_dict();
        state.retain(|(_, param)| {
            param.dtype() == DType::F32 && !param.keeps_dtype() && may_become_halves(param)
        });
        convert(state, DType::F16);
    }

    /// Converts each float parameter and buffer to `F32`, in place.
    #[track_caller]
    fn float(&self) {
        convert(self.state_dict(), DType::F32);
    }

    /// Turns dropout and batch statistics on, which is how a module starts.
    fn train(&mut self) {
        self.configure("", Setting::Training(true));
    }

    /// Turns dropout off, and makes batch norms use their running statistics.
    fn eval(&mut self) {
        self.configure("", Setting::Training(false));
    }

    /// Makes profiles call each layer by its path, such as `blocks.0.attention`, and not by its type.
    fn name_layers(&mut self) {
        self.configure("", Setting::Names);
    }
}

#[track_caller]
fn checked_for_halves(values: Temp<'_>) -> Temp<'_> {
    // From here on a value rounds to infinity.
    let is_too_large = values.isfinite() & values.abs().ge(65520.0);
    values.fault_where(is_too_large, values, "a value is too large for f16")
}

fn may_become_halves(param: &Param) -> bool {
    let values: Tensor = crate::no_grad(|| param.tensor());
    if values.numel() == 0 {
        return true;
    }
    let largest = crate::scope!(crate = crate, device = values.device(), {
        escape!(lift!(values).isfinite().where_cond(lift!(values).abs(), 0).max())
    });
    let Ok(largest) = largest.try_item::<f32>() else {
        crate::scope!(crate = crate, device = values.device(), {
            param.assign(checked_for_halves(lift!(values)));
        });
        return true;
    };
    // A bias that has all but vanished is common, and as `F32` it would widen its layer's results.
    let rounded = f16::from_f32(largest);
    rounded.is_finite() && !(param.is_buffer() && largest > 0.0 && rounded == f16::ZERO)
}

#[track_caller]
fn convert(state: Vec<(String, Param)>, dtype: DType) {
    for (_, param) in state.iter().filter(|(_, param)| param.dtype().is_floating_point()) {
        param.set_dtype(dtype);
    }
}

/// A module with one input and one output.
pub trait Forward: Module {
    /// Records the layer's ops.
    // The compiler shows this signature, with its comment, to whoever passes a `Tensor`.
    #[track_caller]
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s>; // With a `Tensor`: scope!(<x> { escape!(layer.forward(x)) })
}

/// What [`Module::configure`] hands down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// Whether the module is being trained.
    Training(bool),
    /// Each layer takes its path as its name.
    Names,
}

/// The name of a child of the module `path`.
pub fn child(path: &str, name: &str) -> String {
    if path.is_empty() || name.is_empty() {
        format!("{path}{name}")
    } else {
        format!("{path}.{name}")
    }
}

/// A field through which a module learns of [`Module::train`] and [`Module::eval`]. A capture that has asked it
/// replays only in the mode that it had then.
pub struct Mode {
    /// 1 in training, and otherwise 0.
    training: crate::Setting,
}

impl Mode {
    fn starting_at(training: f64) -> Self {
        Self { training: crate::Setting::new("a layer's mode, `train()` or `eval()`,", training) }
    }

    /// Whether the module is being trained.
    pub fn is_training(&self) -> bool {
        self.training.get() == 1.0
    }
}

impl Default for Mode {
    fn default() -> Self {
        Self::starting_at(1.0)
    }
}

/// A clone of a module changes its mode apart from the original.
impl Clone for Mode {
    fn clone(&self) -> Self {
        Self::starting_at(self.training.get())
    }
}

impl fmt::Debug for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mode").field("is_training", &(self.training.peek() == 1.0)).finish()
    }
}

impl Module for Mode {
    fn visit(&self, _: &str, _: &mut dyn FnMut(&str, &Param)) {}

    fn configure(&mut self, _: &str, setting: Setting) {
        if let Setting::Training(training) = setting {
            self.training.set(training.into());
        }
    }
}

/// A field through which a module learns its name from [`Module::name_layers`]. Open its span with
/// `profile_span!("{}", self.name)`.
#[derive(Clone, Debug)]
pub struct LayerName(String);

impl LayerName {
    /// The name until the module is given its path.
    pub fn new(name: impl Into<String>) -> Self {
        Self(name.into())
    }
}

impl fmt::Display for LayerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Module for LayerName {
    fn visit(&self, _: &str, _: &mut dyn FnMut(&str, &Param)) {}

    fn configure(&mut self, path: &str, setting: Setting) {
        if let (Setting::Names, Some((owner, _field))) = (setting, path.rsplit_once('.')) {
            owner.clone_into(&mut self.0);
        }
    }
}

impl Module for Param {
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
        visitor(path, self);
    }
}

impl Module for Quantized {
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
        self.buffers().for_each(|(name, buffer)| visitor(&child(path, &name), buffer));
    }
}

macro_rules! containers {
    ($([$($generics:tt)*] $container:ty, |$this:ident, $iter:ident| $children:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Module for $container {
            fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
                let ($this, $iter) = (self, <&Self>::into_iter);
                $children.for_each(|(name, module)| module.visit(&child(path, &name.to_string()), visitor));
            }

            fn configure(&mut self, path: &str, setting: Setting) {
                let ($this, $iter) = (self, <&mut Self>::into_iter);
                $children.for_each(|(name, module)| module.configure(&child(path, &name.to_string()), setting));
            }
        }
    )*};
}

containers! {
    [M: Module] [M], |all, iter| iter(all).enumerate();
    [M: Module] Vec<M>, |all, iter| iter(all).enumerate();
    [M: Module, const N: usize] [M; N], |all, iter| iter(all).enumerate();
    [M: Module] Option<M>, |one, iter| iter(one).map(|module| ("", module));
    [M: Module, K: fmt::Display] BTreeMap<K, M>, |all, iter| iter(all);
}

#[diagnostic::do_not_recommend]
impl<M: Module + ?Sized> Module for Box<M> {
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
        M::visit(self, path, visitor);
    }

    fn configure(&mut self, path: &str, setting: Setting) {
        M::configure(self, path, setting);
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl Module for $type {
            fn visit(&self, _: &str, _: &mut dyn FnMut(&str, &Param)) {}
        }
    )*};
}

plain!(bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64, String, &str);
plain!(crate::Conv3, crate::Interpolation, crate::Stft, crate::Window3);
plain!(crate::Conv, crate::DType, crate::Reduction, crate::Shape, crate::Window);
