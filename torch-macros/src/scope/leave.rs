//! Makes a returned `Temp` an error that names `escape!`.
//!
//! A trait bound on the whole result would break inference and coercion. So this follows the
//! declared type through `Ok`, `Some`, tuples and branches, and wraps only the leaves that name
//! `Tensor`.

use proc_macro2::Span;
use quote::{ToTokens, quote, quote_spanned};
use syn::{Block, Expr, GenericArgument, PathArguments, Stmt, Type};

use crate::library::Library;

pub(super) fn check_block(block: &mut Block, declared: &Type, library: &Library) {
    if let Some(Stmt::Expr(tail, None)) = block.stmts.last_mut() {
        check(tail, declared, library);
    }
}

pub(super) fn check(expr: &mut Expr, declared: &Type, library: &Library) {
    let recurse = |expr: &mut Expr, declared: &Type| check(expr, declared, library);
    match (&mut *expr, declared) {
        (
            _,
            Type::Group(syn::TypeGroup { elem, .. }) | Type::Paren(syn::TypeParen { elem, .. }),
        ) => recurse(expr, elem),
        (
            Expr::Group(syn::ExprGroup { expr, .. }) | Expr::Paren(syn::ExprParen { expr, .. }),
            _,
        ) => recurse(expr, declared),
        (
            Expr::Block(syn::ExprBlock { block, .. }) | Expr::Unsafe(syn::ExprUnsafe { block, .. }),
            _,
        ) => check_block(block, declared, library),
        (Expr::If(branch), _) => {
            check_block(&mut branch.then_branch, declared, library);
            branch.else_branch.iter_mut().for_each(|(_, otherwise)| recurse(otherwise, declared));
        }
        (Expr::Match(choice), _) => {
            choice.arms.iter_mut().for_each(|arm| recurse(&mut arm.body, declared))
        }
        (Expr::Tuple(tuple), Type::Tuple(types)) => tuple
            .elems
            .iter_mut()
            .zip(&types.elems)
            .for_each(|(item, declared)| recurse(item, declared)),
        (Expr::Array(array), Type::Array(types)) => {
            array.elems.iter_mut().for_each(|item| recurse(item, &types.elem))
        }
        (Expr::Call(call), _) if is_named(&call.func, &["Ok", "Some"]) => {
            call.args
                .iter_mut()
                .zip(arguments(declared).take(1))
                .for_each(|(item, declared)| recurse(item, declared));
        }
        (Expr::Call(call), _) if is_named(&call.func, &["Err"]) => {}
        // Most other macros in this place diverge.
        (Expr::Macro(call), _)
            if !call.mac.path.is_ident("vec") && !library.names(&call.mac.path, "lift") => {}
        (
            Expr::Binary(_)
            | Expr::Call(_)
            | Expr::Field(_)
            | Expr::Index(_)
            | Expr::Macro(_)
            | Expr::MethodCall(_)
            | Expr::Path(_)
            | Expr::Struct(_)
            | Expr::Try(_)
            | Expr::Unary(_),
            _,
        ) if is_plain(declared) && mentions(declared, "Tensor", library).is_some() => {
            wrap(expr, declared, library)
        }
        _ => {}
    }
}

fn wrap(expr: &mut Expr, declared: &Type, library: &Library) {
    // The error is reported at the type argument, so that is stretched over the user's expression.
    let mut spans = expr.to_token_stream().into_iter().map(|token| token.span());
    let start = spans.next().unwrap_or_else(Span::call_site);
    let end = spans.last().unwrap_or(start);
    let (open, close) = (quote_spanned!(start=> <), quote_spanned!(end=> >::Type));
    let (to, declared) = (
        quote_spanned!(start=> .to),
        quote!(#open #declared as #library::__private::Itself #close),
    );
    let value = syn::Ident::new("value", Span::mixed_site());
    *expr = Expr::Verbatim(match expr {
        // A call may never return, which would make the wrapper unreachable.
        Expr::Call(_) => {
            quote!(match #expr { #[allow(unreachable_code)] #value => #library::__private::Leave(#value) #to::< #declared >() })
        }
        _ => quote!(#library::__private::Leave(#expr) #to::< #declared >()),
    });
}

fn is_named(function: &Expr, names: &[&str]) -> bool {
    matches!(function, Expr::Path(path) if path.path.segments.last().is_some_and(|last| names.iter().any(|name| last.ident == name)))
}

/// The types between the angle brackets of a path.
fn arguments(of: &Type) -> impl Iterator<Item = &Type> {
    let segments = if let Type::Path(path) = of { Some(&path.path.segments) } else { None };
    let lists = segments.into_iter().flatten().filter_map(|segment| match &segment.arguments {
        PathArguments::AngleBracketed(list) => Some(&list.args),
        _ => None,
    });
    lists.flatten().filter_map(|argument| {
        if let GenericArgument::Type(inner) = argument { Some(inner) } else { None }
    })
}

fn parts(of: &Type) -> Vec<&Type> {
    match of {
        Type::Tuple(tuple) => tuple.elems.iter().collect(),
        Type::Array(syn::TypeArray { elem, .. })
        | Type::Slice(syn::TypeSlice { elem, .. })
        | Type::Reference(syn::TypeReference { elem, .. })
        | Type::Group(syn::TypeGroup { elem, .. })
        | Type::Paren(syn::TypeParen { elem, .. }) => vec![elem],
        _ => arguments(of).collect(),
    }
}

/// Whether the type can be named in an expression, and nothing coerces to it.
fn is_plain(declared: &Type) -> bool {
    let is_result = matches!(declared, Type::Path(path) if path.path.segments.last().is_some_and(|last| last.ident == "Result"));
    let nameable =
        |part: &Type| !part.to_token_stream().into_iter().any(|token| token.to_string() == "impl");
    matches!(
        declared,
        Type::Path(_) | Type::Tuple(_) | Type::Array(_) | Type::Group(_) | Type::Paren(_)
    ) && parts(declared)
        .iter()
        .enumerate()
        .all(|(at, part)| if is_result && at == 1 { nameable(part) } else { is_plain(part) })
}

/// The first place where a type names the library's `name`.
pub(super) fn mentions<'a>(declared: &'a Type, name: &str, library: &Library) -> Option<&'a Type> {
    match declared {
        Type::Path(path) if path.qself.is_none() && library.names(&path.path, name) => {
            Some(declared)
        }
        _ => parts(declared).into_iter().find_map(|part| mentions(part, name, library)),
    }
}
