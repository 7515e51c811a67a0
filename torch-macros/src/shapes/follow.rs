//! Follows shapes through a function's body. Whatever it cannot see through is unknown: a call of a helper,
//! a variable that is `mut`, a name that a macro or an item may have taken over.

use std::mem::replace;

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, BinOp, Block, Expr, FnArg, Ident, Item, Lit, Pat, Signature, Stmt, Type, UnOp,
};

use super::contract::{Contract, Entry};
use super::names::{Name, Names};
use super::reach::{Exit, Reach};
use super::rules::{self, Outcome, Shape, Size, Value};
use super::{any_name, calls};
use crate::errors::Errors;
use crate::library::Library;
use crate::scope::attribute::spelled_tensor;

pub(super) struct Follower<'a> {
    pub(super) library: &'a Library,
    errors: &'a mut Errors,
    body: TokenStream,
    pub(super) names: Names,
    pub(super) reach: Reach,
    sizes_named: usize,
    pub(super) variables: Vec<(Span, String)>,
    /// The name of each [`Entry::Doubtful`].
    pub(super) doubtful: Vec<Ident>,
}

impl<'a> Follower<'a> {
    pub(super) fn new(library: &'a Library, errors: &'a mut Errors, body: TokenStream) -> Self {
        Self {
            library,
            errors,
            body,
            names: Names::default(),
            reach: Reach::default(),
            sizes_named: 0,
            variables: Vec::new(),
            doubtful: Vec::new(),
        }
    }

    fn new_size(&mut self, text: &str) -> Size {
        self.sizes_named += 1;
        Size::Named(text.into(), self.sizes_named)
    }

    pub(super) fn report(&mut self, guilty: impl ToTokens, outcome: Outcome) -> Value {
        outcome.unwrap_or_else(|conflict| {
            if self.reach.is_certain() {
                self.errors.at(guilty, conflict);
            }
            Value::Unknown
        })
    }

    pub(super) fn parameters(&mut self, signature: &Signature) {
        for constant in signature.generics.const_params() {
            let size = self.new_size(&constant.ident.to_string());
            self.names.bind(&constant.ident, Value::Size(size));
        }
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
        let outer = self.names.mark();
        let shape = self.resolve(contract, &name.unraw().to_string());
        self.refine(name, name, &shape, contract);
        if matches!(parameter, FnArg::Typed(it) if is_configured(&it.attrs)) {
            self.names.doubt_since(outer);
        }
    }

