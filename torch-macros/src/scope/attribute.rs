//! `#[scoped]`.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Expr, ExprReturn, FnArg, Ident, Pat, ReturnType, Type, parse_quote};

use super::{Guard, body, guard_arguments, label, leave, lift};
use crate::errors::Errors;
use crate::function::{Function, as_tail, respan};
use crate::library::Library;
use crate::options::Options;
use crate::shapes::Contracts;

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut errors = Errors::default();
    let mut options =
        Options::parse(options, &["try", "budget", "fit", "device", "crate"], &mut errors);
    let library = Library::new(options.library.as_ref(), None);
    let Some(mut function) = Function::under(
        "#[scoped]",
        "a function; for a block, write `scope!({ … })`",
        &item,
        &mut errors,
    ) else {
        return quote!(#errors #item);
    };
    let Contracts { checks, variables } = Contracts::take(&mut function, &library, &mut errors);
    let declared = match &function.sig.output {
        ReturnType::Type(_, declared) => (**declared).clone(),
        ReturnType::Default => parse_quote!(()),
    };
    if refuse_temps(&function, &declared, &library, &mut errors) {
        // The body cannot be right, and its errors would only repeat this one.
        function.attrs.push(parse_quote!(#[allow(unused)]));
        let stand_in = function.with_body(quote!(::core::unreachable!()));
        return quote!(#errors #stand_in);
    }
    if options.fallible && !may_be_result(&declared, &library) {
        let guilty = if matches!(function.sig.output, ReturnType::Default) {
            &function.sig.ident as &dyn quote::ToTokens
        } else {
            &declared
        };
        errors.at(guilty, "a `#[scoped(try)]` function gives its errors in a `Result`; return `Result<_, torch::Error>`, or remove `try`");
        options.fallible = false;
    }

    let (guard, label) = (Guard::new(&function.body, &item), label());
    let (lifted, lifts) = lift_parameters(&mut function, &library, &guard);
    let on_return = |mut leave: ExprReturn| {
        leave.expr.iter_mut().for_each(|value| leave::check(value, &declared, &library));
        match &leave.expr {
            // This ends inner scopes and drops locals before the result is checked.
            Some(value) if options.fallible => Expr::Verbatim(quote!(break #label (#value))),
            _ => Expr::Return(leave),
        }
    };
    let on_tail = |block: &mut syn::Block| leave::check_block(block, &declared, &library);
    let (body, mut found) =
        body::rewrite(&function.body, &lifted, &library, &guard, &mut errors, &on_return, &on_tail);
    found.variables.iter_mut().for_each(|variable| variable.find_shape(&variables));

    let arguments = guard_arguments(
        &library,
        &function.sig.ident.unraw().to_string(),
        &found.variables,
        &options,
    );
    let (handle, body) = (guard.bind_handle(found.handle_use), as_tail(&body));
    let [convert, opened] = ["convert", "opened"].map(|name| Ident::new(name, Span::mixed_site()));
    // Named once, at the declared type, so that a missing `From` is one error and is shown there.
    let from_error = respan(quote!(#library::__private::FromError::from_error), declared.span());
    let function = function.with_body(match options.fallible {
        false => quote! {
            #checks
            #[allow(unused_variables)]
            let #guard = #library::__private::Guard::enter(#arguments);
            #handle #(#lifts)*
            #body
        },
        true => quote! {
            #checks
            let #convert = #from_error;
            let #guard = match #library::__private::Guard::try_enter(#arguments) {
                ::core::result::Result::Ok(#opened) => #opened,
                ::core::result::Result::Err(#opened) => return ::core::result::Result::Err(#convert(#opened)),
            };
            #handle #(#lifts)*
            #guard.finish_result(#convert, #label: {
                // Uses the label, and keeps the call reachable whatever the body does.
                if false { break #label #library::__private::never(); }
                #body
            })
        },
    });
    quote!(#errors #function)
}

/// Reports a `Temp` in the signature, and says whether there was one.
fn refuse_temps(
    function: &Function,
    declared: &Type,
    library: &Library,
    errors: &mut Errors,
) -> bool {
    let taken = function.sig.inputs.iter().find_map(|input| match input {
        FnArg::Typed(parameter) => leave::mentions(&parameter.ty, "Temp", library),
        FnArg::Receiver(_) => None,
    });
    match (taken, leave::mentions(declared, "Temp", library)) {
        (Some(temp), _) => errors.at(temp, "a function that takes a `Temp` already runs in its caller's scope; drop the `#[scoped]` attribute"),
        (None, Some(temp)) => errors.at(
            temp,
            "a `Temp` cannot outlive the scope that made it; return a `Tensor` from `escape!(…)`, or drop the `#[scoped]` attribute and take `Temp`s",
        ),
        (None, None) => return false,
    }
    true
}

/// An alias can have any name, so only what is plainly something else is refused.
fn may_be_result(declared: &Type, library: &Library) -> bool {
    match declared {
        Type::Path(path) => {
            !["Tensor", "Option", "Vec"].iter().any(|name| library.names(&path.path, name))
        }
        Type::Group(group) => may_be_result(&group.elem, library),
        _ => matches!(declared, Type::Macro(_) | Type::Paren(_)),
    }
}

/// The `Tensor` and `&Tensor` parameters, and the statements that turn them into `Temp`s.
fn lift_parameters(
    function: &mut Function,
    library: &Library,
    guard: &Guard,
) -> (Vec<Ident>, Vec<TokenStream>) {
    let (mut names, mut lifts) = (Vec::new(), Vec::new());
    let mut by_value = false;
    for input in &mut function.sig.inputs {
        let FnArg::Typed(syn::PatType { attrs, pat, ty, .. }) = input else { continue };
        let (Some(name), Some(owned)) = (binding(pat), spelled_tensor(ty, library)) else {
            continue;
        };
        let (conditions, lift) = (
            attrs.iter().filter(|attr| attr.path().is_ident("cfg")),
            lift(library, guard, name.mutability.take(), &name.ident),
        );
        lifts.push(quote!(#(#conditions)* #lift));
        names.push(name.ident.clone());
        by_value |= owned;
    }
    if by_value {
        function.attrs.push(parse_quote!(#[allow(clippy::needless_pass_by_value)]));
    }
    (names, lifts)
}

fn binding(pattern: &mut Pat) -> Option<&mut syn::PatIdent> {
    match pattern {
        Pat::Ident(name) if name.by_ref.is_none() && name.subpat.is_none() => Some(name),
        _ => None,
    }
}

/// `Some(true)` for `Tensor`, and `Some(false)` for `&Tensor`.
pub(crate) fn spelled_tensor(declared: &Type, library: &Library) -> Option<bool> {
    match declared {
        Type::Path(path) if path.qself.is_none() && library.names(&path.path, "Tensor") => {
            Some(true)
        }
        Type::Reference(reference) if reference.mutability.is_none() => {
            spelled_tensor(&reference.elem, library)?.then_some(false)
        }
        Type::Group(group) => spelled_tensor(&group.elem, library),
        _ => None,
    }
}
