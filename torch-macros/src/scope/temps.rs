//! Tells by their spelling which expressions of a scope's body are `Temp`s. It knows no types, so it often cannot tell,
//! and then says no.

use std::collections::HashSet;

use syn::visit_mut::VisitMut;
use syn::{BinOp, Block, Expr, Ident, Local, Pat, PatIdent, Stmt};

use super::body::is_creator;
use super::variables::Names;
use crate::library::Library;

/// The methods of a `Temp` whose result holds none, besides those that start with one of [`PREFIXES`].
const NOT_OPS: [&str; 14] = [
    "device",
    "dim",
    "dtype",
    "escape",
    "into",
    "item",
    "numel",
    "read",
    "requires_grad",
    "scope",
    "shape",
    "size",
    "to_string",
    "to_vec",
];
const PREFIXES: [&str; 3] = ["backward", "copy_to_", "try_"];
/// Those that give several `Temp`s, in a tuple or a `Vec`.
#[rustfmt::skip]
const SEVERAL: [&str; 17] = [
    "cholesky_ex", "chunk", "compact", "compact_or_skip", "eigh", "gru", "inv_ex", "lstm", "median_dim", "rnn_relu",
    "rnn_tanh", "solve_ex", "sort", "split", "svd", "topk", "unbind",
];

/// The variables that are known to be `Temp`s at some place in the body.
#[derive(Clone)]
pub(super) struct Temps<'a> {
    library: &'a Library,
    names: HashSet<Ident>,
    /// Those that were declared with no value.
    unset: HashSet<Ident>,
}

impl<'a> Temps<'a> {
    pub(super) fn new(library: &'a Library, lifted: &[Ident]) -> Self {
        Self { library, names: lifted.iter().cloned().collect(), unset: HashSet::new() }
    }

    /// Whether an assignment to `variable` may be what gives it its type.
    pub(super) fn may_lack_a_type(&self, variable: &syn::Path) -> bool {
        variable.get_ident().is_some_and(|name| self.unset.contains(name))
    }

    /// Notes a `let` that has no value.
    pub(super) fn declare(&mut self, pattern: &mut Pat) {
        let mut names = Names::default();
        names.visit_pat_mut(pattern);
        self.unset.extend(names.0);
    }

    pub(super) fn is_temp(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Path(path) => path.path.get_ident().is_some_and(|name| self.names.contains(name)),
            Expr::Paren(syn::ExprParen { expr, .. })
            | Expr::Group(syn::ExprGroup { expr, .. })
            | Expr::Unary(syn::ExprUnary { expr, .. }) => self.is_temp(expr),
            Expr::Binary(it) => {
                is_arithmetic(it.op) && (self.is_temp(&it.left) || self.is_temp(&it.right))
            }
            Expr::Macro(call) => self.library.names(&call.mac.path, "lift"),
            Expr::Call(call) => {
                matches!(&*call.func, Expr::Path(function) if is_creator(self.library, &function.path))
            }
            Expr::MethodCall(call) if call.method == "forward" => {
                call.args.len() == 1 && self.is_temp(&call.args[0])
            }
            Expr::MethodCall(call) => {
                is_op(&call.method.to_string()) && self.is_temp(&call.receiver)
            }
            Expr::Block(it) => self.ends_in_temp(&it.block),
            Expr::If(it) => self.ends_in_temp(&it.then_branch) && !matches!(*it.cond, Expr::Let(_)),
            _ => false,
        }
    }

    fn ends_in_temp(&self, block: &Block) -> bool {
        let mut inside = self.clone();
        for statement in &block.stmts {
            if let Stmt::Local(local) = statement {
                let temp = inside.made_by(local);
                inside.bind(&mut local.pat.clone(), temp);
            }
        }
        matches!(block.stmts.last(), Some(Stmt::Expr(tail, None)) if inside.is_temp(tail))
    }

    /// The variable of a `let`, if that is a `Temp`.
    pub(super) fn made_by(&self, local: &Local) -> Option<Ident> {
        name_of(&local.pat).filter(|_| local.init.as_ref().is_some_and(|it| self.is_temp(&it.expr)))
    }

    /// Forgets the names that `pattern` shadows, and then knows `temp`.
    pub(super) fn bind(&mut self, pattern: &mut Pat, temp: Option<Ident>) {
        self.visit_pat_mut(pattern);
        self.names.extend(temp);
    }
}

impl VisitMut for Temps<'_> {
    fn visit_pat_ident_mut(&mut self, pattern: &mut PatIdent) {
        self.names.remove(&pattern.ident);
    }
}

/// The variable that a pattern binds to the whole of its value.
pub(super) fn name_of(pattern: &Pat) -> Option<Ident> {
    match pattern {
        Pat::Ident(name) if name.by_ref.is_none() => Some(name.ident.clone()),
        Pat::Type(typed) => name_of(&typed.pat),
        _ => None,
    }
}

pub(super) fn is_arithmetic(op: BinOp) -> bool {
    matches!(op, BinOp::Add(_) | BinOp::Sub(_) | BinOp::Mul(_) | BinOp::Div(_) | BinOp::Rem(_))
}

fn is_op(method: &str) -> bool {
    !NOT_OPS.contains(&method)
        && !SEVERAL.contains(&method)
        && !PREFIXES.iter().any(|prefix| method.starts_with(prefix))
}
