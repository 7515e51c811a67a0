//! `#[derive(Escape)]`: from `Out<Temp>` to `Out<Tensor>`.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Attribute, DeriveInput, Fields, GenericParam, Ident, Path};

use crate::derive::{self, names_any};
use crate::function::regroup;
use crate::library::Library;

pub(crate) fn expand(item: TokenStream) -> syn::Result<TokenStream> {
    let mut input: DeriveInput = syn::parse2(item)?;
    let library = derive::library(&input, "escape")?;
    let tensors = tensor_parameters(&mut input)?;
    let name = &input.ident;

    let variants = derive::variants(&input, "Escape")?.into_iter();
    let arms = variants
        .map(|(path, fields)| arm(path, fields, &tensors, &library))
        .collect::<syn::Result<Vec<_>>>()?;

    // The owned type must meet the same bounds as the declared one.
    let owned = |tokens: TokenStream| substitute(tokens, &tensors, &library);
    let mut bounds: Vec<_> = input
        .generics
        .where_clause
        .iter()
        .flat_map(|clause| &clause.predicates)
        .map(ToTokens::to_token_stream)
        .collect();
    bounds.extend(
        input
            .generics
            .type_params()
            .map(|syn::TypeParam { ident, bounds, .. }| quote!(#ident: #bounds)),
    );
    let owned_bounds =
        bounds.iter().filter(|bound| names_any((*bound).clone(), &tensors)).cloned().map(owned);
    let (parameters, arguments, clause) = input.generics.split_for_impl();
    let (declared_bounds, owned_arguments) =
        (clause.iter().flat_map(|clause| &clause.predicates), owned(arguments.to_token_stream()));
    Ok(quote! {
        #[automatically_derived]
        impl #parameters #library::Escape for #name #arguments
        where #(#tensors: #library::Escape,)* #(#declared_bounds,)* #(#owned_bounds,)*
        {
            type Owned = #name #owned_arguments;

            fn escape(self) -> <Self as #library::Escape>::Owned {
                match self { #(#arms)* }
            }
        }
    })
}

fn own(attrs: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attrs.iter().filter(|attr| attr.path().is_ident("escape"))
}

/// The type parameters that are not marked `#[escape(plain)]`, whose marks this removes.
fn tensor_parameters(input: &mut DeriveInput) -> syn::Result<Vec<Ident>> {
    let mut tensors = Vec::new();
    for parameter in &mut input.generics.params {
        let GenericParam::Type(parameter) = parameter else { continue };
        match own(&parameter.attrs).next() {
            None => tensors.push(parameter.ident.clone()),
            Some(attr) if attr.parse_args::<Ident>().is_ok_and(|word| word == "plain") => {}
            Some(attr) => {
                return Err(syn::Error::new_spanned(
                    attr,
                    "unknown option; for a parameter that is no tensor, write `#[escape(plain)]`",
                ));
            }
        }
        parameter.attrs.retain(|attr| !attr.path().is_ident("escape"));
    }
    Ok(tensors)
}

/// Escapes the fields whose type names a tensor parameter, and moves the others.
fn arm(
    path: Path,
    fields: &Fields,
    tensors: &[Ident],
    library: &Library,
) -> syn::Result<TokenStream> {
    let (mut bindings, mut values) = (Vec::new(), Vec::new());
    for (position, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
        let declared = field.ty.to_token_stream();
        if names_any(declared.clone(), &[Ident::new("Temp", Span::call_site())]) {
            let message = "a `Temp` field cannot become a `Tensor`; make the type generic over the tensor, as in `struct Out<T> { x: T }`";
            return Err(syn::Error::new_spanned(&field.ty, message));
        }
        if let Some(attr) = own(&field.attrs).next() {
            return Err(syn::Error::new_spanned(
                attr,
                "fields take no `#[escape]`; one that names no tensor parameter is moved as it is",
            ));
        }
        let binding = format_ident!(
            "field{position}",
            span = field.ty.span().resolved_at(Span::mixed_site())
        );
        bindings.push(quote!(#member: #binding));
        values.push(match names_any(declared, tensors) {
            true => quote_spanned!(binding.span()=> #member: #library::Escape::escape(#binding)),
            false => quote!(#member: #binding),
        });
    }
    Ok(quote!(#path { #(#bindings),* } => #path { #(#values),* },))
}

/// Puts each tensor parameter's owned type in its place.
fn substitute(tokens: TokenStream, tensors: &[Ident], library: &Library) -> TokenStream {
    let each = tokens.into_iter().map(|token| match token {
        TokenTree::Ident(ident) if tensors.contains(&ident) => {
            quote!(<#ident as #library::Escape>::Owned)
        }
        TokenTree::Group(group) => {
            regroup(&group, substitute(group.stream(), tensors, library)).into_token_stream()
        }
        other => other.into(),
    });
    each.collect()
}
