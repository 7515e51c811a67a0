//! Lets the runtime write each op once, as a method of `Temp<'s>`.
//!
//! Every method gets `#[track_caller]`. Each public one also names itself for errors and profiles,
//! and gets a twin on `Tensor` that runs it as a scope of one op, unless the attribute says `no_twins`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{FnArg, ImplItem, ImplItemFn, ItemImpl, Signature, Visibility, parse_quote};

/// The ops that `autocast` runs in halves. It converts all their operands.
#[rustfmt::skip]
const IN_HALVES: &[&str] = &[
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear",
    "matmul", "scaled_dot_product_attention",
];

/// Those that it runs in `F32`, since their results need its range. It converts their receivers, and a recurrent
/// layer's weights and states. Other operands follow by promotion.
#[rustfmt::skip]
const IN_F32: &[&str] = &[
    "acos", "asin", "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosh", "cross_entropy",
    "cumprod", "cumsum", "exp", "expm1", "fft", "fft2", "group_norm", "gru", "huber_loss", "l1_loss",
    "layer_norm", "linear_scan", "log", "log10", "log1p", "log2", "log_softmax", "logsumexp", "lstm", "mse_loss", "nll_loss", "norm",
    "norm_dim", "normalize", "pow", "prod", "prod_dim", "reciprocal", "rfft", "rfft2", "rms_norm", "rnn_relu",
    "rnn_tanh", "rsqrt", "sinh", "softmax", "softplus", "stft", "sum", "sum_dim", "tan",
];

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
            let first = [Some(enter), autocast(&method.sig, &name)];
            method.block.stmts.splice(0..0, first.into_iter().flatten());
        }
    }
    quote! {
        #block
        impl crate::Tensor { #(#twins)* }
    }
}

/// Under `autocast`, the op calls itself with converted operands.
fn autocast(sig: &Signature, name: &str) -> Option<syn::Stmt> {
    let in_halves = IN_HALVES.contains(&name);
    let dtype = match in_halves {
        true => quote!(torch_shaders::DType::F16),
        false => IN_F32.contains(&name).then(|| quote!(torch_shaders::DType::F32))?,
    };
    let argument = |input: &FnArg| {
        let FnArg::Typed(syn::PatType { pat, ty, .. }) = input else { return None };
        let ty = ty.to_token_stream().to_string();
        Some(if in_halves && ty.contains("WeightOperand") {
            quote!(#pat.weight_arg().floats_as(self.scope(), #dtype))
        } else if in_halves && ty.contains("Operand") {
            quote!(self.scope().lift(#pat).floats_as(#dtype))
        } else if ty.contains("Self") || ty.contains("Recurrence") {
            quote!(#pat.floats_as(#dtype))
        } else {
            quote!(#pat)
        })
    };
    let (op, arguments) = (&sig.ident, sig.inputs.iter().filter_map(argument));
    Some(parse_quote! {
        if let Some(_off) = crate::autocast::Autocast::of(#name) {
            use crate::autocast::Floats as _;
            return self.floats_as(#dtype).#op(#(#arguments),*);
        }
    })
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
