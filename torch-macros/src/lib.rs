//! The macros of torch-scope. Programs use them through that package, whose docs describe them.
//!
//! On bad input each gives the error and a stand-in, so that one mistake is one message.

mod derive;
mod errors;
mod escape;
mod function;
mod library;
mod module;
mod options;
mod profiled;
mod scope;
mod shapes;
mod tensor_ops;

use proc_macro::TokenStream;

#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn scoped(options: TokenStream, item: TokenStream) -> TokenStream {
    scope::attribute::expand(options.into(), item.into()).into()
}

#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn profiled(options: TokenStream, item: TokenStream) -> TokenStream {
    profiled::expand(options.into(), item.into()).into()
}

#[allow(missing_docs)]
#[proc_macro_derive(Escape, attributes(escape))]
pub fn derive_escape(item: TokenStream) -> TokenStream {
    escape::expand(item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

#[allow(missing_docs)]
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(item: TokenStream) -> TokenStream {
    module::expand(item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// The body of `scope!` and `try_scope!`, which put `[$crate]` or `[$crate] try` first.
#[doc(hidden)]
#[proc_macro]
pub fn scope_block(input: TokenStream) -> TokenStream {
    scope::block::expand(input.into()).into()
}

/// The body of `expect_shape!`.
#[doc(hidden)]
#[proc_macro]
pub fn shape_check(input: TokenStream) -> TokenStream {
    shapes::contract::expand(input.into()).into()
}

/// For the runtime's own `impl Temp` blocks: see the `tensor_ops` module.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn tensor_ops(no_twins: TokenStream, item: TokenStream) -> TokenStream {
    tensor_ops::expand(syn::parse_macro_input!(item), no_twins.is_empty()).into()
}
