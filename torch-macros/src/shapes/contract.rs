//! A list such as `agents, 64`, and the statement that checks a shape against it.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Expr, Ident, LitInt, Path, Token};

use crate::errors::Errors;
use crate::library::Library;

pub(crate) struct Contract {
    pub(super) entries: Vec<Entry>,
    span: Span,
}

pub(super) enum Entry {
    Size(usize),
    /// `_`.
    Any,
    /// `..`.
    Rest,
    /// A name's first use.
    New(Ident),
    /// A name that is new unless a macro, or a statement under `#[cfg]`, has declared it. The compiler decides:
    /// the function starts with a stand-in of that name that is `None`, and any real variable hides it.
    Doubtful(Ident),
    /// A variable or a constant, with words such as "axis 0 of `seen`" if a contract has bound it.
    Known(Path, Option<String>),
}

impl Parse for Entry {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let entry = if input.peek(LitInt) {
            Self::Size(input.parse::<LitInt>()?.base10_parse()?)
        } else if input.parse::<Option<Token![_]>>()?.is_some() {
            Self::Any
        } else if input.parse::<Option<Token![..]>>()?.is_some() {
            Self::Rest
        } else if input.parse::<Option<Token![let]>>()?.is_some() {
            Self::New(input.parse()?)
        } else if input.parse::<Option<Token![?]>>()?.is_some() {
            Self::Doubtful(input.parse()?)
        } else {
            // `#[scoped]` passes on where a name was bound as `@ "origin" name`.
            let has_origin = input.parse::<Option<Token![@]>>()?.is_some();
            let origin = has_origin.then(|| input.parse::<syn::LitStr>()).transpose()?;
            let path = Path::parse_mod_style(input)
                .map_err(|error| syn::Error::new(error.span(), ENTRIES))?;
            Self::Known(path, origin.map(|it| it.value()))
        };
        if input.is_empty() || input.peek(Token![,]) {
            Ok(entry)
        } else {
            Err(input.error(ENTRIES))
        }
    }
}

const ENTRIES: &str = "an entry of a shape is a number, a name, `_` or `..`; work out any other size in a constant or a `let`";

impl Parse for Contract {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let span = input.span();
        let entries: Vec<_> =
            Punctuated::<Entry, Token![,]>::parse_terminated(input)?.into_iter().collect();
        match entries.iter().filter(|it| matches!(it, Entry::Rest)).count() {
            0 | 1 => Ok(Self { entries, span }),
            _ => Err(syn::Error::new(
                span,
                "a shape can have only one `..`; write `_` for a single dimension",
            )),
        }
    }
}

impl Entry {
    pub(super) fn text(&self) -> String {
        match self {
            Self::Size(size) => size.to_string(),
            Self::Any => "_".to_owned(),
            Self::Rest => "..".to_owned(),
            Self::New(name) | Self::Doubtful(name) => name.unraw().to_string(),
            Self::Known(path, _) => path.to_token_stream().to_string().replace(' ', ""),
        }
    }

    /// The variable that it declares.
    fn binding(&self) -> Option<&Ident> {
        if let Self::New(name) | Self::Doubtful(name) = self { Some(name) } else { None }
    }

