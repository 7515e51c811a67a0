//! Errors that are reported beside an expansion, not in place of it.

use std::fmt::Display;

use proc_macro2::TokenStream;
use quote::ToTokens;

#[derive(Default)]
pub(crate) struct Errors(Vec<syn::Error>);

impl Errors {
    /// Messages are in lower case, with the fix after a semicolon.
    pub(crate) fn at(&mut self, guilty: impl ToTokens, message: impl Display) {
        self.0.push(syn::Error::new_spanned(guilty, message));
    }

    pub(crate) fn ok<T>(&mut self, result: syn::Result<T>) -> Option<T> {
        result.map_err(|error| self.0.push(error)).ok()
    }
}

impl ToTokens for Errors {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        tokens.extend(self.0.iter().map(syn::Error::to_compile_error));
    }
}
