//! The training text, as numbered characters.

use std::path::Path;

use torch::Error;

pub(crate) struct Text {
    /// Each character that occurs, sorted.
    pub(crate) alphabet: Vec<char>,
    pub(crate) ids: Vec<i32>,
}

impl Text {
    /// Reads UTF-8, or UTF-16 with a byte order mark.
    pub(crate) fn read(path: &Path) -> torch::Result<Self> {
        let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        // UTF-16 with no mark can pass for UTF-8, with a zero beside each letter.
        if is_malformed || text.contains('\0') {
            return Err(Error::file(path, "it is not text in UTF-8; save it in that encoding"));
        }
        Ok(Self::new(&text.replace("\r\n", "\n").replace('\r', "\n")))
    }

    pub(crate) fn new(text: &str) -> Self {
        let alphabet: Vec<char> =
            text.chars().collect::<std::collections::BTreeSet<_>>().into_iter().collect();
        Self {
            ids: text
                .chars()
                .map(|c| alphabet.partition_point(|&known| known < c) as i32)
                .collect(),
            alphabet,
        }
    }

    /// `batch` windows of `len` characters. They depend on `step` alone, so a resumed run sees the
    /// same ones as an unbroken run.
    pub(crate) fn windows(&self, step: u64, batch: usize, len: usize) -> Vec<i32> {
        let start = |draw: u64| {
            (draw.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) as usize % (self.ids.len() - len + 1)
        };
        (step * batch as u64..)
            .take(batch)
            .flat_map(|draw| &self.ids[start(draw)..][..len])
            .copied()
            .collect()
    }
}
