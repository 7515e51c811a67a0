//! What a run gives.

use std::ops::{Index, Range};
use std::sync::Arc;

use torch::{Escape, Tensor};

use crate::Port;

/// A model's results, in the order of [`Model::outputs`](crate::Model::outputs). Index it by name or by position.
#[derive(Clone, Debug)]
pub struct Outputs<T = Tensor> {
    pub(crate) ports: Arc<[Port]>,
    pub(crate) places: Arc<[Place]>,
    pub(crate) values: Vec<T>,
}

/// Where an output lies among a run's tensors.
#[derive(Clone, Debug)]
pub(crate) enum Place {
    Tensor(usize),
    Sequence(Range<usize>),
    /// It is the first `length` positions of a cache's buffer, and the tensor at `at` is empty.
    Cached {
        at: usize,
        length: usize,
    },
}

impl Place {
    fn end(&self) -> usize {
        match self {
            Self::Tensor(at) | Self::Cached { at, .. } => at + 1,
            Self::Sequence(items) => items.end,
        }
    }
}

impl<T> Outputs<T> {
    /// The output of this name, if it is one tensor.
    pub fn get(&self, name: &str) -> Option<&T> {
        match self.places[self.position(name)?] {
            Place::Tensor(at) | Place::Cached { at, .. } => Some(&self.values[at]),
            Place::Sequence(_) => None,
        }
    }

    /// The items of the output of this name, if it is a sequence.
    pub fn sequence(&self, name: &str) -> Option<&[T]> {
        match &self.places[self.position(name)?] {
            Place::Tensor(_) | Place::Cached { .. } => None,
            Place::Sequence(items) => Some(&self.values[items.clone()]),
        }
    }

    /// Each tensor, with its output's name. A sequence gives each of its items, as [`Model::run`](crate::Model::run)
    /// takes them.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        let port = |at| &self.ports[self.places.partition_point(|place| place.end() <= at)];
        self.values.iter().enumerate().map(move |(at, value)| (port(at).name.as_str(), value))
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.ports.iter().position(|port| port.name == name)
    }
}

impl<T: Clone> Outputs<T> {
    /// Those that `ports` names.
    pub(crate) fn only(&self, ports: Arc<[Port]>) -> Self {
        let mut values = Vec::new();
        let keep = |port: &Port| {
            let (first, items) = (values.len(), self.sequence(&port.name));
            values.extend(items.into_iter().flatten().chain(self.get(&port.name)).cloned());
            items.map_or(Place::Tensor(first), |_| Place::Sequence(first..values.len()))
        };
        Self { places: ports.iter().map(keep).collect(), ports, values }
    }
}

impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, name: &str) -> &T {
        match self.position(name) {
            Some(at) => &self[at],
            None => panic!("there is no output {name:?} among {:?}", names(&self.ports)),
        }
    }
}

impl<T> Index<usize> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, at: usize) -> &T {
        match self.places[at] {
            Place::Tensor(at) | Place::Cached { at, .. } => &self.values[at],
            Place::Sequence(_) => {
                panic!(
                    "the output {:?} is a sequence; ask for it with `sequence`",
                    self.ports[at].name
                )
            }
        }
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
        Outputs { ports: self.ports, places: self.places, values: self.values.escape() }
    }
}

pub(crate) fn names(ports: &[Port]) -> Vec<&str> {
    ports.iter().map(|port| port.name.as_str()).collect()
}
