//! Numbers and places, as short text.

use std::panic::Location;
use std::time::Duration;

pub(crate) fn bytes(bytes: u64) -> String {
    let (unit, name) = match bytes {
        0..1024 => return format!("{bytes} B"),
        1024..0x10_0000 => (1u32 << 10, "KB"),
        0x10_0000..0x4000_0000 => (1 << 20, "MB"),
        _ => (1 << 30, "GB"),
    };
    format!("{:.1} {name}", bytes as f64 / f64::from(unit))
}

pub(crate) fn milliseconds(time: Duration) -> String {
    let millis = time.as_secs_f64() * 1e3;
    format!("{millis:.*} ms", if millis < 10.0 { 2 } else { 1 })
}

/// An element, in at most about eight characters.
pub(crate) fn number(value: f64) -> String {
    match value.abs() {
        size if size.fract() == 0.0 && size < 1e8 => format!("{value}"),
        0.01..100.0 => format!("{value:.3}"),
        100.0..1e6 => format!("{value:.1}"),
        _ => format!("{value:.2e}"),
    }
}

/// A line, with no more of its path than the file and its folder.
pub(crate) fn place(file: &str, line: u32) -> String {
    let start = file.rmatch_indices(['/', '\\']).nth(1).map_or(0, |(at, _)| at + 1);
    format!("{}:{line}", &file[start..])
}

pub(crate) fn location(location: &Location) -> String {
    place(location.file(), location.line())
}

/// A name of the user's, which must not break its row.
pub(crate) fn one_line(name: &str) -> String {
    name.replace(char::is_control, " ")
}
