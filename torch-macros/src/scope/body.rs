//! Rewrites a scope's body: `escape!`, `lift!` and `torch::randn(..)` learn their scope, `.await`
//! is refused, a few [idioms](super::idioms) are mended, and each `return` goes to whoever asked for it.

use std::mem::replace;

use proc_macro2::{Group, Span, TokenStream};
use quote::{ToTokens, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{
    Block, Expr, ExprCall, ExprReturn, Ident, Item, Local, Macro, PatIdent, PathSegment, Stmt,
    parse_quote,
};

use super::idioms::Idiom;
use super::temps::Temps;
use super::variables::Variable;
use super::{Guard, macro_args};
use crate::errors::Errors;
use crate::function::regroup;
use crate::library::Library;

/// The functions that make a `Temp` when they are spelled through the library.
const CREATORS: [&str; 12] = [
    "zeros", "ones", "full", "randn", "rand", "randint", "arange", "linspace", "eye", "scalar",
    "tensor", "randperm",
];

pub(super) fn is_creator(library: &Library, path: &syn::Path) -> bool {
    library.qualified(path).is_some_and(|name| CREATORS.iter().any(|creator| name == creator))
}

/// What surrounds the code being visited, within the scope.
#[derive(Clone, Copy, Default)]
struct Around {
    /// An inner scope, which does its own rewriting.
    scope: bool,
    /// A closure or an `async` block, which has its own `return`.
    closure: bool,
    /// An `async` block or closure, whose `.await` does not suspend the scope.
    future: bool,
    /// Another macro, which may put its arguments in a closure.
    arguments: bool,
    /// A loop, which catches `break` and `continue`.
    repeat: bool,
}

pub(super) struct Rewriter<'a> {
    pub(super) library: &'a Library,
    guard: &'a Guard,
    errors: &'a mut Errors,
    on_return: &'a dyn Fn(ExprReturn) -> Expr,
    around: Around,
    temps: Temps<'a>,
    /// How many calls and macros were rewritten.
    edits: usize,
    pub(super) found: Found,
}

/// What the body turned out to hold.
#[derive(Default)]
pub(super) struct Found {
    pub(super) variables: Vec<Variable>,
    /// Where the scope's handle is first used.
    pub(super) handle_use: Option<Span>,
    pub(super) returns: bool,
    /// Whether an unlabelled `break` or `continue` leaves it.
    pub(super) jumps_out: bool,
}

/// Rewrites `body`, and lets `on_tail` see it parsed. One that does not parse is rewritten token by
/// token, and left for the compiler to complain about.
pub(super) fn rewrite(
    body: &Group,
    lifted: &[Ident],
    library: &Library,
    guard: &Guard,
    errors: &mut Errors,
    on_return: &dyn Fn(ExprReturn) -> Expr,
    on_tail: &dyn Fn(&mut Block),
) -> (Group, Found) {
    let mut rewriter = Rewriter {
        library,
        guard,
        errors,
        on_return,
        around: Around::default(),
        temps: Temps::new(library, lifted),
        edits: 0,
        found: Found::default(),
    };
    let statements = match syn::parse2::<Block>(body.to_token_stream()) {
        Ok(mut block) => {
            rewriter.visit_block_mut(&mut block);
            on_tail(&mut block);
            block.stmts.iter().flat_map(Stmt::to_token_stream).collect()
        }
        Err(_) => macro_args::rewrite(&mut rewriter, body.stream()),
    };
    (regroup(body, statements), rewriter.found)
}

impl Rewriter<'_> {
    fn within(&mut self, around: Around, visit: impl FnOnce(&mut Self)) {
        let outer = replace(&mut self.around, around);
        visit(self);
        self.around = outer;
    }

    pub(super) fn is_creator(&self, path: &syn::Path) -> bool {
        is_creator(self.library, path)
    }

    /// `torch::randn(shape)` becomes `torch::Scope::randn(scope, shape)`.
    fn create_in_scope(&mut self, call: &mut ExprCall) {
        let Expr::Path(function) = &mut *call.func else { return };
        if self.around.scope || function.qself.is_some() || !self.is_creator(&function.path) {
            return;
        }
        let segments = &mut function.path.segments;
        let at = segments.len() - 1;
        segments.insert(at, PathSegment::from(syn::Ident::new("Scope", segments[at].ident.span())));
        let scope = self.scope_at(segments[at].ident.span());
        call.args.insert(0, Expr::Verbatim(scope));
    }

    /// An expression for the scope, for a call that is being rewritten at `at`.
    fn scope_at(&mut self, at: Span) -> TokenStream {
        self.edits += 1;
        if !self.around.closure && !self.around.arguments {
            return self.guard.scope_at(at);
        }
        self.found.handle_use.get_or_insert(at);
        Guard::handle().into_token_stream()
    }
}

