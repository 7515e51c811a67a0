//! The `name = value` options that the macros share.

use proc_macro2::TokenStream;
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Expr, Ident, LitStr, Path, Token};

use crate::errors::Errors;

/// Every option of every macro. Each macro says which it takes.
#[derive(Default)]
pub(crate) struct Options {
    pub(crate) fallible: bool,
    pub(crate) budget: Option<Expr>,
    pub(crate) fit: Option<Expr>,
    pub(crate) device: Option<Expr>,
    pub(crate) name: Option<LitStr>,
    pub(crate) library: Option<Path>,
    seen: Vec<String>,
}

impl Options {
    /// Parses a whole list. After a bad option, those before it still hold.
    pub(crate) fn parse(tokens: TokenStream, allowed: &[&str], errors: &mut Errors) -> Self {
        let mut options = Self::default();
        let parser = |input: ParseStream| {
            while !input.is_empty() {
                options.parse_one(input, allowed)?;
                if !input.is_empty() && input.parse::<Token![,]>().is_err() {
                    return Err(input.error("expected a comma between options"));
                }
            }
            Ok(())
        };
        errors.ok(parser.parse2(tokens));
        options
    }

    pub(crate) fn parse_one(&mut self, input: ParseStream, allowed: &[&str]) -> syn::Result<()> {
        let usages =
            allowed.iter().map(|name| format!("`{}`", usage(name))).collect::<Vec<_>>().join(", ");
        let key = Ident::parse_any(input).map_err(|error| {
            syn::Error::new(error.span(), format!("expected an option; write one of {usages}"))
        })?;
        let name = key.to_string();
        let fail = |message: String| Err(syn::Error::new(key.span(), message));
        if !allowed.contains(&&*name) {
            return fail(format!("unknown option `{name}`; write one of {usages}"));
        }
        if self.seen.contains(&name) {
            return fail(format!("`{name}` is given twice; remove one"));
        }
        if matches!(&*name, "budget" | "fit") && (self.budget.is_some() || self.fit.is_some()) {
            return fail("`fit` is a budget too; write only one of `budget` and `fit`".to_owned());
        }
        if name == "try" && input.peek(Token![=]) {
            return fail("`try` takes no value; write `try` alone".to_owned());
        }
        if name != "try" && (input.parse::<Token![=]>().is_err() || input.is_empty()) {
            return fail(format!("`{name}` needs a value; write `{}`", usage(&name)));
        }
        let expected = |what: &str, error: syn::Error| {
            syn::Error::new(error.span(), format!("expected {what}; write `{}`", usage(&name)))
        };
        match &*name {
            "try" => self.fallible = true,
            "budget" => self.budget = Some(input.parse()?),
            "fit" => self.fit = Some(input.parse()?),
            "device" => self.device = Some(input.parse()?),
            "name" => self.name = Some(input.parse().map_err(|error| expected("a string", error))?),
            _ => {
                self.library = Some(
                    Path::parse_mod_style(input)
                        .map_err(|error| expected("a path without quotes", error))?,
                )
            }
        }
        self.seen.push(name);
        Ok(())
    }
}

fn usage(name: &str) -> &'static str {
    match name {
        "try" => "try",
        "budget" => "budget = BYTES",
        "fit" => "fit = BYTES",
        "device" => "device = EXPR",
        "name" => "name = \"…\"",
        _ => "crate = PATH",
    }
}
