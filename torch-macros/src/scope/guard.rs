//! The variable that a scope's `Temp`s borrow from, named and placed for the borrow checker's errors.

use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::Ident;

pub(super) struct Guard(Ident);

impl Guard {
    /// A leak then reads "`a_temp_without_escape` does not live long enough". The compiler prints
    /// only names that have a user's span, which has no hygiene, so the name avoids all in `tokens`.
    pub(super) fn new(body: &Group, tokens: &TokenStream) -> Self {
        let mut name = "a_temp_without_escape".to_owned();
        while mentions(tokens.clone(), &name) {
            name.push('_');
        }
        Self(Ident::new(&name, body.span_open()))
    }

    /// The scope, borrowed at the user's token `at`, which a leak's error then underlines.
    pub(super) fn scope_at(&self, at: Span) -> TokenStream {
        let span = self.0.span().located_at(at);
        let guard = Ident::new(&self.0.to_string(), span);
        quote_spanned!(span=> #guard.scope())
    }

    /// The scope as a `Copy` variable, which a `move` closure can capture in place of the guard.
    pub(super) fn handle() -> Ident {
        Ident::new("this_scope", Span::mixed_site())
    }

    /// Binds [`Self::handle`], if the body uses it.
    pub(super) fn bind_handle(&self, used_at: Option<Span>) -> Option<TokenStream> {
        let (handle, scope) = (Self::handle(), self.scope_at(used_at?));
        Some(quote!(let #handle = #scope;))
    }
}

impl ToTokens for Guard {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        self.0.to_tokens(tokens);
    }
}

/// Format strings can name variables too.
fn mentions(tokens: TokenStream, name: &str) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Group(group) => mentions(group.stream(), name),
        TokenTree::Punct(_) => false,
        word => word.to_string().contains(name),
    })
}
