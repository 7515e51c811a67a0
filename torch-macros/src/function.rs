//! A function whose body is still raw tokens, so that one being typed can be expanded too.

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream, Parser};
use syn::{Attribute, Signature, Visibility};

use crate::errors::Errors;

pub(crate) struct Function {
    pub(crate) attrs: Vec<Attribute>,
    vis: Visibility,
    pub(crate) sig: Signature,
    /// Attributes such as `#![allow(…)]`, which must stay first in the outermost block.
    inner_attrs: Vec<Attribute>,
    pub(crate) body: Group,
}

impl Function {
    /// Parses the item under `attribute`, or reports why that cannot go there.
    pub(crate) fn under(
        attribute: &str,
        places: &str,
        item: &TokenStream,
        errors: &mut Errors,
    ) -> Option<Self> {
        let mut tokens = item
            .clone()
            .into_iter()
            .filter(|token| matches!(token, TokenTree::Ident(ident) if ident != "pub"));
        match syn::parse2::<Self>(item.clone()) {
            Ok(function) if function.sig.constness.is_none() => return Some(function),
            Ok(function) => errors.at(
                function.sig.constness,
                format!("a `const fn` cannot be `{attribute}`; remove `const`"),
            ),
            Err(_) => match syn::parse2::<syn::TraitItemFn>(item.clone()) {
                Ok(declared) => errors.at(
                    declared.semi_token,
                    format!(
                        "`{attribute}` needs a body; put it on each implementation of this method"
                    ),
                ),
                Err(_) => errors.at(tokens.next(), format!("`{attribute}` goes on {places}")),
            },
        }
        None
    }

    /// The function with other statements for a body.
    pub(crate) fn with_body(&self, statements: TokenStream) -> TokenStream {
        let Self { attrs, vis, sig, inner_attrs, .. } = self;
        // The outer braces keep the user's span, so that lints still take the function for theirs.
        // The inner ones have this crate's edition, which drops a tail's temporaries before locals.
        let mut body = Group::new(Delimiter::Brace, quote!(#(#inner_attrs)* { #statements }));
        body.set_span(self.body.span());
        quote!(#(#attrs)* #vis #sig #body)
    }
}

impl Parse for Function {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let (attrs, vis, sig) =
            (input.call(Attribute::parse_outer)?, input.parse()?, input.parse()?);
        let Some(braces) = braces(input.parse()?) else {
            return Err(input.error("expected a body"));
        };
        let split = |input: ParseStream| Ok((input.call(Attribute::parse_inner)?, input.parse()?));
        let (inner_attrs, statements) = split.parse2(braces.stream())?;
        Ok(Self { attrs, vis, sig, inner_attrs, body: regroup(&braces, statements) })
    }
}

impl ToTokens for Function {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Self { attrs, vis, sig, inner_attrs, body } = self;
        let statements = body.stream();
        let body = regroup(body, quote!(#(#inner_attrs)* #statements));
        tokens.extend(quote!(#(#attrs)* #vis #sig #body));
    }
}

/// The tokens as one `{ … }`, looking through the invisible group of a `$body:block`.
pub(crate) fn braces(tokens: TokenStream) -> Option<Group> {
    let mut tokens = tokens.into_iter();
    match (tokens.next()?, tokens.next()) {
        (TokenTree::Group(group), None) if group.delimiter() == Delimiter::Brace => Some(group),
        (TokenTree::Group(group), None) if group.delimiter() == Delimiter::None => {
            braces(group.stream())
        }
        _ => None,
    }
}

/// A group like `old`, with other contents.
pub(crate) fn regroup(old: &Group, contents: TokenStream) -> Group {
    let mut group = Group::new(old.delimiter(), contents);
    group.set_span(old.span());
    group
}

/// The user's block as an expression of the expansion. `unused_braces` would flag it bare.
pub(crate) fn as_tail(body: &Group) -> TokenStream {
    quote!(#[allow(unused_braces)] #body)
}

/// The same tokens with the same meaning, reported at `at`.
pub(crate) fn respan(tokens: TokenStream, at: proc_macro2::Span) -> TokenStream {
    let each = tokens.into_iter().map(|mut token| {
        if let TokenTree::Group(group) = &token {
            token = regroup(group, respan(group.stream(), at)).into();
        }
        token.set_span(token.span().located_at(at));
        token
    });
    each.collect()
}
