//! Sequences and optional values. They exist only while a graph is lowered: the GPU sees their tensors.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Builder, Id, Source, Value};
use crate::ElementType::F32;

/// A list of tensors. Lists that grow from one another share their items, so a loop that appends takes linear time.
#[derive(Clone)]
pub(crate) struct Sequence {
    /// The first `len` of these are its own.
    shared: Arc<Mutex<Vec<Id>>>,
    len: usize,
    /// The value that `shared` was made for.
    pub(crate) origin: Id,
}

impl Sequence {
    fn shared(&self) -> MutexGuard<'_, Vec<Id>> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The item at a position under its length.
    pub(crate) fn item(&self, at: usize) -> Id {
        self.shared()[at]
    }

    pub(crate) fn items_from(&self, first: usize) -> Vec<Id> {
        self.shared()[first.min(self.len)..self.len].to_vec()
    }
}

impl Builder {
    pub(crate) fn sequence(&self, items: Vec<Id>) -> Value<'_> {
        // Sixteen items take the memory of a value, and count as one toward the limit.
        (0..items.len() / 16).for_each(|_| _ = self.absent());
        let (len, origin) = (items.len(), self.slots.borrow().len());
        self.add(F32, &[], |_| {
            Source::Sequence(Sequence { shared: Arc::new(items.into()), len, origin })
        })
    }

    pub(crate) fn appended(&self, sequence: &Sequence, item: Value) -> Value<'_> {
        let mut shared = sequence.shared();
        if shared.len() != sequence.len {
            return self.sequence([&shared[..sequence.len], &[item.id]].concat());
        }
        shared.push(item.id);
        self.add(F32, &[], |_| Source::Sequence(Sequence { len: shared.len(), ..sequence.clone() }))
    }

    /// An optional value that is not there. One that is there is the value itself.
    pub(crate) fn absent(&self) -> Value<'_> {
        self.add(F32, &[], |_| Source::Absent)
    }
}

impl Value<'_> {
    pub(crate) fn sequence(self) -> Result<Sequence, String> {
        self.slot(|slot| match &slot.source {
            Source::Sequence(sequence) => Ok(sequence.clone()),
            _ => Err("it takes a sequence".to_owned()),
        })
    }

    pub(crate) fn is_absent(self) -> bool {
        self.slot(|slot| matches!(slot.source, Source::Absent))
    }

    pub(crate) fn is_tensor(self) -> bool {
        self.slot(|slot| !matches!(slot.source, Source::Sequence(_) | Source::Absent))
    }
}
