//! `#[derive(Module)]`: a module whose fields are modules, under their own names.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{DeriveInput, Field, LitStr, Member};

use crate::derive::{self, names_any};

pub(crate) fn expand(item: TokenStream) -> syn::Result<TokenStream> {
    let input: DeriveInput = syn::parse2(item)?;
    let library = derive::library(&input, "module")?;
    let parameters: Vec<_> =
        input.generics.type_params().map(|parameter| parameter.ident.clone()).collect();
    let [path, visitor, setting] = ["path", "visitor", "setting"]
        .map(|name| format_ident!("{name}", span = Span::mixed_site()));
    let (mut visits, mut settings, mut bounds) = (Vec::new(), Vec::new(), Vec::new());

    for (variant, fields) in derive::variants(&input, "Module")? {
        let (mut bindings, mut children) = (Vec::new(), Vec::new());
        for (position, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
            // A wrapper of one module adds nothing to its names.
            let default = match &member {
                Member::Named(name) => name.unraw().to_string(),
                Member::Unnamed(_) if fields.len() == 1 => String::new(),
                Member::Unnamed(_) => position.to_string(),
            };
            let Some(name) = name_of(field, default)? else { continue };
            let (declared, span) = (&field.ty, field.ty.span().resolved_at(Span::mixed_site()));
            let binding = format_ident!("field{position}", span = span);
            bindings.push(quote!(#member: #binding));
            children.push(quote!(#binding, &#library::__private::child(#path, #name)));
            if names_any(declared.to_token_stream(), &parameters) {
                bounds.push(quote!(#declared: #library::nn::Module));
            }
        }
        let arm = |method: TokenStream, last: &syn::Ident| quote!(#variant { #(#bindings,)* .. } => { #(#library::nn::Module::#method(#children, #last);)* });
        visits.push(arm(quote!(visit), &visitor));
        settings.push(arm(quote!(configure), &setting));
    }

    let name = &input.ident;
    let (generics, arguments, clause) = input.generics.split_for_impl();
    let declared = clause.iter().flat_map(|clause| &clause.predicates);
    Ok(quote! {
        #[automatically_derived]
        impl #generics #library::nn::Module for #name #arguments where #(#declared,)* #(#bounds,)* {
            fn visit(&self, #path: &str, #visitor: &mut dyn ::core::ops::FnMut(&str, &#library::Param)) {
                match self { #(#visits)* }
            }

            fn configure(&mut self, #path: &str, #setting: #library::nn::Setting) {
                match self { #(#settings)* }
            }
        }
    })
}

/// The field's name in a state dict, or `None` if it is skipped.
fn name_of(field: &Field, default: String) -> syn::Result<Option<String>> {
    let mut given = None;
    for attr in field.attrs.iter().filter(|attr| attr.path().is_ident("module")) {
        attr.parse_nested_meta(|option| {
            let name = match option.path.get_ident().map(ToString::to_string).as_deref() {
                Some("skip") => None,
                Some("name") => Some(option.value()?.parse::<LitStr>()?.value()),
                _ => return Err(option.error("unknown option; write `skip` or `name = \"…\"`")),
            };
            match given.replace(name) {
                Some(_) => {
                    Err(option.error("a field is skipped or has one name; remove an option"))
                }
                None => Ok(()),
            }
        })?;
    }
    Ok(given.unwrap_or(Some(default)))
}
