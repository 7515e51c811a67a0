//! The library of `common/math.wgsl`. A kernel gets only the functions that its parts import, with lines such as
//! `#import is_nan infinity`.

use std::collections::{BTreeSet, HashSet};

use crate::template::is_word;
use crate::wgsl;

/// The library functions that some generated statements call.
#[derive(Default)]
pub(crate) struct Imports(BTreeSet<String>);

impl Imports {
    /// Spells a call of a library function.
    pub(crate) fn call(&mut self, function: &str, arguments: &[impl AsRef<str>]) -> String {
        self.0.insert(function.to_owned());
        let arguments: Vec<_> = arguments.iter().map(AsRef::as_ref).collect();
        format!("{function}({})", arguments.join(", "))
    }

    /// The line that imports them.
    pub(crate) fn line(self) -> String {
        format!("#import {}\n", Vec::from_iter(self.0).join(" "))
    }
}

/// `source` with the functions that it imports in place of its `#import` lines. `own` has functions that take the
/// place of the library's.
pub(crate) fn linked(source: &str, own: &str) -> String {
    let (mut imported, mut rest) = (HashSet::new(), String::with_capacity(source.len()));
    for line in source.split_inclusive('\n') {
        match line.trim_start().strip_prefix("#import") {
            Some(names) => imported.extend(names.split_whitespace()),
            None => rest += line,
        }
    }
    let (mut picked, mut defined) = (String::new(), HashSet::new());
    // A function stands after those that it calls, so one backward sweep finds them all.
    for (name, text) in functions(own).chain(functions(wgsl::common::MATH)) {
        if imported.contains(name) && defined.insert(name) {
            imported.extend(text.split(|c| !is_word(c)));
            picked = format!("fn {text}\n{picked}");
        }
    }
    picked + &rest
}

/// Each function's name, and its text after `fn`, from the last to the first.
fn functions(library: &str) -> impl Iterator<Item = (&str, &str)> {
    library
        .rsplit("\nfn ")
        .filter_map(|text| Some((text.split_once('(')?.0, &text[..text.find("\n}")? + 2])))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No test compiles every variant of every template.
    #[test]
    fn each_template_imports_what_it_calls() {
        let mut calls = 0;
        for (path, template) in wgsl::ALL.iter().filter(|(path, _)| !path.ends_with("math")) {
            let is_import = |line: &&str| line.trim_start().starts_with("#import");
            let imported: Vec<_> =
                template.lines().filter(is_import).flat_map(str::split_whitespace).collect();
            for (name, _) in functions(wgsl::common::MATH).filter(|_| !path.ends_with("rounding")) {
                let is_call = |(at, _)| !template[..at].ends_with(is_word);
                let is_called = template.match_indices(&format!("{name}(")).any(is_call);
                assert!(!is_called || imported.contains(&name), "{path} does not import {name}");
                calls += u32::from(is_called);
            }
        }
        assert!(calls > 0);
    }
}
