//! Small tools with no stage of their own: a clock, locking, bounded caches and text tables.

use std::cell::Cell;
use std::fmt::Write as _;
use std::hash::Hash;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::LocalKey;
#[cfg(not(target_family = "wasm"))]
pub(crate) use std::time::Instant;

use rustc_hash::FxHashMap;
#[cfg(target_family = "wasm")]
pub(crate) use web_time::Instant;

/// Locks even after a panic elsewhere: a user's bug on one thread must not stop the others.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `f` with one of this thread's flags set, and puts that back even after a panic.
pub(crate) fn with_flag<R>(flag: &'static LocalKey<Cell<bool>>, f: impl FnOnce() -> R) -> R {
    struct Restore(&'static LocalKey<Cell<bool>>, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(flag, flag.replace(true));
    f()
}

/// A map that forgets its least recently used half when it is full.
pub(crate) struct Cache<K, V> {
    entries: FxHashMap<K, (V, u64)>,
    capacity: usize,
    clock: u64,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { entries: FxHashMap::default(), capacity, clock: 0 }
    }

    pub(crate) fn get(&mut self, key: &K) -> Option<V> {
        let (value, used) = self.entries.get_mut(key)?;
        self.clock += 1;
        *used = self.clock;
        Some(value.clone())
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        self.make_room();
        self.entries.insert(key, (value, self.clock));
    }

    pub(crate) fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        self.make_room();
        let (value, used) = self.entries.entry(key).or_insert_with(|| (make(), 0));
        *used = self.clock;
        value
    }

    fn make_room(&mut self) {
        if self.entries.len() >= self.capacity {
            let mut times: Vec<u64> = self.entries.values().map(|(_, used)| *used).collect();
            let (_, &mut median, _) = times.select_nth_unstable(self.capacity / 2);
            self.entries.retain(|_, (_, used)| *used > median);
        }
        self.clock += 1;
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.values().map(|(value, _)| value)
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&K, &V) -> bool) {
        self.entries.retain(|key, (value, _)| keep(key, value));
    }
}

/// Lays out a header and rows in columns. The first `left` are aligned left, the others right.
pub(crate) fn table(header: &[&str], rows: &[Vec<String>], left: usize) -> String {
    let header: Vec<String> = header.iter().map(|&title| title.to_owned()).collect();
    // A user's label stays on its line and cannot send escapes to the terminal.
    let plain = |cell: &String| cell.replace(char::is_control, " ");
    let lines: Vec<Vec<String>> =
        [&header].into_iter().chain(rows).map(|row| row.iter().map(plain).collect()).collect();
    let width =
        |column: usize| lines.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..header.len()).map(width).collect();
    let rule: Vec<String> = widths.iter().map(|&width| "-".repeat(width)).collect();

    let mut text = String::new();
    for row in [&lines[0], &rule].into_iter().chain(&lines[1..]) {
        let mut line = String::new();
        for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
            let _ = match column < left {
                true => write!(line, "{cell:<width$}  "),
                false => write!(line, "{cell:>width$}  "),
            };
        }
        text += line.trim_end();
        text.push('\n');
    }
    text.pop();
    text
}

#[cfg(test)]
mod tests {
    use super::Cache;

    #[test]
    fn a_full_cache_keeps_what_is_in_use() {
        let mut cache = Cache::new(8);
        cache.insert(0, 'a');
        for key in 1..100 {
            cache.insert(key, 'b');
            assert_eq!(cache.get(&0), Some('a'));
            assert!(cache.entries.len() <= 8);
        }
    }
}
