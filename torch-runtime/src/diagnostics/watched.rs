//! The latest values of each watched tensor.

use std::panic::Location;
use std::sync::Arc;

use torch_shaders::DType;

use crate::error::Fault;
use crate::shape::Shape;

/// The most names that are kept. A new one then takes the place of the one that has been quiet longest.
const MAX_NAMES: usize = 256;

/// The values that last arrived from a [`watch`](crate::Temp::watch).
#[derive(Clone)]
#[non_exhaustive]
pub struct Watched {
    /// The name that it was given.
    pub name: Arc<str>,
    /// Where `watch` was called.
    pub location: &'static Location<'static>,
    /// The tensor's shape.
    pub shape: Shape,
    /// The shape of its [`values`](Self::values). That is smaller if the tensor has over 2²⁰ elements: its longest dimensions
    /// then keep every second position, or every fourth, and so on.
    pub sampled_shape: Shape,
    /// The tensor's dtype.
    pub dtype: DType,
    /// The fault that the values were computed through, which a read would have given in their place.
    pub fault: Option<Fault>,
    /// How many values of any name had arrived on its device before. It tells whether these are new.
    pub number: u64,
    pub(crate) bytes: Arc<[u8]>,
}

impl std::fmt::Debug for Watched {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, shape, dtype, fault, .. } = self;
        let mut fields = f.debug_struct("Watched");
        fields
            .field("name", name)
            .field("shape", shape)
            .field("dtype", dtype)
            .field("fault", fault);
        fields.finish_non_exhaustive()
    }
}

#[derive(Default)]
pub(crate) struct WatchList {
    /// In the order of their arrival.
    latest: Vec<Watched>,
}

impl WatchList {
    pub(crate) fn add(&mut self, watched: Watched) {
        let number = self.latest.last().map_or(0, |last| last.number + 1);
        self.latest.retain(|old| old.name != watched.name);
        if self.latest.len() == MAX_NAMES {
            self.latest.remove(0);
        }
        self.latest.push(Watched { number, ..watched });
    }

    pub(crate) fn by_name(&self) -> Vec<Watched> {
        let mut all = self.latest.clone();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }
}
