//! Rewrites inside other macros' arguments, whose grammar only they know.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::visit_mut::VisitMut;
use syn::{Block, Expr, Path, Stmt, Token};

use super::body::Rewriter;
use crate::function::regroup;

/// Reads `tokens` as expressions, or else as statements, or else token by token.
pub(super) fn rewrite(rewriter: &mut Rewriter, tokens: TokenStream) -> TokenStream {
    if let Ok(mut list) = Punctuated::<Expr, Token![,]>::parse_terminated.parse2(tokens.clone()) {
        list.iter_mut().for_each(|expr| rewriter.visit_expr_mut(expr));
        list.into_token_stream()
    } else if let Ok(mut statements) = Block::parse_within.parse2(tokens.clone()) {
        statements.iter_mut().for_each(|statement| rewriter.visit_stmt_mut(statement));
        statements.iter().flat_map(Stmt::to_token_stream).collect()
    } else {
        scan(rewriter, tokens)
    }
}

/// Looks behind each group for a macro's or a creator's path.
fn scan(rewriter: &mut Rewriter, tokens: TokenStream) -> TokenStream {
    let mut out: Vec<TokenTree> = Vec::new();
    for token in tokens {
        let TokenTree::Group(group) = &token else {
            out.push(token);
            continue;
        };
        let is_macro = matches!(out.last(), Some(TokenTree::Punct(bang)) if bang.as_char() == '!');
        let end = out.len() - usize::from(is_macro);
        let start = path_start(&out[..end]);
        let path = syn::parse2::<Path>(out[start..end].iter().cloned().collect());
        let is_call = path.is_ok_and(|path| {
            is_macro || (group.delimiter() == Delimiter::Parenthesis && rewriter.is_creator(&path))
        });
        match is_call.then(|| syn::parse2(out[start..].iter().chain([&token]).cloned().collect())) {
            Some(Ok(mut call)) => {
                rewriter.visit_expr_mut(&mut call);
                out.truncate(start);
                out.extend(call.into_token_stream());
            }
            _ => out.push(regroup(group, rewrite(rewriter, group.stream())).into()),
        }
    }
    out.into_iter().collect()
}

/// Where the `a::b::c` that `tokens` end with begins.
fn path_start(tokens: &[TokenTree]) -> usize {
    use TokenTree::{Ident, Punct};
    match tokens {
        [.., Ident(_), Punct(a), Punct(b), Ident(_)]
            if a.as_char() == ':' && b.as_char() == ':' =>
        {
            path_start(&tokens[..tokens.len() - 3])
        }
        [.., Ident(_)] => tokens.len() - 1,
        _ => tokens.len(),
    }
}
