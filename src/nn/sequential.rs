//! Layers one after another.

use std::fmt;

use super::module::child;
use super::{Forward, Func, Module, Setting};
use crate::{Param, Temp};

/// Runs its layers in order. They are named by position, as in PyTorch, unless they are given names.
///
/// ```
/// use torch::prelude::*;
///
/// let model = nn::Sequential::new().then(nn::Linear::new(4, 8)).then_fn(|x| x.relu()).named("head", nn::Linear::new(8, 2));
/// let mut x = torch::ones([3, 4]);
/// for (name, layer) in model.layers() {
///     x = scope!(<x> { escape!(layer.forward(x).detach()) });
///     println!("{name}: {}", x.shape());
/// }
/// assert_eq!(x.shape(), [3, 2]);
/// ```
#[derive(Default)]
pub struct Sequential {
    layers: Vec<(String, Box<dyn Forward + Send + Sync>)>,
}

impl Sequential {
    /// No layers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer, named by its position.
    #[must_use]
    #[track_caller]
    pub fn then(self, layer: impl Forward + Send + Sync + 'static) -> Self {
        let position = self.layers.len();
        self.named(position.to_string(), layer)
    }

    /// Adds a function as a layer, named by its position.
    #[must_use]
    #[track_caller]
    pub fn then_fn(
        self,
        function: impl for<'s> Fn(Temp<'s>) -> Temp<'s> + Send + Sync + 'static,
    ) -> Self {
        self.then(Func::new(function))
    }

    /// Adds a layer with a name.
    ///
    /// # Panics
    /// If a layer has that name already.
    #[must_use]
    #[track_caller]
    pub fn named(
        mut self,
        name: impl Into<String>,
        layer: impl Forward + Send + Sync + 'static,
    ) -> Self {
        let name = name.into();
        assert!(
            self.layers().all(|(known, _)| known != name),
            "there is already a layer named {name:?}"
        );
        self.layers.push((name, Box::new(layer)));
        self
    }

    /// Each layer with its name, in order.
    pub fn layers(&self) -> impl ExactSizeIterator<Item = (&str, &dyn Forward)> {
        self.layers.iter().map(|(name, layer)| (name.as_str(), &**layer as &dyn Forward))
    }
}

impl Module for Sequential {
    fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
        self.layers().for_each(|(name, layer)| layer.visit(&child(path, name), visitor));
    }

    fn configure(&mut self, path: &str, setting: Setting) {
        self.layers
            .iter_mut()
            .for_each(|(name, layer)| layer.configure(&child(path, name), setting));
    }
}

impl Forward for Sequential {
    fn forward<'s>(&self, mut x: Temp<'s>) -> Temp<'s> {
        for (_, layer) in self.layers() {
            x = layer.forward(x);
        }
        x
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sequential")
            .field(&self.layers().map(|(name, _)| name).collect::<Vec<_>>())
            .finish()
    }
}
