//! `#[scoped]`, `scope!` and `try_scope!`: a guard before the user's own block, so that `return`,
//! `?`, inference and spans are untouched.

pub(crate) mod attribute;
pub(crate) mod block;
mod body;
mod guard;
mod idioms;
mod leave;
mod macro_args;
mod temps;
mod variables;

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, Lifetime};

use self::guard::Guard;
use self::variables::Variable;
use crate::library::Library;
use crate::options::Options;

/// The label of a `try` form's body.
fn label() -> Lifetime {
    Lifetime::new("'scope", Span::mixed_site())
}

/// The arguments that open the guard: the scope's static descriptor, and its options.
fn guard_arguments(
    library: &Library,
    name: &str,
    variables: &[Variable],
    options: &Options,
) -> TokenStream {
    let variables = variables.iter().map(|Variable { name, first: (line, column), last: (end_line, end_column), shape }| {
        quote!(#library::__private::Variable(#name, (#line, #column), (#end_line, #end_column), #shape))
    });
    let budget =
        options.budget.as_ref().map(|bytes| quote_spanned!(bytes.span()=> .budget(#bytes)));
    let fit = options.fit.as_ref().map(|bytes| quote_spanned!(bytes.span()=> .fit(#bytes)));
    let device = options.device.as_ref().map(|device| {
        let borrowed = quote_spanned!(device.span().resolved_at(Span::mixed_site())=> &(#device));
        quote!(.device(#borrowed))
    });
    quote! {
        {
            static ARENA: #library::__private::ScopeInfo = #library::__private::ScopeInfo {
                name: #name,
                file: ::core::file!(),
                line: ::core::line!(),
                variables: &[#(#variables),*],
            };
            &ARENA
        },
        #library::__private::Options::new() #budget #fit #device
    }
}

/// Shadows the tensor `name` with its `Temp`.
fn lift(
    library: &Library,
    guard: &Guard,
    mutability: Option<syn::Token![mut]>,
    name: &Ident,
) -> TokenStream {
    let (scope, borrowed) = (guard.scope_at(name.span()), quote_spanned!(name.span()=> &#name));
    quote!(let #mutability #name = #library::__private::Lift::lift(#borrowed, #scope);)
}
