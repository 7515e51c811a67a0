//! Follows shapes through a function's body. Whatever it cannot see through is unknown: a call of a helper,
//! a variable that is `mut`, a name that a macro or an item may have taken over.

use proc_macro2::Span;
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, BinOp, Block, Expr, FnArg, Ident, Item, Lit, Macro, Pat, Signature, Stmt, Type, UnOp,
};

use super::contract::{Contract, Entry, Expectation, subject_name};
use super::rules::{self, Outcome, Shape, Size, Value};
use super::{any_name, mentions};
use crate::errors::Errors;
use crate::library::Library;
use crate::scope::attribute::spelled_tensor;

/// Macros that are known to declare no variable of their caller's.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "assert", "assert_eq", "assert_ne", "dbg", "debug_assert", "debug_assert_eq", "eprintln", "escape", "println",
    "profile_span", "scope",
];

pub(super) struct Follower<'a> {
    library: &'a Library,
    errors: &'a mut Errors,
    /// The names in scope, with the innermost last.
    names: Vec<Name>,
    sizes_named: usize,
    /// Whether the code may be skipped by a branch or an early exit. Once the function has also asked about
    /// shapes, it may be skipped for just the shapes that would conflict.
    is_conditional: bool,
    has_left: bool,
    has_asked: bool,
    pub(super) variables: Vec<(Span, String)>,
}

struct Name {
    text: String,
    value: Value,
    /// Where a contract has bound it.
    origin: Option<String>,
    /// Whether it is what a helper or a layer has made of a `Temp`. If that has a shape, it is a tensor too.
    is_derived: bool,
}

impl Name {
    fn new(text: String, value: Value) -> Self {
        Self { text, value, origin: None, is_derived: false }
    }
}

impl<'a> Follower<'a> {
    pub(super) fn new(library: &'a Library, errors: &'a mut Errors) -> Self {
        Self {
            library,
            errors,
            names: Vec::new(),
            sizes_named: 0,
            is_conditional: false,
            has_left: false,
            has_asked: false,
            variables: Vec::new(),
        }
    }

    fn bind(&mut self, name: &Ident, value: Value) {
        self.names.push(Name::new(name.unraw().to_string(), value));
    }

    fn find(&mut self, name: &Ident) -> Option<&mut Name> {
        let text = name.unraw().to_string();
        self.names.iter_mut().rev().find(|it| it.text == text)
    }

    fn new_size(&mut self, text: &str) -> Size {
        self.sizes_named += 1;
        Size::Named(text.into(), self.sizes_named)
    }

    /// Hides every name so far, and those in `tokens`, until the block ends.
    fn forget(&mut self, tokens: &impl ToTokens) {
        let texts: Vec<_> = self.names.iter().map(|it| it.text.clone()).collect();
        self.names.extend(texts.into_iter().map(|text| Name::new(text, Value::Unknown)));
        any_name(tokens.to_token_stream(), &mut |name| {
            self.bind(name, Value::Unknown);
            false
        });
    }

    fn report(&mut self, guilty: impl ToTokens, outcome: Outcome) -> Value {
        outcome.unwrap_or_else(|conflict| {
            if !(self.has_asked && (self.is_conditional || self.has_left)) {
                self.errors.at(guilty, conflict);
            }
            Value::Unknown
        })
    }

    pub(super) fn parameters(&mut self, signature: &Signature) {
        for input in &signature.inputs {
            let FnArg::Typed(parameter) = input else { continue };
            let value = match &*parameter.ty {
                _ if is_configured(&parameter.attrs) => Value::Unknown,
                ty if spelled_tensor(ty, self.library).is_some() => Value::Temp(Shape::UNKNOWN),
                ty if is_param(ty, self.library) => Value::Operand(Shape::UNKNOWN),
                Type::Path(ty) if ty.path.is_ident("usize") => {
                    Value::Size(self.new_size(&parameter.pat.to_token_stream().to_string()))
                }
                _ => Value::Unknown,
            };
            self.pattern(&mut parameter.pat.clone(), value);
        }
    }

