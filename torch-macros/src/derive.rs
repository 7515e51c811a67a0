//! What the derives share.

use proc_macro2::{TokenStream, TokenTree};
use syn::parse::ParseStream;
use syn::{Data, DeriveInput, Fields, Ident, Path, parse_quote};

use crate::library::Library;
use crate::options::Options;

/// The library's path, which `#[helper(crate = PATH)]` on the type may give.
pub(crate) fn library(input: &DeriveInput, helper: &str) -> syn::Result<Library> {
    let mut options = Options::default();
    for attr in input.attrs.iter().filter(|attr| attr.path().is_ident(helper)) {
        attr.parse_args_with(|input: ParseStream| options.parse_one(input, &["crate"]))?;
    }
    Ok(Library::new(options.library.as_ref(), None))
}

/// The path and fields of a struct, or of each variant of an enum.
pub(crate) fn variants<'a>(
    input: &'a DeriveInput,
    derived: &str,
) -> syn::Result<Vec<(Path, &'a Fields)>> {
    let name = &input.ident;
    match &input.data {
        Data::Struct(data) => Ok(vec![(parse_quote!(#name), &data.fields)]),
        Data::Enum(data) => Ok(data
            .variants
            .iter()
            .map(|syn::Variant { ident, fields, .. }| (parse_quote!(#name::#ident), fields))
            .collect()),
        Data::Union(data) => Err(syn::Error::new(
            data.union_token.span,
            format!("`{derived}` cannot be derived for a union; use a struct or an enum"),
        )),
    }
}

pub(crate) fn names_any(tokens: TokenStream, names: &[Ident]) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => names.contains(&ident),
        TokenTree::Group(group) => names_any(group.stream(), names),
        _ => false,
    })
}
