//! Shape contracts: `#[shape(…)]` on a parameter and `expect_shape!` check shapes at run time, and
//! `follow` takes what they promise through the body, to find conflicts while compiling.

pub(crate) mod contract;
mod follow;
mod macros;
mod names;
mod reach;
mod rules;
#[cfg(test)]
mod tests;

use proc_macro2::{Delimiter, Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{Block, FnArg, Pat, Stmt};

use self::contract::Contract;
use self::follow::Follower;
use crate::errors::Errors;
use crate::function::{Function, regroup};
use crate::library::Library;

/// What a function's contracts add to it.
#[derive(Default)]
pub(crate) struct Contracts {
    /// The statements that check its parameters, and bind their names.
    pub(crate) checks: TokenStream,
    /// The shape of each variable that has a known one, with the span of its `let`.
    pub(crate) variables: Vec<(Span, String)>,
}

impl Contracts {
    /// Takes the attributes off the parameters, and reports each conflict in the body.
    pub(crate) fn take(function: &mut Function, library: &Library, errors: &mut Errors) -> Self {
        let mut contracts = Vec::new();
        for (at, input) in function.sig.inputs.iter_mut().enumerate() {
            let FnArg::Typed(parameter) = input else { continue };
            for attribute in parameter.attrs.extract_if(.., |it| it.path().is_ident("shape")) {
                let Some(contract) = errors.ok(attribute.parse_args::<Contract>()) else {
                    continue;
                };
                match &*parameter.pat {
                    Pat::Ident(name) => contracts.push((at, name.ident.clone(), contract)),
                    other => errors.at(other, "`#[shape]` needs a parameter with a plain name; give it one, and take it apart in the body"),
                }
            }
        }
        if contracts.is_empty() && !mentions(function.body.stream(), "expect_shape") {
            return Self::default();
        }

        let mut follower = Follower::new(library, errors, function.body.stream());
        let mut checks = TokenStream::new();
        follower.parameters(&function.sig);
        for (at, name, mut contract) in contracts {
            follower.promise(&function.sig.inputs[at], &name, &mut contract);
            let check = contract.check(library, &quote!(#name), &name.to_string());
            // A parameter that is compiled out takes its check with it.
            let FnArg::Typed(parameter) = &function.sig.inputs[at] else { continue };
            let conditions = parameter.attrs.iter().filter(|it| it.path().is_ident("cfg"));
            checks.extend(quote!(#(#conditions)* #check));
        }
        // One that does not parse is being typed, and the compiler will say so.
        if let Ok(mut body) = syn::parse2::<Block>(function.body.to_token_stream()) {
            follower.block(&mut body);
            function.body = regroup(
                &function.body,
                body.stmts.iter().flat_map(Stmt::to_token_stream).collect(),
            );
        }
        let doubtful = follower.doubtful;
        let checks = quote! {
            #(#[allow(unused_variables)] let #doubtful = ::core::option::Option::<usize>::None;)*
            #checks
        };
        Self { checks, variables: follower.variables }
    }
}

/// Whether any identifier in `tokens` passes the test.
fn any_name(tokens: TokenStream, test: &mut dyn FnMut(&syn::Ident) -> bool) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Group(group) => any_name(Group::stream(&group), test),
        TokenTree::Ident(name) => test(&name),
        _ => false,
    })
}

fn mentions(tokens: TokenStream, name: &str) -> bool {
    any_name(tokens, &mut |it| it == name)
}

/// Whether `tokens` call a function, and not a method, of this name.
fn calls(tokens: TokenStream, name: &syn::Ident) -> bool {
    let tokens: Vec<_> = tokens.into_iter().collect();
    tokens.iter().enumerate().any(|(at, token)| {
        let TokenTree::Group(group) = token else { return false };
        let is_call = match &tokens[..at] {
            [.., TokenTree::Punct(dot), _] if dot.as_char() == '.' => false,
            [.., TokenTree::Ident(it)] => it == name && group.delimiter() == Delimiter::Parenthesis,
            _ => false,
        };
        is_call || calls(group.stream(), name)
    })
}
