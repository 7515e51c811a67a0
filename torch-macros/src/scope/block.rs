//! `scope!` and `try_scope!`.

use proc_macro2::{Delimiter, Group, Span, TokenStream, TokenTree};
use quote::quote;
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Expr, ExprReturn, Ident, Token};

use super::{Guard, body, guard_arguments, label, lift};
use crate::errors::Errors;
use crate::function::{as_tail, braces};
use crate::library::Library;
use crate::options::Options;

struct Input {
    root: TokenStream,
    options: Options,
    captures: Vec<(Option<Token![mut]>, Ident)>,
    body: Group,
}

pub(crate) fn expand(tokens: TokenStream) -> TokenStream {
    let Input { root, options, captures, body } = match parse.parse2(tokens.clone()) {
        Ok(input) => input,
        Err(error) => return error.into_compile_error(),
    };
    let library = Library::new(options.library.as_ref(), Some(root));
    let (guard, label, error) =
        (Guard::new(&body, &tokens), label(), Ident::new("error", Span::mixed_site()));

    let mut errors = Errors::default();
    let lifted: Vec<_> = captures.iter().map(|(_, name)| name.clone()).collect();
    let (mut rewritten, found) =
        body::rewrite(&body, &lifted, &library, &guard, &mut errors, &Expr::Return, &|_| ());
    // A `return` goes ahead only if the scope has run; if not, the block gives the error. That takes
    // a label, which Rust does not let an unlabelled `break` or `continue` cross.
    let checks_returns = options.fallible && found.returns && !found.jumps_out;
    if checks_returns {
        let checked = |ExprReturn { return_token, expr, .. }| {
            let value = expr.map_or_else(|| quote!(()), |value| quote!(#value));
            let check = quote!(if let ::core::result::Result::Err(#error) = #guard.check() { break #label ::core::result::Result::Err(#error); });
            Expr::Verbatim(quote!(#return_token #library::__private::first(#value, #check)))
        };
        (rewritten, _) = body::rewrite(
            &body,
            &lifted,
            &library,
            &guard,
            &mut Errors::default(),
            &checked,
            &|_| (),
        );
    }

    let arguments = guard_arguments(
        &library,
        if options.fallible { "try_scope!" } else { "scope!" },
        &found.variables,
        &options,
    );
    let handle = guard.bind_handle(found.handle_use);
    let lifts =
        captures.into_iter().map(|(mutability, name)| lift(&library, &guard, mutability, &name));
    let (label, body) = (checks_returns.then(|| quote!(#label:)), as_tail(&rewritten));
    match options.fallible {
        false => quote!({
            #errors
            #[allow(unused_variables)]
            let #guard = #library::__private::Guard::enter(#arguments);
            #handle #(#lifts)*
            #body
        }),
        true => quote!({
            #errors
            match #library::__private::Guard::try_enter(#arguments) {
                ::core::result::Result::Err(#error) => ::core::result::Result::Err(#error),
                ::core::result::Result::Ok(#guard) => #label {
                    #handle #(#lifts)*
                    #guard.finish({
                        // Keeps the call reachable whatever the body does.
                        if false { #library::__private::never() } else { #body }
                    })
                }
            }
        }),
    }
}

fn parse(input: ParseStream) -> syn::Result<Input> {
    let root = input.parse::<Group>()?.stream();
    let mut options = Options::default();
    options.fallible = input.parse::<Option<Token![try]>>()?.is_some();
    input.parse::<Token![;]>()?;
    if input.peek(Token![try]) && input.peek2(Token![,]) {
        return Err(input.error("`scope!` has no `try` option; write `try_scope!`"));
    }
    while starts_with_option(input) {
        options.parse_one(input, &["budget", "fit", "device", "crate"])?;
        input.parse::<Token![,]>()?;
    }

    let rest: Vec<TokenTree> = input.parse::<TokenStream>()?.into_iter().collect();
    let is = |token: &TokenTree, sign| matches!(token, TokenTree::Punct(punct) if punct.as_char() == sign);
    let (captures, body) = match &rest[..] {
        [open, names @ .., close, body]
            if is(open, '<') && is(close, '>') && braces(body.clone().into()).is_some() =>
        {
            (parse_captures.parse2(names.iter().cloned().collect())?, body.clone().into())
        }
        [open, .., close] if is(open, '<') && is(close, '>') => {
            return Err(syn::Error::new(
                close.span(),
                "expected a block after the tensors; write `scope!(<a, b> { … })`",
            ));
        }
        _ => (Vec::new(), rest.into_iter().collect::<TokenStream>()),
    };
    let body = braces(body.clone()).unwrap_or_else(|| {
        let first =
            body.clone().into_iter().next().map_or_else(Span::call_site, |token| token.span());
        let mut braces = Group::new(Delimiter::Brace, body);
        braces.set_span(first);
        braces
    });
    Ok(Input { root, options, captures, body })
}

/// `name = value,` is never the start of a statement.
fn starts_with_option(input: ParseStream) -> bool {
    let ahead = input.fork();
    Ident::parse_any(&ahead).is_ok()
        && ahead.parse::<Token![=]>().is_ok()
        && ahead.parse::<Expr>().is_ok()
        && ahead.peek(Token![,])
}

fn parse_captures(input: ParseStream) -> syn::Result<Vec<(Option<Token![mut]>, Ident)>> {
    let mut captures = Vec::new();
    while !input.is_empty() {
        let start = input.span();
        let (mutability, name) = (input.parse()?, input.parse::<Ident>());
        match name {
            Ok(name) if input.is_empty() || input.parse::<Token![,]>().is_ok() => {
                captures.push((mutability, name))
            }
            _ => {
                return Err(syn::Error::new(
                    start,
                    "only variables' names go between `<` and `>`; for a field or any other place, write `lift!(…)` in the body",
                ));
            }
        }
    }
    Ok(captures)
}
