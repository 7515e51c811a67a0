//! The path to the library: where expansions point, and which of the user's paths mean it.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Ident, Path};

#[derive(Clone)]
pub(crate) struct Library {
    root: TokenStream,
    /// The segments of the `crate = PATH` option.
    alias: Vec<String>,
}

impl Library {
    /// `root` is `$crate` where a macro has one.
    pub(crate) fn new(option: Option<&Path>, root: Option<TokenStream>) -> Self {
        Self {
            root: option.map(Path::to_token_stream).or(root).unwrap_or_else(|| quote!(::torch)),
            alias: option
                .iter()
                .flat_map(|path| &path.segments)
                .map(|segment| segment.ident.to_string())
                .collect(),
        }
    }

    /// The item's name, if `path` is spelled through the library, as `torch::randn` is.
    pub(crate) fn qualified<'a>(&self, path: &'a Path) -> Option<&'a Ident> {
        let modules = modules(path);
        let ours = modules == ["torch"] || (!modules.is_empty() && modules == self.alias);
        path.segments.last().map(|last| &last.ident).filter(|_| ours)
    }

    /// Whether `path` is the library's `name`, imported or spelled out.
    pub(crate) fn names(&self, path: &Path, name: &str) -> bool {
        let modules = modules(path);
        let modules = modules.strip_suffix(&["prelude".to_owned()]).unwrap_or(&modules);
        let ours = modules.last().is_none_or(|module| module == "torch") || modules == self.alias;
        ours && path.segments.last().is_some_and(|last| last.ident == name)
    }
}

fn modules(path: &Path) -> Vec<String> {
    path.segments
        .iter()
        .take(path.segments.len().saturating_sub(1))
        .map(|segment| segment.ident.to_string())
        .collect()
}

impl ToTokens for Library {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        self.root.to_tokens(tokens);
    }
}
