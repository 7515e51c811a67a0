//! `#[profiled]`: a span around a function, an `async fn`, or every method of an `impl`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, FnArg, ImplItem, ItemImpl, Pat, ReturnType, Type, parse_quote};

use crate::errors::Errors;
use crate::function::{Function, as_tail};
use crate::library::Library;
use crate::options::Options;

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut errors = Errors::default();
    let options = Options::parse(options, &["name", "crate"], &mut errors);
    let library = Library::new(options.library.as_ref(), None);
    let name = options.name.as_ref().map(syn::LitStr::value);
    let expansion = match syn::parse2::<ItemImpl>(item.clone()) {
        Ok(block) => Some(methods(block, name, &library)),
        Err(_) => Function::under(
            "#[profiled]",
            "a function or an `impl` block; for part of a body, write `profile_span!(\"name\");`",
            &item,
            &mut errors,
        )
        .map(|function| one_function(function, name, &library)),
    };
    let item = expansion.filter(|_| cfg!(feature = "profiler")).unwrap_or(item);
    quote!(#errors #item)
}

fn has(attrs: &[Attribute], name: &str) -> bool {
    attrs.iter().any(|attr| attr.path().segments.last().is_some_and(|last| last.ident == name))
}

fn attribute(name: &str, library: &Library) -> Attribute {
    parse_quote!(#[#library::profiled(name = #name, crate = #library)])
}

/// Each method is named `Type::method`, unless it has an attribute of its own.
fn methods(mut block: ItemImpl, name: Option<String>, library: &Library) -> TokenStream {
    let owner = name.unwrap_or_else(|| type_name(&block.self_ty));
    for item in &mut block.items {
        if let ImplItem::Fn(method) = item
            && method.sig.constness.is_none()
            && !has(&method.attrs, "profiled")
        {
            method
                .attrs
                .push(attribute(&format!("{owner}::{}", method.sig.ident.unraw()), library));
        }
    }
    block.into_token_stream()
}

fn type_name(of: &Type) -> String {
    match of {
        Type::Path(path) => {
            path.path.segments.last().map(|last| last.ident.unraw().to_string()).unwrap_or_default()
        }
        Type::Group(syn::TypeGroup { elem, .. })
        | Type::Reference(syn::TypeReference { elem, .. }) => type_name(elem),
        _ => of.to_token_stream().to_string(),
    }
}

fn one_function(mut function: Function, name: Option<String>, library: &Library) -> TokenStream {
    let name = name.unwrap_or_else(|| function.sig.ident.unraw().to_string());
    // In either order the span goes around the scope, so that it includes the scope's exit.
    if has(&function.attrs, "scoped") {
        function.attrs.push(attribute(&name, library));
        return function.into_token_stream();
    }
    let body = as_tail(&function.body);
    if function.sig.asyncness.is_none() {
        let span = syn::Ident::new("_span", Span::mixed_site());
        return function
            .with_body(quote!(let #span = #library::__private::Span::enter(#name); #body));
    }

    let rebindings = rebind_parameters(&mut function);
    // An `async` block has no declared type, which `?` and coercions in the body need.
    let declare = match function.sig.output.clone() {
        ReturnType::Type(_, mut declared) if !matches!(*declared, Type::Never(_)) => {
            InferImplTrait.visit_type_mut(&mut declared);
            quote!(if false { return #library::__private::never::<#declared>(); })
        }
        _ => TokenStream::new(),
    };
    function.with_body(quote! {
        #library::__private::Instrumented::new(#name, ::core::pin::pin!(async move { #(#rebindings)* #declare #body })).await
    })
}

/// Moves the parameters into the inner future in order, so that they drop as they would have.
fn rebind_parameters(function: &mut Function) -> Vec<TokenStream> {
    let typed = function
        .sig
        .inputs
        .iter_mut()
        .filter_map(|input| if let FnArg::Typed(typed) = input { Some(typed) } else { None });
    let rebind = |(position, parameter): (usize, &mut syn::PatType)| {
        let conditions: Vec<_> =
            parameter.attrs.iter().filter(|attr| attr.path().is_ident("cfg")).collect();
        match &mut *parameter.pat {
            Pat::Ident(name) if name.by_ref.is_none() && name.subpat.is_none() => {
                let (mutability, name) = (name.mutability.take(), &name.ident);
                quote!(#(#conditions)* let #mutability #name = #name;)
            }
            pattern => {
                let whole = format_ident!("argument{position}", span = Span::mixed_site());
                let pattern = std::mem::replace(pattern, parse_quote!(#whole));
                quote!(#(#conditions)* #[allow(unused_mut)] let mut #whole = #whole; #(#conditions)* let #pattern = #whole;)
            }
        }
    };
    typed.enumerate().map(rebind).collect()
}

struct InferImplTrait;

impl VisitMut for InferImplTrait {
    fn visit_type_mut(&mut self, declared: &mut Type) {
        match declared {
            Type::ImplTrait(_) => *declared = parse_quote!(_),
            _ => visit_mut::visit_type_mut(self, declared),
        }
    }
}

#[cfg(test)]
mod tests {
    use quote::quote;

    #[test]
    fn without_the_feature_the_item_is_left_bare() {
        for item in [
            quote!(
                fn f() -> u8 {
                    1
                }
            ),
            quote!(
                async fn f() {}
            ),
            quote!(impl T { fn f() {} }),
        ] {
            let bare =
                super::expand(quote!(name = "x"), item.clone()).to_string() == item.to_string();
            assert_eq!(bare, !cfg!(feature = "profiler"));
        }
    }
}
