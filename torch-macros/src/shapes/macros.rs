//! Follows shapes into the macros that a body calls, and tells each `expect_shape!` which of its names are new.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Block, Expr, Macro, Stmt, Token};

use super::contract::{Expectation, subject_name};
use super::follow::{Follower, expected, variable};
use super::mentions;
use super::reach::Exit;
use super::rules::{Shape, Value};
use crate::function::regroup;

/// Macros that declare no variable of their caller's, and have no exit but those in their arguments.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "assert", "assert_eq", "assert_ne", "cfg", "dbg", "debug_assert", "debug_assert_eq", "debug_assert_ne", "eprint",
    "eprintln", "escape", "format", "lift", "panic", "print", "println", "profile_span", "scope", "try_scope",
    "unreachable", "vec", "write", "writeln",
];
/// Crates whose macros are all harmless.
const LOGGERS: &[&str] = &["log", "tracing"];

impl Follower<'_> {
    /// A macro in a statement's place, where it can declare variables.
    pub(super) fn macro_statement(&mut self, call: &mut Macro) {
        if self.library.names(&call.path, "expect_shape") {
            call.tokens = self.expectation(call.tokens.clone(), true);
            return;
        }
        self.macro_call(call);
        if !self.is_harmless(call) {
            self.may_declare(call);
        }
    }

    pub(super) fn may_declare(&mut self, call: &Macro) {
        self.names.forget();
        self.names.doubt_all(call.tokens.clone());
    }

    /// A macro in an expression's place.
    pub(super) fn macro_call(&mut self, call: &mut Macro) -> Value {
        let (library, path) = (self.library, call.path.clone());
        let is = |name| library.names(&path, name);
        let (outer, mut value) = (self.names.mark(), Value::Unknown);
        let tokens = if is("expect_shape") {
            self.expectation(call.tokens.clone(), false)
        } else if is("stringify") {
            return value;
        } else if is("scope") || is("try_scope") {
            self.inner_scope(call.tokens.clone())
        } else if (is("escape") || is("lift"))
            && let Ok(mut inner) = call.parse_body::<Expr>()
        {
            value = match self.expression(&mut inner) {
                Value::Temp(shape) | Value::Operand(shape) if is("lift") => Value::Temp(shape),
                _ if is("lift") => Value::Temp(Shape::UNKNOWN),
                Value::Temp(shape) => Value::Operand(shape),
                _ => Value::Unknown,
            };
            inner.into_token_stream()
        } else {
            if !self.is_harmless(call) {
                self.reach.exit(Exit::Function);
                self.may_declare(call);
            }
            self.conditionally(|this| this.arguments(call.tokens.clone()))
        };
        self.names.end(outer);
        if is("expect_shape") || mentions(call.tokens.clone(), "expect_shape") {
            call.tokens = tokens;
        }
        value
    }

    fn is_harmless(&self, call: &Macro) -> bool {
        let segments = &call.path.segments;
        HARMLESS.iter().any(|name| self.library.names(&call.path, name))
            || (segments.len() == 2 && LOGGERS.iter().any(|name| segments[0].ident == name))
    }

    /// The input of `expect_shape!`, with its new names marked.
    fn expectation(&mut self, tokens: TokenStream, is_statement: bool) -> TokenStream {
        // The macro itself reports what is wrong with one that does not parse.
        let Ok(mut expectation) = syn::parse2::<Expectation>(tokens.clone()) else {
            self.names.forget();
            return tokens;
        };
        expectation.is_statement = is_statement;
        let value = self.expression(&mut expectation.subject);
        let shape = self.resolve(&mut expectation.contract, &subject_name(&expectation.subject));
        let Expectation { subject, contract, .. } = &expectation;
        match variable(subject) {
            Some(name) => self.refine(subject, name, &shape, contract),
            None => _ = self.report(subject, expected(value, &shape, contract)),
        }
        expectation.into_token_stream()
    }

    /// The input of `scope!`: bare statements, or options and `<tensors>` before a block.
    fn inner_scope(&mut self, tokens: TokenStream) -> TokenStream {
        if let Some(statements) = self.statements(tokens.clone()) {
            return statements;
        }
        let mut head: Vec<_> = tokens.clone().into_iter().collect();
        let Some(TokenTree::Group(body)) = head.pop_if(|last| is_braces(last)) else {
            return self.conditionally(|this| this.arguments(tokens));
        };
        let is_open = |token: &TokenTree| is_punct(token, '<');
        let captures = head.iter().rposition(is_open).map_or(&[][..], |at| &head[at..]);
        for pair in captures.windows(2).filter(|_| head.last().is_some_and(|it| is_punct(it, '>')))
        {
            let [before, TokenTree::Ident(name)] = pair else { continue };
            let value = match self.names.find(name).map(|it| it.value.clone()) {
                _ if matches!(before, TokenTree::Ident(word) if word == "mut") => Value::Unknown,
                Some(Value::Temp(shape) | Value::Operand(shape)) => Value::Temp(shape),
                _ => Value::Unknown,
            };
            self.names.bind(name, value);
        }
        // An option's value is an expression, which may hold an exit.
        if head.iter().any(|it| is_punct(it, '?')) {
            self.reach.exit(Exit::Function);
        }
        let statements = self.statements(body.stream()).unwrap_or_else(|| body.stream());
        head.into_iter().chain([regroup(&body, statements).into()]).collect()
    }

    fn statements(&mut self, tokens: TokenStream) -> Option<TokenStream> {
        let stmts = Block::parse_within.parse2(tokens).ok()?;
        let mut block = Block { brace_token: Default::default(), stmts };
        self.block(&mut block);
        Some(block.stmts.iter().flat_map(Stmt::to_token_stream).collect())
    }

    /// Reads another macro's input as statements, or else as expressions, or else group by group.
    fn arguments(&mut self, tokens: TokenStream) -> TokenStream {
        if let Some(statements) = self.statements(tokens.clone()) {
            return statements;
        }
        if let Ok(mut list) = Punctuated::<Expr, Token![,]>::parse_terminated.parse2(tokens.clone())
        {
            self.each(&mut list);
            return list.into_token_stream();
        }
        let mut tokens: Vec<_> = tokens.into_iter().collect();
        for at in 0..tokens.len() {
            let TokenTree::Group(group) = &tokens[at] else {
                let word = tokens[at].to_string();
                if ["?", "!", "return", "break", "continue"].contains(&&*word) {
                    self.reach.exit(Exit::Function);
                }
                continue;
            };
            let inner = match &tokens[..at] {
                [.., TokenTree::Ident(name), bang]
                    if name == "expect_shape" && is_punct(bang, '!') =>
                {
                    let is_statement = tokens.get(at + 1).is_some_and(|it| is_punct(it, ';'));
                    let outer = self.names.mark();
                    let inner = self.expectation(group.stream(), is_statement);
                    self.names.doubt_since(outer);
                    inner
                }
                _ => self.arguments(group.stream()),
            };
            tokens[at] = regroup(group, inner).into();
        }
        tokens.into_iter().collect()
    }
}

fn is_braces(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace)
}

fn is_punct(token: &TokenTree, sign: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == sign)
}