    /// Takes in the contract of the parameter `name`.
    pub(super) fn promise(&mut self, parameter: &FnArg, name: &Ident, contract: &mut Contract) {
        let shape = self.resolve(contract, &name.unraw().to_string());
        if matches!(parameter, FnArg::Typed(it) if is_configured(&it.attrs)) {
            self.forget(name);
        }
        self.refine(name, name, &shape, contract);
    }

    /// Decides which names of a contract are new, binds those, and gives what it says of a shape.
    fn resolve(&mut self, contract: &mut Contract, subject: &str) -> Shape {
        let mut shape = Shape::of(Vec::new());
        for at in 0..contract.entries.len() {
            let (axis, entry) = (contract.axis(at), &mut contract.entries[at]);
            let text = entry.text();
            if let Entry::Known(path, _) = entry
                && let Some(name) =
                    path.get_ident().filter(|_| text.chars().any(char::is_lowercase))
                && self.find(name).is_none()
            {
                *entry = Entry::New(name.clone());
            }
            let size = match entry {
                Entry::Size(size) => Size::Fixed(*size),
                Entry::Any => Size::Unknown,
                Entry::Rest => {
                    shape = Shape::UNKNOWN;
                    continue;
                }
                Entry::New(_) => {
                    let (size, origin) =
                        (self.new_size(&text), Some(format!("axis {axis} of `{subject}`")));
                    self.names.push(Name { origin, ..Name::new(text, Value::Size(size.clone())) });
                    size
                }
                Entry::Known(path, origin) => {
                    match self.names.iter().rev().find(|it| it.text == text) {
                        Some(Name { value: Value::Temp(_) | Value::Operand(_), .. }) => {
                            self.errors.at(
                                path,
                                format!("`{text}` is a tensor; give the size another name"),
                            );
                            *entry = Entry::Any;
                            Size::Unknown
                        }
                        Some(known) => {
                            origin.clone_from(&known.origin);
                            known.value.size()
                        }
                        // A constant.
                        None => {
                            let size = self.new_size(&text);
                            self.names.push(Name::new(text, Value::Size(size.clone())));
                            size
                        }
                    }
                }
            };
            shape.sizes.push(size);
        }
        shape
    }

    /// Notes that the variable `name` has this shape, from here to the end of the block.
    fn refine(&mut self, guilty: impl ToTokens, name: &Ident, shape: &Shape, contract: &Contract) {
        let value = match self.find(name) {
            Some(Name { is_derived: true, .. }) => Value::Temp(Shape::UNKNOWN),
            known => known.map_or(Value::Unknown, |it| it.value.clone()),
        };
        let refined = self.report(guilty, expected(value, shape, contract));
        self.bind(name, refined);
    }

    pub(super) fn block(&mut self, block: &mut Block) -> Value {
        let outer = self.names.len();
        // An item's name holds in the whole block.
        for statement in &block.stmts {
            match statement {
                Stmt::Item(Item::Const(item)) => self.bind(&item.ident, Value::Unknown),
                Stmt::Item(Item::Fn(item)) => self.bind(&item.sig.ident, Value::Unknown),
                Stmt::Item(item @ (Item::Use(_) | Item::Static(_) | Item::Macro(_))) => {
                    self.forget(item)
                }
                _ => {}
            }
        }
        let mut last = Value::Unknown;
        for statement in &mut block.stmts {
            last = self.statement(statement);
        }
        self.names.truncate(outer);
        last
    }

    fn statement(&mut self, statement: &mut Stmt) -> Value {
        match statement {
            Stmt::Local(local) if is_configured(&local.attrs) => {
                self.pattern(&mut local.pat, Value::Unknown)
            }
            Stmt::Local(local) => self.local(local),
            Stmt::Expr(expr, _) if starts_with_attribute(expr) => {}
            Stmt::Expr(Expr::Macro(call), None)
                if self.library.names(&call.mac.path, "expect_shape") =>
            {
                self.expectation(&mut call.mac);
            }
            Stmt::Expr(expr, None) => return self.expression(expr),
            Stmt::Expr(expr, Some(_)) => _ = self.expression(expr),
            Stmt::Macro(call) if is_configured(&call.attrs) => self.forget(&call.mac),
            Stmt::Macro(call) if self.library.names(&call.mac.path, "expect_shape") => {
                self.expectation(&mut call.mac)
            }
            Stmt::Macro(call) => {
                self.macro_call(&mut call.mac);
                if !HARMLESS.iter().any(|name| self.library.names(&call.mac.path, name)) {
                    self.forget(&call.mac.tokens);
                }
            }
            Stmt::Item(_) => {}
        }
        Value::Unknown
    }

