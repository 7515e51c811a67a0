//! The names and source ranges in a scope's static descriptor.

use proc_macro2::Span;
use syn::visit_mut::{self, VisitMut};
use syn::{Expr, Ident, PatIdent, Stmt};

/// A name, and the first and last (line, column) of the statement that computes it.
pub(super) struct Variable {
    pub(super) name: String,
    pub(super) first: (u32, u32),
    pub(super) last: (u32, u32),
    /// In the names of its function's contracts, or empty.
    pub(super) shape: String,
}

impl Variable {
    /// The variable that a `let` or an assignment sets.
    pub(super) fn set_by(statement: &mut Stmt) -> Option<Self> {
        let (name, first, last) = match statement {
            Stmt::Local(local) => {
                let mut names = Names::default();
                names.visit_pat_mut(&mut local.pat);
                (
                    Vec::from_iter(names.0.iter().map(Ident::to_string)).join(", "),
                    local.let_token.span,
                    local.semi_token.span,
                )
            }
            Stmt::Expr(
                Expr::Assign(syn::ExprAssign { left, .. })
                | Expr::Binary(syn::ExprBinary { left, .. }),
                Some(semi),
            ) => {
                let Expr::Path(target) = &**left else { return None };
                let target = target.path.get_ident()?;
                (target.to_string(), target.span(), semi.span)
            }
            _ => return None,
        };
        (!name.is_empty()).then(|| Self {
            name,
            first: position(first),
            last: position(last),
            shape: String::new(),
        })
    }

    /// Takes its own from the shapes that are known, each with the span of its `let`.
    pub(super) fn find_shape(&mut self, shapes: &[(Span, String)]) {
        if let Some((_, shape)) = shapes.iter().find(|(at, _)| position(*at) == self.first) {
            self.shape.clone_from(shape);
        }
    }
}

fn position(span: Span) -> (u32, u32) {
    (span.unwrap().line() as u32, span.unwrap().column() as u32)
}

/// The variables that a pattern binds.
#[derive(Default)]
pub(super) struct Names(pub(super) Vec<Ident>);

impl VisitMut for Names {
    fn visit_pat_ident_mut(&mut self, pattern: &mut PatIdent) {
        self.0.push(pattern.ident.clone());
        visit_mut::visit_pat_ident_mut(self, pattern);
    }
}
