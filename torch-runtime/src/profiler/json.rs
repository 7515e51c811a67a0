//! The little JSON that the exporters write.

use std::fmt::{self, Display, Write};
use std::path::Path;
use std::time::Duration;

use crate::error::{Error, Result};

/// A string that is safe both in JSON and inside an HTML `<script>`.
pub(super) struct Text<T>(pub(super) T);

impl<T: AsRef<str>> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.as_ref().chars().try_for_each(|c| match c {
            '\0'..' ' | '"' | '\\' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                write!(f, "\\u{:04x}", u32::from(c))
            }
            _ => f.write_char(c),
        })?;
        f.write_char('"')
    }
}

pub(super) fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(",\n"))
}

pub(super) fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

pub(super) fn save(path: &Path, text: String) -> Result<()> {
    std::fs::write(path, text).map_err(|error| Error::file(path, error))
}