    fn local(&mut self, local: &mut syn::Local) {
        let (mut value, mut is_derived) = (Value::Unknown, false);
        if let Some(init) = &mut local.init {
            value = self.expression(&mut init.expr);
            init.diverge.iter_mut().for_each(|(_, otherwise)| self.branch(otherwise));
            let is_tensor = |it: &mut Name| it.is_derived || matches!(it.value, Value::Temp(_));
            is_derived =
                matches!(*init.expr, Expr::Call(_) | Expr::MethodCall(_) | Expr::Binary(_))
                    && any_name(init.expr.to_token_stream(), &mut |name| {
                        self.find(name).is_some_and(is_tensor)
                    });
        }
        self.pattern(&mut local.pat, value.clone());
        if !matches!(unannotated(&local.pat), Pat::Ident(it) if is_plain(it)) {
            return;
        }
        match (value, self.names.last_mut()) {
            (Value::Temp(shape) | Value::Operand(shape), _) if shape != Shape::UNKNOWN => {
                self.variables.push((local.let_token.span, shape.to_string()));
            }
            (Value::Unknown, Some(name)) => name.is_derived = is_derived,
            _ => {}
        }
    }

    /// `expect_shape!`, which is told which of its names are new.
    fn expectation(&mut self, call: &mut Macro) {
        let Ok(mut expectation) = call.parse_body::<Expectation>() else {
            return self.forget(call);
        };
        let value = self.expression(&mut expectation.subject);
        let shape = self.resolve(&mut expectation.contract, &subject_name(&expectation.subject));
        let Expectation { subject, contract } = &expectation;
        match variable(subject) {
            Some(name) => self.refine(subject, name, &shape, contract),
            None => _ = self.report(subject, expected(value, &shape, contract)),
        }
        call.tokens = expectation.to_token_stream();
    }

    fn macro_call(&mut self, call: &mut Macro) -> Value {
        let [is_escape, is_lift] =
            ["escape", "lift"].map(|name| self.library.names(&call.path, name));
        self.has_asked |= call.path.is_ident("cfg");
        let Some(mut inner) =
            (is_escape || is_lift).then(|| call.parse_body::<Expr>().ok()).flatten()
        else {
            // Any other may leave the function, for all that is known.
            self.has_left |= !HARMLESS.iter().any(|name| self.library.names(&call.path, name));
            self.has_asked |= ["dim", "size", "shape", "numel"]
                .iter()
                .any(|it| mentions(call.tokens.clone(), it));
            return Value::Unknown;
        };
        let value = self.expression(&mut inner);
        call.tokens = inner.to_token_stream();
        match value {
            Value::Temp(shape) | Value::Operand(shape) if is_lift => Value::Temp(shape),
            _ if is_lift => Value::Temp(Shape::UNKNOWN),
            Value::Temp(shape) => Value::Operand(shape),
            _ => Value::Unknown,
        }
    }

    fn pattern(&mut self, pattern: &mut Pat, value: Value) {
        match (pattern, value) {
            (Pat::Ident(it), value) if is_plain(it) => {
                self.bind(&it.ident, value);
            }
            (Pat::Type(it), value) => self.pattern(&mut it.pat, value),
            (pattern, _) => self.visit_pat_mut(pattern),
        }
    }

    /// Code that may not run, with its own names.
    fn branch(&mut self, expr: &mut Expr) {
        self.conditionally(|this| _ = this.expression(expr));
    }

    fn conditionally(&mut self, visit: impl FnOnce(&mut Self)) {
        let (outer, was) = (self.names.len(), std::mem::replace(&mut self.is_conditional, true));
        visit(self);
        self.names.truncate(outer);
        self.is_conditional = was;
    }