    /// Decides which names of a contract are new, binds those, and gives what it says of a shape.
    pub(super) fn resolve(&mut self, contract: &mut Contract, subject: &str) -> Shape {
        let mut shape = Shape::of(Vec::new());
        for at in 0..contract.entries.len() {
            let (axis, entry) = (contract.axis(at), &mut contract.entries[at]);
            let text = entry.text();
            if let Entry::Known(path, _) = entry
                && let Some(name) = path.get_ident().filter(|_| !is_constant(&text))
            {
                match self.names.find(name) {
                    Some(known) if !known.is_doubtful => {}
                    // A name that the body calls is a function's, which a stand-in would hide.
                    Some(_) if !calls(self.body.clone(), name) => {
                        self.doubtful.push(name.clone());
                        *entry = Entry::Doubtful(name.clone());
                    }
                    _ => *entry = Entry::New(name.clone()),
                }
            }
            let size = match entry {
                Entry::Size(size) => Size::Fixed(*size),
                Entry::Any => Size::Unknown,
                Entry::Rest => {
                    shape = Shape::UNKNOWN;
                    continue;
                }
                Entry::New(_) => {
                    let size = self.new_size(&text);
                    self.names.push(text, Value::Size(size.clone())).origin =
                        Some(format!("axis {axis} of `{subject}`"));
                    size
                }
                Entry::Doubtful(_) => {
                    let size = self.new_size(&text);
                    self.names.push(text, Value::Size(size.clone()));
                    size
                }
                Entry::Known(path, origin) => {
                    match self.names.get(&text) {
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
                            self.names.push(text, Value::Size(size.clone()));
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
    pub(super) fn refine(
        &mut self,
        guilty: impl ToTokens,
        name: &Ident,
        shape: &Shape,
        contract: &Contract,
    ) {
        let value = match self.names.find(name) {
            Some(Name { is_derived: true, .. }) => Value::Temp(Shape::UNKNOWN),
            known => known.map_or(Value::Unknown, |it| it.value.clone()),
        };
        let refined = self.report(guilty, expected(value, shape, contract));
        self.names.bind(name, refined);
    }

    pub(super) fn block(&mut self, block: &mut Block) -> Value {
        let outer = self.names.mark();
        // An item's name holds in the whole block.
        for statement in &block.stmts {
            match statement {
                Stmt::Item(Item::Const(item)) => _ = self.names.bind(&item.ident, Value::Unknown),
                Stmt::Item(Item::Static(item)) => _ = self.names.bind(&item.ident, Value::Unknown),
                Stmt::Item(Item::Use(_) | Item::Macro(_)) => self.names.forget(),
                _ => {}
            }
        }
        let mut last = Value::Unknown;
        for statement in &mut block.stmts {
            last = self.statement(statement);
        }
        self.names.end(outer);
        last
    }

    fn statement(&mut self, statement: &mut Stmt) -> Value {
        match statement {
            Stmt::Local(local) if is_configured(&local.attrs) => {
                self.perhaps(|this| this.local(local))
            }
            Stmt::Local(local) => self.local(local),
            Stmt::Macro(call) if is_configured(&call.attrs) => {
                self.perhaps(|this| this.macro_statement(&mut call.mac))
            }
            Stmt::Macro(call) => self.macro_statement(&mut call.mac),
            Stmt::Expr(expr, None) => return self.attributed(expr),
            Stmt::Expr(expr, Some(_)) => _ = self.attributed(expr),
            Stmt::Item(_) => {}
        }
        Value::Unknown
    }

    /// A statement that may be compiled out.
    fn perhaps(&mut self, visit: impl FnOnce(&mut Self)) {
        let (outer, was) = (self.names.mark(), replace(&mut self.reach.is_conditional, true));
        visit(self);
        self.names.doubt_since(outer);
        self.reach.is_conditional = was;
    }

    /// An expression in a place where an attribute may compile it out.
    fn attributed(&mut self, expr: &mut Expr) -> Value {
        if !starts_with_attribute(expr) {
            return self.expression(expr);
        }
        self.branch(expr);
        Value::Unknown
    }

    fn local(&mut self, local: &mut syn::Local) {
        let (mut value, mut is_derived) = (Value::Unknown, false);
        if let Some(init) = &mut local.init {
            value = self.expression(&mut init.expr);
            init.diverge.iter_mut().for_each(|(_, otherwise)| self.branch(otherwise));
            let is_tensor = |it: &Name| it.is_derived || matches!(it.value, Value::Temp(_));
            is_derived = is_computation(&init.expr)
                && any_name(init.expr.to_token_stream(), &mut |name| {
                    self.names.find(name).is_some_and(is_tensor)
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

    fn pattern(&mut self, pattern: &mut Pat, value: Value) {
        match (pattern, value) {
            (Pat::Ident(it), value) if is_plain(it) => {
                self.names.bind(&it.ident, value);
            }
            (Pat::Type(it), value) => self.pattern(&mut it.pat, value),
            (pattern, _) => self.visit_pat_mut(pattern),
        }
    }

    /// Code that may not run, with its own names.
    fn branch(&mut self, expr: &mut Expr) {
        self.conditionally(|this| _ = this.expression(expr));
    }

    pub(super) fn conditionally<T>(&mut self, visit: impl FnOnce(&mut Self) -> T) -> T {
        let (outer, was) = (self.names.mark(), replace(&mut self.reach.is_conditional, true));
        let result = visit(self);
        self.names.end(outer);
        self.reach.is_conditional = was;
        result
    }

    pub(super) fn each<'e>(&mut self, exprs: impl IntoIterator<Item = &'e mut Expr>) -> Vec<Value> {
        exprs.into_iter().map(|expr| self.attributed(expr)).collect()
    }

    pub(super) fn expression(&mut self, expr: &mut Expr) -> Value {
        match expr {
            Expr::Lit(literal) => match &literal.lit {
                Lit::Int(int) if int.suffix().starts_with('f') => Value::Number,
                Lit::Int(int) => int.base10_parse().map_or(Value::Number, Value::Int),
                Lit::Float(_) => Value::Number,
                Lit::Bool(truth) => Value::Bool(truth.value),
                _ => Value::Unknown,
            },
            Expr::Path(_) => variable(expr)
                .and_then(|name| self.names.find(name))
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
            Expr::Group(inner) => self.conditionally(|this| {
                this.names.forget();
                this.expression(&mut inner.expr);
                Value::Unknown
            }),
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
            let was = replace(&mut self.reach.is_conditional, true);
            self.expression(&mut binary.right);
            self.reach.is_conditional = was;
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
        let (outer, exits) = (self.names.mark(), self.reach.mark());
        match expr {
            Expr::If(branch) => {
                self.expression(&mut branch.cond);
                self.conditionally(|this| this.block(&mut branch.then_branch));
                self.names.end(outer);
                branch.else_branch.iter_mut().for_each(|(_, otherwise)| self.branch(otherwise));
            }
            Expr::Match(choice) => {
                self.expression(&mut choice.expr);
                for arm in &mut choice.arms {
                    self.conditionally(|this| this.visit_arm_mut(arm));
                }
            }
            Expr::Let(test) => {
                self.expression(&mut test.expr);
                self.visit_pat_mut(&mut test.pat);
            }
            Expr::ForLoop(each) => {
                self.expression(&mut each.expr);
                let (exits, was) = (self.reach.mark(), self.reach.is_conditional);
                self.reach.is_conditional |= !has_a_round(&each.expr);
                self.visit_pat_mut(&mut each.pat);
                self.block(&mut each.body);
                self.names.end(outer);
                self.reach.is_conditional = was;
                self.reach.end_target(exits, each.label.as_ref(), true);
            }
            Expr::While(repeat) => {
                self.expression(&mut repeat.cond);
                self.conditionally(|this| this.block(&mut repeat.body));
                self.names.end(outer);
                self.reach.end_target(exits, repeat.label.as_ref(), true);
            }
            Expr::Loop(repeat) => {
                self.block(&mut repeat.body);
                self.reach.end_target(exits, repeat.label.as_ref(), true);
            }
            Expr::Block(inner) => {
                self.block(&mut inner.block);
                self.reach.end_target(exits, inner.label.as_ref(), false);
            }
            Expr::Closure(_) | Expr::Async(_) => {
                self.conditionally(|this| visit_mut::visit_expr_mut(this, expr));
                self.reach.end_closure(exits);
            }
            _ => {
                visit_mut::visit_expr_mut(self, expr);
                match expr {
                    Expr::Return(_) | Expr::Try(_) => self.reach.exit(Exit::Function),
                    Expr::Break(syn::ExprBreak { label, .. })
                    | Expr::Continue(syn::ExprContinue { label, .. }) => {
                        self.reach.exit(Exit::Jump(label.clone()))
                    }
                    _ => {}
                }
            }
        }
    }
}

impl VisitMut for Follower<'_> {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        self.attributed(expr);
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        self.block(block);
    }

    fn visit_field_value_mut(&mut self, field: &mut syn::FieldValue) {
        match is_configured(&field.attrs) {
            true => self.branch(&mut field.expr),
            false => _ = self.expression(&mut field.expr),
        }
    }

    fn visit_pat_mut(&mut self, pattern: &mut Pat) {
        match pattern {
            Pat::Ident(it) => _ = self.names.bind(&it.ident, Value::Unknown),
            Pat::Macro(it) => self.may_declare(&it.mac),
            _ => {}
        }
        visit_mut::visit_pat_mut(self, pattern);
    }
}

/// Whether a loop over this surely runs, as one over `0..4` does.
fn has_a_round(items: &Expr) -> bool {
    let number = |end: &Option<Box<Expr>>| match end.as_deref()? {
        Expr::Lit(syn::ExprLit { lit: Lit::Int(int), .. }) => int.base10_parse::<u64>().ok(),
        _ => None,
    };
    let Expr::Range(range) = items else { return false };
    number(&range.start).zip(number(&range.end)).is_some_and(|(start, end)| start < end)
}

/// Whether it is an operator or a call, but for a constructor's, whose type has methods of its own.
fn is_computation(expr: &Expr) -> bool {
    let is_constructor = |path: &syn::Path| {
        let name = path.segments.last().map(|it| it.ident.to_string()).unwrap_or_default();
        name == "new" || name == "from" || name.starts_with(char::is_uppercase)
    };
    match expr {
        Expr::Call(call) => !matches!(&*call.func, Expr::Path(it) if is_constructor(&it.path)),
        other => matches!(other, Expr::MethodCall(_) | Expr::Binary(_)),
    }
}

fn is_constant(name: &str) -> bool {
    name.chars().any(char::is_uppercase) && !name.chars().any(char::is_lowercase)
}

/// What is known of a value once it has met a contract.
pub(super) fn expected(value: Value, shape: &Shape, contract: &Contract) -> Outcome {
    let meet = |own: &Shape| {
        shape.meet(own).ok_or_else(|| format!("its shape is {own}, not {}", contract.text()))
    };
    Ok(match value {
        Value::Temp(own) => Value::Temp(meet(&own)?),
        Value::Operand(own) => Value::Operand(meet(&own)?),
        _ => Value::Unknown,
    })
}

pub(super) fn variable(expr: &Expr) -> Option<&Ident> {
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
