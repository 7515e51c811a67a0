//! The reducing body: splits a program into passes over a row, one for each depth of reduction.

use std::collections::BTreeMap;

use super::{params, team_entry, team_reduction};
use crate::emit::Emitter;
use crate::template::Vars;
use crate::{DType, Expr, Level, Program, ReduceOp, ValueId};

params! {
    /// The sizes of a [`Body::Rows`](super::Body::Rows), whose elements have the shape
    /// `[rows / inner, cols, inner]`. A [`Team`](super::Team) follows.
    RowsParams {
        /// The number of results.
        rows,
        /// The elements combined into each.
        cols,
        /// The distance between them.
        inner,
        /// How many teams share a row. Row values are stored as `[parts, rows]`.
        parts,
        /// The columns in a part.
        part_cols,
    }
}

struct Reduction {
    id: ValueId,
    op: ReduceOp,
    operand: ValueId,
    dtype: DType,
}

impl Reduction {
    fn function(&self) -> String {
        format!("team_{:?}_{}", self.op, self.dtype)
    }
}

pub(super) fn wgsl(vars: Vars, program: &Program, items: Option<u32>) -> String {
    let depths = depths(program);
    let last = depths.iter().copied().max().unwrap_or(0);
    let mut functions = BTreeMap::new();
    let mut emitter = Emitter::new(program);

    for depth in 0..=last {
        let mut reductions = Vec::new();
        for (id, value) in (0..).zip(&program.values) {
            match value.expr {
                Expr::Reduce(op, operand) if depths[usize::from(id)] == depth + 1 => {
                    reductions.push(Reduction { id, op, operand, dtype: value.dtype });
                }
                // Row values are computed here, so that they are not left inside a loop.
                _ if value.level == Level::Row && depths[usize::from(id)] == depth => {
                    emitter.lanes(id, 0, Level::Row);
                }
                _ => {}
            }
        }
        if depth < last {
            reduce(&mut emitter, items, &reductions);
        }
        for reduction @ Reduction { op, dtype, .. } in &reductions {
            let (name, combine) = (reduction.function(), op.wgsl(*dtype, "a", "b"));
            functions
                .insert(name.clone(), team_reduction(&vars, &name, dtype.register(), &combine));
        }
    }
    if program.stores.iter().any(|store| store.level == Level::Element) {
        pass(&mut emitter, items, |emitter, item, inside| {
            emitter.stores(Level::Element, item, inside)
        });
    }
    emitter.stores(Level::Row, 0, Some("live && thread.lane == 0u"));

    let prelude = team_entry(&vars) + &functions.into_values().collect::<String>();
    let vars = vars.set("ITEMS", items.unwrap_or(0)).set("PROGRAM", emitter.finish());
    prelude + &vars.render(include_str!("../wgsl/rows.wgsl"))
}

/// For each value, how many reductions in a row it waits for.
fn depths(program: &Program) -> Vec<u32> {
    let mut depths: Vec<u32> = Vec::new();
    for value in &program.values {
        let below = value.expr.operands().iter().map(|&id| depths[usize::from(id)]).max();
        depths.push(below.unwrap_or(0) + u32::from(matches!(value.expr, Expr::Reduce(..))));
    }
    depths
}

/// One pass that makes every one of `reductions`.
fn reduce(emitter: &mut Emitter, items: Option<u32>, reductions: &[Reduction]) {
    for Reduction { id, op, dtype, .. } in reductions {
        emitter.line(format!("var partial{id} = {};", op.identity(*dtype)));
    }
    pass(emitter, items, |emitter, item, inside| {
        for Reduction { id, op, operand, dtype } in reductions {
            let partial = format!("partial{id}");
            let lanes = emitter.lanes(*operand, item, Level::Element);
            let total = lanes.into_iter().reduce(|a, b| format!("({})", op.wgsl(*dtype, &a, &b)));
            let next = op.wgsl(*dtype, &partial, &total.unwrap_or_default());
            emitter.line(format!("if {} {{ {partial} = {next}; }}", inside.unwrap_or("true")));
        }
    });
    for reduction @ Reduction { id, .. } in reductions {
        emitter.line(format!("let reduced{id} = {}(partial{id}, thread);", reduction.function()));
    }
}

/// Calls `visit` with each item of the thread's share, and the condition that it is in the row.
fn pass(
    emitter: &mut Emitter,
    items: Option<u32>,
    visit: impl Fn(&mut Emitter, u32, Option<&str>),
) {
    match items {
        Some(items) => {
            (0..items).for_each(|item| visit(emitter, item, Some(&format!("inside{item}"))))
        }
        None => {
            emitter.line("for (var col = first; col < end; col += step) {");
            emitter.line("let i0 = start + col * args.inner;");
            visit(emitter, 0, None);
            emitter.line("}");
            emitter.forget_elements();
        }
    }
}