    fn each<'e>(&mut self, exprs: impl IntoIterator<Item = &'e mut Expr>) -> Vec<Value> {
        exprs.into_iter().map(|expr| self.expression(expr)).collect()
    }

    fn expression(&mut self, expr: &mut Expr) -> Value {
        match expr {
            Expr::Lit(literal) => match &literal.lit {
                Lit::Int(int) if int.suffix().starts_with('f') => Value::Number,
                Lit::Int(int) => int.base10_parse().map_or(Value::Number, Value::Int),
                Lit::Float(_) => Value::Number,
                Lit::Bool(truth) => Value::Bool(truth.value),
                _ => Value::Unknown,
            },
            Expr::Path(_) => variable(expr)
                .and_then(|name| self.find(name))
                .map_or(Value::Unknown, |it| it.value.clone()),
            Expr::Paren(inner) => self.expression(&mut inner.expr),
            Expr::Reference(inner) if inner.mutability.is_none() => {
                match self.expression(&mut inner.expr) {
                    Value::Temp(shape) | Value::Operand(shape) => Value::Operand(shape),
                    list @ Value::List(_) => list,
                    _ => Value::Unknown,
                }
            }
            Expr::Array(array) if !array.elems.iter().any(starts_with_attribute) => {
                Value::List(self.each(&mut array.elems))
            }
            Expr::Block(inner) if inner.label.is_none() => self.block(&mut inner.block),
            Expr::Cast(cast) => {
                let keeps = |ty: &Type| matches!(ty, Type::Path(it) if it.path.is_ident("i64") || it.path.is_ident("isize"));
                match self.expression(&mut cast.expr) {
                    size @ Value::Size(_) if keeps(&cast.ty) => size,
                    Value::Int(_) | Value::Size(_) | Value::Number => Value::Number,
                    _ => Value::Unknown,
                }
            }
            Expr::Unary(unary) => match (unary.op, self.expression(&mut unary.expr)) {
                (UnOp::Neg(_), Value::Int(int)) => Value::Int(-int),
                (UnOp::Neg(_), Value::Number) => Value::Number,
                (UnOp::Neg(_) | UnOp::Not(_), temp @ Value::Temp(_)) => temp,
                _ => Value::Unknown,
            },
            Expr::Binary(binary) => self.binary(binary),
            Expr::MethodCall(call) => {
                let (receiver, arguments) =
                    (self.expression(&mut call.receiver), self.each(&mut call.args));
                let op = call.method.to_string();
                self.has_asked |= ["dim", "size", "shape", "numel"].contains(&&*op);
                let Value::Temp(shape) = receiver else { return Value::Unknown };
                self.report(&call.method, shape.method(&op, &arguments))
            }
            Expr::Call(call) => {
                self.expression(&mut call.func);
                let arguments = self.each(&mut call.args);
                let Expr::Path(path) = &*call.func else { return Value::Unknown };
                let Some(name) = self.library.qualified(&path.path) else { return Value::Unknown };
                self.report(name, rules::function(&name.to_string(), &arguments))
            }
            Expr::Macro(call) => self.macro_call(&mut call.mac),
            // A macro's argument, whose names may be other variables of the same spelling.
            Expr::Group(_) => Value::Unknown,
            _ => {
                self.control(expr);
                Value::Unknown
            }
        }
    }

    fn binary(&mut self, binary: &mut syn::ExprBinary) -> Value {
        use BinOp::{Add, And, BitAnd, BitOr, BitXor, Div, Mul, Or, Rem, Sub};
        let left = self.expression(&mut binary.left);
        if matches!(binary.op, And(_) | Or(_)) {
            // A `let` on its right binds for the branch that follows.
            let was = std::mem::replace(&mut self.is_conditional, true);
            self.expression(&mut binary.right);
            self.is_conditional = was;
            return Value::Unknown;
        }
        let right = self.expression(&mut binary.right);
        let is_tensor = |it: &Value| matches!(it, Value::Temp(_) | Value::Operand(_));
        let is_arithmetic = matches!(
            binary.op,
            Add(_) | Sub(_) | Mul(_) | Div(_) | Rem(_) | BitAnd(_) | BitOr(_) | BitXor(_)
        );
        match (&left, &right, left.shape(), right.shape()) {
            _ if !is_arithmetic => Value::Unknown,
            (Value::Int(a), Value::Int(b), ..) => match binary.op {
                Add(_) => a.checked_add(*b),
                Sub(_) => a.checked_sub(*b),
                Mul(_) => a.checked_mul(*b),
                _ => None,
            }
            .map_or(Value::Number, Value::Int),
            (.., Some(_), Some(_)) if !is_tensor(&left) && !is_tensor(&right) => Value::Number,
            (Value::Temp(_), _, Some(shape), Some(_))
            | (_, Value::Temp(_), Some(shape), Some(_)) => {
                self.report(binary.op, shape.method("add", &[right]))
            }
            _ => Value::Unknown,
        }
    }

    /// Visits the parts of an expression whose own value is unknown.
    fn control(&mut self, expr: &mut Expr) {
        match expr {
            Expr::If(branch) => {
                let outer = self.names.len();
                let condition = self.expression(&mut branch.cond);
                self.has_asked |= matches!(condition, Value::Bool(_));
                self.conditionally(|this| _ = this.block(&mut branch.then_branch));
                self.names.truncate(outer);
                branch.else_branch.iter_mut().for_each(|(_, otherwise)| self.branch(otherwise));
            }
            Expr::Match(choice) => {
                self.expression(&mut choice.expr);
                for arm in choice.arms.iter_mut().filter(|arm| !is_configured(&arm.attrs)) {
                    self.conditionally(|this| visit_mut::visit_arm_mut(this, arm));
                }
            }
            Expr::Let(test) => {
                self.expression(&mut test.expr);
                self.visit_pat_mut(&mut test.pat);
            }
            Expr::ForLoop(each) => {
                self.expression(&mut each.expr);
                self.conditionally(|this| {
                    this.visit_pat_mut(&mut each.pat);
                    this.block(&mut each.body);
                });
            }
            Expr::Return(_) | Expr::Break(_) | Expr::Continue(_) | Expr::Try(_) => {
                visit_mut::visit_expr_mut(self, expr);
                self.has_left = true;
            }
            _ => self.conditionally(|this| visit_mut::visit_expr_mut(this, expr)),
        }
    }
}

