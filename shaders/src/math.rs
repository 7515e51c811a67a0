//! Picks from `common/math.wgsl` the functions that a kernel calls, so that it compiles no others.

use std::collections::HashSet;

use crate::template::is_word;
use crate::wgsl;

/// The library functions that `source` calls, directly or not, and does not define itself.
pub(crate) fn functions_called_by(source: &str) -> String {
    let words = |text| str::split(text, |c| !is_word(c));
    let mut named: HashSet<&str> = words(source).filter(|word| !word.is_empty()).collect();
    let mut picked = String::new();
    // A function stands after those that it calls, so one backward sweep finds them all.
    for function in wgsl::common::MATH.rsplit("\nfn ") {
        let name = words(function).next().unwrap_or_default();
        if !name.is_empty() && named.contains(name) && !source.contains(&format!("fn {name}(")) {
            let end = function.find("\n}").map_or(function.len(), |at| at + 2);
            named.extend(words(&function[..end]));
            picked = format!("fn {}\n{picked}", &function[..end]);
        }
    }
    picked
}
