//! Lets the runtime write each op once, as a method of `Temp<'s>`.
//!
//! Every method gets `#[track_caller]`. Each public one also names itself for errors and profiles,
//! and gets a twin on `Tensor` that runs it as a scope of one op, unless the attribute says `no_twins`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{FnArg, ImplItem, ImplItemFn, ItemImpl, Visibility, parse_quote};

pub(crate) fn expand(mut block: ItemImpl, has_twins: bool) -> TokenStream {
    let mut twins = Vec::new();
    for item in &mut block.items {
        let ImplItem::Fn(method) = item else { continue };
        method.attrs.push(parse_quote!(#[track_caller]));
        if matches!(method.vis, Visibility::Public(_)) {
            let name = method.sig.ident.to_string();
            let enter: syn::Stmt = parse_quote!(let _call = crate::scope::Call::enter(#name););
            method
                .attrs
                .push(parse_quote!(#[must_use = "an op does nothing unless its result is used"]));
            method.attrs.push(parse_quote!(#[allow(clippy::should_implement_trait)]));
            twins.extend(has_twins.then(|| twin(method, &enter)));
            method.block.stmts.insert(0, enter);
        }
    }
    quote! {
        #block
        impl crate::Tensor { #(#twins)* }
    }
}

fn twin(ImplItemFn { attrs, sig, .. }: &ImplItemFn, enter: &syn::Stmt) -> TokenStream {
    let name = &sig.ident;
    let parameters: Vec<_> = sig
        .inputs
        .iter()
        .filter_map(|input| if let FnArg::Typed(typed) = input { Some(typed) } else { None })
        .collect();
    let arguments = parameters.iter().map(|parameter| &parameter.pat);
    let (mut generics, output) = (sig.generics.clone(), &sig.output);
    if sig.inputs.to_token_stream().to_string().contains("'s") {
        generics.params.insert(0, parse_quote!('s));
    }
    quote! {
        #(#attrs)*
        pub fn #name #generics(&self, #(#parameters),*) #output {
            #enter
            let guard = crate::tensor::guard::Guard::for_op(self.device());
            guard.finish_op(guard.any_scope().lift(self).#name(#(#arguments),*))
        }
    }
}