impl VisitMut for Follower<'_> {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        if !starts_with_attribute(expr) {
            self.expression(expr);
        }
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        self.block(block);
    }

    fn visit_pat_mut(&mut self, pattern: &mut Pat) {
        match pattern {
            Pat::Ident(it) => self.bind(&it.ident, Value::Unknown),
            Pat::Macro(it) => self.forget(it),
            _ => {}
        }
        visit_mut::visit_pat_mut(self, pattern);
    }
}

/// What is known of a value once it has met a contract.
fn expected(value: Value, shape: &Shape, contract: &Contract) -> Outcome {
    let meet = |own: &Shape| {
        shape.meet(own).ok_or_else(|| format!("its shape is {own}, not {}", contract.text()))
    };
    Ok(match value {
        Value::Temp(own) => Value::Temp(meet(&own)?),
        Value::Operand(own) => Value::Operand(meet(&own)?),
        _ => Value::Unknown,
    })
}

fn variable(expr: &Expr) -> Option<&Ident> {
    match expr {
        Expr::Path(path) if path.qself.is_none() => path.path.get_ident(),
        _ => None,
    }
}

fn is_plain(binding: &syn::PatIdent) -> bool {
    binding.mutability.is_none() && binding.by_ref.is_none() && binding.subpat.is_none()
}

fn unannotated(pattern: &Pat) -> &Pat {
    if let Pat::Type(typed) = pattern { &typed.pat } else { pattern }
}

fn is_configured(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|it| it.path().is_ident("cfg") || it.path().is_ident("cfg_attr"))
}

/// Such an expression may be compiled out.
fn starts_with_attribute(expr: &Expr) -> bool {
    let first = expr.to_token_stream().into_iter().next();
    matches!(first, Some(proc_macro2::TokenTree::Punct(it)) if it.as_char() == '#')
}

fn is_param(ty: &Type, library: &Library) -> bool {
    match ty {
        Type::Reference(it) => it.mutability.is_none() && is_param(&it.elem, library),
        Type::Path(it) => library.names(&it.path, "Param"),
        _ => false,
    }
}
