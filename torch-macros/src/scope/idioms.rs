//! Three lines that Rust would refuse with no useful word. Two are made to work, and the third gets an error with its fix.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Expr, ExprAssign, ExprCall, ExprClosure, GenericArgument, Pat, PathArguments};
use syn::{ReturnType, Type, parse_quote};

use super::leave::mentions;
use super::temps::{Temps, is_arithmetic, name_of};
use crate::function::respan;
use crate::library::Library;

/// An expression that is one of the three.
pub(super) enum Idiom {
    /// `self.history = x * 0.9`, which is a mistake if the place holds a `Tensor`.
    Assignment,
    /// `cat(&[x, &self.history], 0)`, whose parts have two types.
    MixedParts,
    /// `|a: Temp| a.relu()`, which Rust takes for a closure over every lifetime, with a result of just one.
    ClosureOverTemps,
}

impl Idiom {
    /// `expr` is as the user wrote it.
    pub(super) fn of(expr: &mut Expr, temps: &Temps, library: &Library) -> Option<Self> {
        match expr {
            Expr::Assign(ExprAssign { left, right, .. }) => {
                // The check would stop a coercion, and no such value needs one.
                let is_plain = temps.is_temp(right)
                    || matches!(&**right, Expr::Binary(it) if is_arithmetic(it.op));
                let is_place = match &**left {
                    Expr::Path(variable) => !temps.may_lack_a_type(&variable.path),
                    place => matches!(place, Expr::Field(_) | Expr::Index(_) | Expr::Unary(_)),
                };
                (is_plain && is_place).then_some(Self::Assignment)
            }
            Expr::Call(call) => {
                let Expr::Path(function) = &*call.func else { return None };
                let is_join =
                    ["cat", "stack", "einsum"].iter().any(|it| library.names(&function.path, it));
                let is_ours = library.qualified(&function.path).is_some();
                let parts = &parts_of(call).filter(|_| is_join)?.elems;
                let is_borrowed = |part: &Expr| matches!(part, Expr::Reference(_));
                // A bare `stack` may be the user's own function, unless a part is plainly a `Temp`.
                let is_other = |part: &Expr| !is_borrowed(part) && (is_ours || temps.is_temp(part));
                (parts.iter().any(is_borrowed) && parts.iter().any(is_other))
                    .then_some(Self::MixedParts)
            }
            Expr::Closure(closure) if closure.lifetimes.is_none() => {
                let (mut inside, mut takes_temps) = (temps.clone(), false);
                for input in &mut closure.inputs {
                    let is_temp = is_elided_temp(input, library);
                    let temp = name_of(input).filter(|_| is_temp);
                    inside.bind(input, temp);
                    takes_temps |= is_temp;
                }
                // Any other closure is right as it is, and may be called in several inner scopes.
                let gives_temps = match &closure.output {
                    ReturnType::Type(_, declared) => mentions(declared, "Temp", library).is_some(),
                    ReturnType::Default => inside.is_temp(&closure.body),
                };
                (takes_temps && gives_temps).then_some(Self::ClosureOverTemps)
            }
            _ => None,
        }
    }

    /// Rewrites the expression that it was found in. `scope` gives an expression for the scope, at a span.
    pub(super) fn rewrite(
        self,
        expr: &mut Expr,
        library: &Library,
        scope: impl FnOnce(Span) -> TokenStream,
    ) {
        match (self, expr) {
            (Self::Assignment, Expr::Assign(it)) => check_value(&mut it.right, library),
            (Self::ClosureOverTemps, Expr::Closure(closure)) => infer_lifetimes(closure, library),
            (Self::MixedParts, Expr::Call(call)) => {
                let scope = scope(call.func.span());
                unify_parts(call, library, &scope);
            }
            _ => unreachable!("rewriting its parts leaves an expression of the same kind"),
        }
    }
}

fn check_value(value: &mut Expr, library: &Library) {
    // Errors are then reported at the user's own tokens.
    let function = respan(quote!(#library::__private::stored), value.span());
    *value = Expr::Verbatim(quote_spanned!(value.span()=> #function(#value)));
}

/// The array in `cat(&[…], dim)` or `einsum(equation, &[…])`.
fn parts_of(call: &mut ExprCall) -> Option<&mut syn::ExprArray> {
    call.args.iter_mut().find_map(|argument| match argument {
        Expr::Reference(syn::ExprReference { expr, .. }) => match &mut **expr {
            Expr::Array(array) => Some(array),
            _ => None,
        },
        _ => None,
    })
}

fn unify_parts(call: &mut ExprCall, library: &Library, scope: &TokenStream) {
    for argument in &mut call.args {
        if let Expr::Reference(syn::ExprReference { expr, .. }) = argument
            && let Expr::Array(array) = &**expr
        {
            // A method finds its way through references and smart pointers, as the array's coercions did.
            let parts = array.elems.iter().map(|part| {
                let receiver = quote!((#part));
                quote_spanned!(part.span()=> .and(#receiver.__part()))
            });
            **expr = Expr::Verbatim(
                quote!(#library::__private::Parts::default() #(#parts)* .in_scope(#scope)),
            );
        }
    }
}

/// Whether a parameter is `a: Temp` or `a: Temp<'_>`.
fn is_elided_temp(input: &Pat, library: &Library) -> bool {
    let Pat::Type(syn::PatType { ty, .. }) = input else { return false };
    let Type::Path(declared) = &**ty else { return false };
    let is_elided =
        |it: &GenericArgument| matches!(it, GenericArgument::Lifetime(it) if it.ident == "_");
    library.names(&declared.path, "Temp")
        && declared.path.segments.last().is_some_and(|last| match &last.arguments {
            PathArguments::AngleBracketed(arguments) => arguments.args.iter().all(is_elided),
            _ => true,
        })
}

/// `|a: Temp| body` becomes `|given| { let a: Temp = given; body }`, where the lifetime is inferred.
fn infer_lifetimes(closure: &mut ExprClosure, library: &Library) {
    let mut lets = TokenStream::new();
    for (at, input) in closure.inputs.iter_mut().enumerate() {
        if is_elided_temp(input, library) {
            let given = format_ident!("given{at}", span = Span::mixed_site());
            lets.extend(quote!(let #input = #given;));
            *input = parse_quote!(#given);
        }
    }
    let body = match &*closure.body {
        Expr::Block(body) if body.label.is_none() && body.attrs.is_empty() => {
            body.block.stmts.iter().map(ToTokens::to_token_stream).collect()
        }
        body => body.to_token_stream(),
    };
    *closure.body = Expr::Verbatim(quote!({ #lets #body }));
}
