//! The variables that are in scope at a point of the body, and what is known of each.

use std::collections::BTreeMap;

use proc_macro2::{TokenStream, TokenTree};
use syn::Ident;
use syn::ext::IdentExt;

use super::rules::Value;

/// The innermost is last.
#[derive(Default)]
pub(super) struct Names(Vec<Name>);

pub(super) struct Name {
    text: String,
    pub(super) value: Value,
    /// Where a contract has bound it.
    pub(super) origin: Option<String>,
    /// Whether it is what a helper or a layer has made of a `Temp`. If that has a shape, it is a tensor too.
    pub(super) is_derived: bool,
    /// Whether only the compiler knows if it exists, since a macro has spelt it or it is under a `#[cfg]`.
    pub(super) is_doubtful: bool,
}

impl Names {
    pub(super) fn push(&mut self, text: String, value: Value) -> &mut Name {
        self.0.push(Name { text, value, origin: None, is_derived: false, is_doubtful: false });
        self.0.last_mut().expect("a name was just pushed")
    }

    pub(super) fn bind(&mut self, name: &Ident, value: Value) -> &mut Name {
        self.push(name.unraw().to_string(), value)
    }

    pub(super) fn get(&self, text: &str) -> Option<&Name> {
        self.0.iter().rev().find(|it| it.text == text)
    }

    pub(super) fn find(&self, name: &Ident) -> Option<&Name> {
        self.get(&name.unraw().to_string())
    }

    pub(super) fn last_mut(&mut self) -> Option<&mut Name> {
        self.0.last_mut()
    }

    /// A mark for [`end`](Self::end) or [`doubt_since`](Self::doubt_since).
    pub(super) fn mark(&self) -> usize {
        self.0.len()
    }

    /// Ends the scope of every name that was bound after `mark`.
    pub(super) fn end(&mut self, mark: usize) {
        self.0.truncate(mark);
    }

    /// Notes that the bindings after `mark` may have been compiled out.
    pub(super) fn doubt_since(&mut self, mark: usize) {
        for name in self.0.split_off(mark) {
            self.doubt(name.text);
        }
    }

    fn doubt(&mut self, text: String) {
        let is_doubtful = self.get(&text).is_none_or(|it| it.is_doubtful);
        self.push(text, Value::Unknown).is_doubtful = is_doubtful;
    }

    /// Makes every variable's value unknown until the block ends.
    pub(super) fn forget(&mut self) {
        let innermost: BTreeMap<_, _> = self.0.iter().map(|it| (&it.text, it)).collect();
        let known =
            innermost.into_values().filter(|it| it.is_derived || it.value != Value::Unknown);
        for text in known.map(|it| it.text.clone()).collect::<Vec<_>>() {
            self.doubt(text);
        }
    }

    /// Notes that a macro may have declared any name among its `tokens`.
    pub(super) fn doubt_all(&mut self, tokens: TokenStream) {
        for token in tokens {
            match token {
                TokenTree::Group(group) => self.doubt_all(group.stream()),
                TokenTree::Ident(name) if self.find(&name).is_none() => {
                    self.doubt(name.unraw().to_string())
                }
                _ => {}
            }
        }
    }
}
