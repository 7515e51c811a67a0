//! What a run gives.

use std::ops::Index;
use std::sync::Arc;

use torch::{Escape, Tensor};

use crate::Port;

/// A model's results, in the order of [`Model::outputs`]. Index it by name or by position.
#[derive(Clone, Debug)]
pub struct Outputs<T = Tensor> {
    pub(crate) ports: Arc<[Port]>,
    pub(crate) values: Vec<T>,
}

impl<T> Outputs<T> {
    /// The output of this name.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter().find(|&(known, _)| known == name).map(|(_, value)| value)
    }

    /// Each output, with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.ports.iter().map(|port| port.name.as_str()).zip(&self.values)
    }
}

impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, name: &str) -> &T {
        match self.get(name) {
            Some(value) => value,
            None => panic!("there is no output {name:?} among {:?}", names(&self.ports)),
        }
    }
}

impl<T> Index<usize> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, at: usize) -> &T {
        &self.values[at]
    }
}

impl<T> IntoIterator for Outputs<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.into_iter()
    }
}

impl<T: Escape> Escape for Outputs<T> {
    type Owned = Outputs<T::Owned>;

    fn escape(self) -> Self::Owned {
        Outputs { ports: self.ports, values: self.values.escape() }
    }
}

pub(crate) fn names(ports: &[Port]) -> Vec<&str> {
    ports.iter().map(|port| port.name.as_str()).collect()
}
