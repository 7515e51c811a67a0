//! The escapes that were read since they last ran.

use std::panic::Location;
use std::sync::Mutex;

use crate::util::lock;

const REMEMBERED: usize = 32;

/// An escape's line, and its place among the escapes of its recording.
pub(crate) type EscapeSite = (&'static Location<'static>, u64);

/// The latest last.
#[derive(Default)]
pub(crate) struct ExpectedReads(Mutex<Vec<EscapeSite>>);

impl ExpectedReads {
    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    pub(crate) fn add(&self, escape: EscapeSite) {
        let mut expected = lock(&self.0);
        if position(&expected, escape).is_none() {
            if expected.len() == REMEMBERED {
                expected.remove(0);
            }
            expected.push(escape);
        }
    }

    /// Tells whether it was there.
    pub(crate) fn remove(&self, escape: EscapeSite) -> bool {
        let mut expected = lock(&self.0);
        position(&expected, escape).map(|at| expected.remove(at)).is_some()
    }
}

fn position(expected: &[EscapeSite], (line, number): EscapeSite) -> Option<usize> {
    expected.iter().position(|known| std::ptr::eq(known.0, line) && known.1 == number)
}
