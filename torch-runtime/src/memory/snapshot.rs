//! Which tensors are alive, and which lines made them.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::Hash;
use std::ops::Sub;
use std::panic::Location;

use rustc_hash::FxHashMap;
use torch_shaders::DType;

use crate::error::Bytes;
use crate::shape::Shape;
use crate::util::table;

/// One owned value.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LiveTensor {
    /// Its shape.
    pub shape: Shape,
    /// Its dtype.
    pub dtype: DType,
    /// Its exact size.
    pub bytes: u64,
    /// The line that made, escaped or last assigned it.
    pub location: &'static Location<'static>,
}

/// A device's live tensors, each under a number that is never reused.
#[derive(Default)]
pub(crate) struct Census {
    live: FxHashMap<u64, LiveTensor>,
    made: u64,
    bytes: u64,
}

impl Census {
    pub(crate) fn add(&mut self, tensor: LiveTensor) -> u64 {
        self.made += 1;
        self.bytes = self.bytes.wrapping_add(tensor.bytes);
        self.live.insert(self.made, tensor);
        self.made
    }

    pub(crate) fn remove(&mut self, number: u64) {
        self.bytes =
            self.bytes.wrapping_sub(self.live.remove(&number).map_or(0, |tensor| tensor.bytes));
    }

    /// The number of tensors, and of their bytes.
    pub(super) fn totals(&self) -> (u64, u64) {
        (self.live.len() as u64, self.bytes)
    }

    pub(crate) fn snapshot(&self) -> MemorySnapshot {
        let mut tensors: Vec<_> =
            self.live.iter().map(|(&number, tensor)| (number, tensor.clone())).collect();
        tensors.sort_unstable_by_key(|&(number, _)| number);
        MemorySnapshot(tensors)
    }
}

/// The tensors that were alive at one moment, from [`memory_snapshot`](crate::memory_snapshot).
///
/// `&later - &earlier` is what has piled up between two: the new tensors, less one for each of the same
/// shape and dtype that has gone. It prints as a table by line, the largest first.
#[derive(Clone, Debug)]
pub struct MemorySnapshot(Vec<(u64, LiveTensor)>);

impl MemorySnapshot {
    /// The tensors, the oldest first.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &LiveTensor> {
        self.0.iter().map(|(_, tensor)| tensor)
    }

    /// Their total size.
    pub fn bytes(&self) -> u64 {
        self.tensors().fold(0, |sum, tensor| sum.saturating_add(tensor.bytes))
    }
}

/// Removes from both lists as many of each key as both have.
fn cancel<T, K: Hash + Eq>(lists: &mut [Vec<T>; 2], key: impl Fn(&T) -> K) {
    let mut counts: FxHashMap<K, [usize; 2]> = FxHashMap::default();
    for (side, list) in lists.iter().enumerate() {
        list.iter().for_each(|item| counts.entry(key(item)).or_default()[1 - side] += 1);
    }
    for (side, list) in lists.iter_mut().enumerate() {
        list.retain(|item| {
            let others = &mut counts.entry(key(item)).or_default()[side];
            std::mem::replace(others, others.saturating_sub(1)) == 0
        });
    }
}

impl Sub for &MemorySnapshot {
    type Output = MemorySnapshot;

    fn sub(self, earlier: Self) -> MemorySnapshot {
        let mut lists = [self.0.clone(), earlier.0.clone()];
        cancel(&mut lists, |&(number, _)| number);
        cancel(&mut lists, |(_, tensor)| (tensor.shape.to_vec(), tensor.dtype, tensor.location));
        cancel(&mut lists, |(_, tensor)| (tensor.shape.to_vec(), tensor.dtype));
        let [new, _] = lists;
        MemorySnapshot(new)
    }
}

impl Sub for MemorySnapshot {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        &self - &earlier
    }
}

impl fmt::Display for MemorySnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines: BTreeMap<_, Vec<&LiveTensor>> = BTreeMap::new();
        self.tensors().for_each(|tensor| {
            lines.entry((tensor.location.file(), tensor.location.line())).or_default().push(tensor)
        });
        let mut rows: Vec<_> = lines
            .into_iter()
            .map(|((file, line), tensors)| {
                let (latest, bytes) = (
                    tensors[tensors.len() - 1],
                    tensors.iter().fold(0u64, |sum, tensor| sum.saturating_add(tensor.bytes)),
                );
                let cells = vec![
                    format!("{file}:{line}"),
                    format!("{}{}", latest.dtype, latest.shape),
                    tensors.len().to_string(),
                    Bytes(bytes).to_string(),
                ];
                (bytes, cells)
            })
            .collect();
        rows.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        f.write_str(&table(
            &["Line", "Latest", "Tensors", "Bytes"],
            &rows.into_iter().map(|(_, cells)| cells).collect::<Vec<_>>(),
            2,
        ))
    }
}