impl VisitMut for Rewriter<'_> {
    fn visit_item_mut(&mut self, _: &mut Item) {}

    fn visit_stmt_mut(&mut self, statement: &mut Stmt) {
        if !self.around.scope {
            self.found.variables.extend(Variable::set_by(statement));
        }
        visit_mut::visit_stmt_mut(self, statement);
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        let outer = self.temps.clone();
        visit_mut::visit_block_mut(self, block);
        self.temps = outer;
    }

    fn visit_local_mut(&mut self, local: &mut Local) {
        let temp = self.temps.made_by(local);
        match &mut local.init {
            Some(init) => self.visit_local_init_mut(init),
            None => self.temps.declare(&mut local.pat),
        }
        self.temps.bind(&mut local.pat, temp);
    }

    fn visit_pat_ident_mut(&mut self, pattern: &mut PatIdent) {
        self.temps.visit_pat_ident_mut(pattern);
    }

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        let (library, mut around) = (self.library, self.around);
        // In a macro's arguments, `name = value` may be no assignment.
        let is_foreign = around.scope || (around.arguments && matches!(expr, Expr::Assign(_)));
        let idiom = if is_foreign { None } else { Idiom::of(expr, &self.temps, library) };
        match expr {
            Expr::Closure(closure) => {
                (around.closure, around.future) = (true, closure.asyncness.is_some())
            }
            Expr::Async(_) => (around.closure, around.future) = (true, true),
            Expr::Loop(_) | Expr::While(_) | Expr::ForLoop(_) => around.repeat = true,
            _ => {}
        }
        self.within(around, |this| visit_mut::visit_expr_mut(this, expr));

        if let Some(idiom) = idiom {
            self.edits += 1;
            return idiom.rewrite(expr, library, |at| self.scope_at(at));
        }
        match expr {
            Expr::Call(call) => self.create_in_scope(call),
            Expr::Await(suspend) if !around.future && !around.scope => self.errors.at(
                suspend.await_token,
                "a scope cannot be suspended, so it cannot `.await`; `escape!` the value, and await its `read()` after the scope",
            ),
            Expr::Return(leave) if !around.closure => {
                self.found.returns = true;
                *expr = (self.on_return)(replace(leave, parse_quote!(return)));
            }
            Expr::Break(syn::ExprBreak { label: None, .. }) | Expr::Continue(syn::ExprContinue { label: None, .. }) => {
                self.found.jumps_out |= !around.repeat;
            }
            _ => {}
        }
    }

    fn visit_macro_mut(&mut self, call: &mut Macro) {
        let library = self.library;
        let is = |name| library.names(&call.path, name);
        if is("stringify") || is("macro_rules") {
            return;
        }
        let (written, edits) = (call.tokens.clone(), self.edits);
        let mut tokens = TokenStream::new();
        let around = Around {
            scope: self.around.scope || is("scope") || is("try_scope"),
            arguments: self.around.arguments || !is("escape"),
            ..self.around
        };
        let outer = self.temps.clone();
        self.within(around, |this| tokens = macro_args::rewrite(this, written.clone()));
        self.temps = outer;

        // The user's own path to the macro stays, or their import would be unused.
        if is("escape") && !around.scope {
            tokens = quote!(@in_scope #tokens);
            self.edits += 1;
        } else if is("lift") && !around.scope {
            let scope = self.scope_at(call.bang_token.span);
            tokens = quote!(@in_scope [#scope] #tokens);
        } else if (is("assert") || is("debug_assert"))
            && self.edits != edits
            && syn::parse2::<Expr>(written.clone()).is_ok()
        {
            // Its message quotes the condition, which must read as the user wrote it.
            tokens = quote!(#tokens, "assertion failed: {}", ::core::stringify!(#written));
        }
        call.tokens = tokens;
    }
}