    fn tokens(&self) -> TokenStream {
        match self {
            Self::New(name) => quote!(let #name),
            Self::Doubtful(name) => quote!(? #name),
            Self::Known(path, None) => quote!(#path),
            Self::Known(path, Some(origin)) => quote!(@ #origin #path),
            other => other.text().parse().expect("these are tokens"),
        }
    }
}

impl Contract {
    pub(super) fn text(&self) -> String {
        format!("[{}]", self.entries.iter().map(Entry::text).collect::<Vec<_>>().join(", "))
    }

    /// The axis that an entry is for. After a `..`, that counts from the end.
    pub(super) fn axis(&self, at: usize) -> i64 {
        let is_after_rest = self.entries[..at].iter().any(|it| matches!(it, Entry::Rest));
        at as i64 - if is_after_rest { self.entries.len() as i64 } else { 0 }
    }

    /// The statement that checks the shape of `subject`, which messages call `name`, and binds the new names.
    pub(super) fn check(
        &self,
        library: &Library,
        subject: &TokenStream,
        name: &str,
    ) -> TokenStream {
        let entry = |(at, entry): (usize, &Entry)| {
            let text = entry.text();
            let binds_it = |other: &Entry| other.binding().is_some() && other.text() == text;
            let variant = match (entry, self.entries[..at].iter().position(binds_it)) {
                (Entry::Size(size), _) => quote!(Size(#size)),
                (Entry::Rest, _) => quote!(Rest),
                (_, Some(first)) => quote!(Again(#text, #first)),
                (Entry::Any | Entry::New(_), _) => quote!(Any),
                (Entry::Doubtful(name), None) => {
                    let size = Ident::new("size", Span::mixed_site());
                    return quote!(match ::core::option::Option::<usize>::from(#name) {
                        ::core::option::Option::Some(#size) => #library::__private::ShapeEntry::Named(#text, #size, ""),
                        ::core::option::Option::None => #library::__private::ShapeEntry::Any,
                    });
                }
                (Entry::Known(path, origin), None) => {
                    let origin = origin.as_deref().unwrap_or("");
                    quote!(Named(#text, #path, #origin))
                }
            };
            quote!(#library::__private::ShapeEntry::#variant)
        };
        let (entries, text) = (self.entries.iter().enumerate().map(entry), self.text());
        // A failure is then reported at the user's own line.
        let check = quote_spanned!(Span::mixed_site().located_at(self.span)=>
            #library::__private::check_shape(#name, #text, &(#subject).shape(), [#(#entries),*])
        );
        let binding = |(at, entry): (usize, &Entry)| match entry.binding() {
            Some(name) if !self.entries[..at].iter().any(|it| it.text() == entry.text()) => {
                quote!(#name)
            }
            _ => quote!(_),
        };
        let names = self.entries.iter().enumerate().map(binding);
        match self.entries.iter().any(|it| it.binding().is_some()) {
            true => quote!(#[allow(unused_variables)] let [#(#names),*] = #check;),
            false => quote!({ #check; }),
        }
    }
}

/// The input of `expect_shape!`: `x, [agents, 64]`.
pub(super) struct Expectation {
    pub(super) subject: Expr,
    pub(super) contract: Contract,
    /// `#[scoped]` puts `@` before the input of one that stands where no `let` can, as in a match arm.
    pub(super) is_statement: bool,
}

impl Parse for Expectation {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        const FORM: &str =
            "`expect_shape!` takes a tensor and a list; write `expect_shape!(x, [agents, 64])`";
        let is_statement = input.parse::<Option<Token![@]>>()?.is_none();
        let subject = input.parse().map_err(|error| syn::Error::new(error.span(), FORM))?;
        if input.parse::<Option<Token![,]>>()?.is_none() || !input.peek(syn::token::Bracket) {
            return Err(input.error(FORM));
        }
        let list;
        syn::bracketed!(list in input);
        input.parse::<Option<Token![,]>>()?;
        Ok(Self { subject, contract: list.parse()?, is_statement })
    }
}

impl ToTokens for Expectation {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let (subject, entries) = (&self.subject, self.contract.entries.iter().map(Entry::tokens));
        let mark = (!self.is_statement).then(|| quote!(@));
        tokens.extend(quote_spanned!(self.contract.span=> #mark #subject, [#(#entries),*]));
    }
}

/// `expect_shape!`, which puts `[$crate]` first.
pub(crate) fn expand(input: TokenStream) -> TokenStream {
    let (mut tokens, mut errors) = (input.into_iter(), Errors::default());
    let Some(proc_macro2::TokenTree::Group(root)) = tokens.next() else {
        return TokenStream::new();
    };
    let Some(Expectation { subject, contract, is_statement }) =
        errors.ok(syn::parse2(tokens.collect()))
    else {
        return quote!(#errors);
    };
    let check = contract.check(
        &Library::new(None, Some(root.stream())),
        &quote!(#subject),
        &subject_name(&subject),
    );
    if is_statement { check } else { quote!({ #check }) }
}

pub(super) fn subject_name(subject: &Expr) -> String {
    let text = subject.to_token_stream().to_string();
    text.split_whitespace().collect::<Vec<_>>().join(" ").replace(" . ", ".")
}
