//! The reducing body: splits a program into passes over a row, one for each depth of reduction.

use std::collections::BTreeMap;

use super::params;
use super::team::{team_entry, team_reduction};
use crate::emit::Emitter;
use crate::template::Vars;
use crate::{DType, Destination, Expr, Level, Program, ReduceOp, Store, ValueId, wgsl};

params! {
    /// The sizes of a [`Body::Rows`](super::Body::Rows), whose elements have the shape
    /// `[rows / inner, cols, inner]`. A [`Team`](super::Team) follows.
    RowsParams {
        /// The number of results.
        rows,
        /// The elements that are combined into each result.
        cols,
        /// The distance between a row's elements.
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

/// How a thread goes through its share of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowTraversal {
    /// The thread keeps its whole share, this many elements or quads, in registers. The row is contiguous, and only the
    /// last four items can be past its end.
    InRegisters(u32),
    /// The thread loops, taking this many each round, and loads them again in each pass.
    Looped(u32),
}

pub(super) fn wgsl(vars: &Vars, program: &Program, passes: RowTraversal) -> String {
    team_entry(vars) + &over_a_row(vars, program, passes, wgsl::reduce::ROWS)
}

/// Declares `fn prologue`, in which the whole workgroup runs `program` on one row of `k`.
pub(super) fn prologue(vars: &Vars, program: &Program, items: u32) -> String {
    over_a_row(vars, program, RowTraversal::InRegisters(items), wgsl::matmul::PROLOGUE)
}

fn over_a_row(
    vars: &Vars,
    program: &Program,
    passes: RowTraversal,
    template: &'static str,
) -> String {
    let depths = depths(program);
    let last = depths.iter().copied().max().unwrap_or(0);
    // A fault is raised in the first pass that has its values, so that it needs no pass of its own.
    let pass_of = |store: &Store| match store.to {
        Destination::Fault { condition, .. } => {
            depths[usize::from(condition)].max(depths[usize::from(store.value)])
        }
        _ => last,
    };
    let mut functions = BTreeMap::new();
    let mut emitter = Emitter::new(program);
    if let RowTraversal::InRegisters(items) = passes {
        emitter.loads_ahead(items);
    }
    let loads = emitter.take();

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
            reduce(&mut emitter, passes, &reductions, &|store| pass_of(store) == depth);
        }
        for reduction @ Reduction { op, dtype, .. } in &reductions {
            let (name, combine) =
                (reduction.function(), op.wgsl(*dtype, "a", "b", &mut emitter.imports));
            functions.insert(name.clone(), team_reduction(vars, &name, dtype.register(), &combine));
        }
    }
    let is_last = |store: &Store| store.level == Level::Element && pass_of(store) == last;
    if program.stores.iter().any(is_last) {
        pass(&mut emitter, passes, |emitter, items| emitter.some_stores_of_items(items, &is_last));
    }
    emitter.stores(Level::Row, "live && thread.lane == 0u");

    let items = if let RowTraversal::InRegisters(items) = passes { items } else { 0 };
    let vars = vars
        .clone()
        .set("ITEMS", items)
        .set("IN_REGISTERS", items > 0)
        .set("SURE", items.saturating_sub(4))
        .set("WIDTH", program.width.elements())
        .set_each(["LOADS", "PROGRAM"], [loads, emitter.finish()]);
    functions.into_values().collect::<String>() + &vars.render(template)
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

/// Writes a pass that makes all `reductions`, and the `stores` that are chosen.
fn reduce(
    emitter: &mut Emitter,
    passes: RowTraversal,
    reductions: &[Reduction],
    stores: &dyn Fn(&Store) -> bool,
) {
    for Reduction { id, op, dtype, .. } in reductions {
        emitter.line(format!("var partial{id} = {};", op.identity(*dtype)));
    }
    pass(emitter, passes, |emitter, items| {
        for Reduction { id, op, operand, dtype } in reductions {
            for item in 0..items {
                let lanes = emitter.lanes(*operand, item, Level::Element).into_iter();
                let mut combine = |a: &str, b: &str| op.wgsl(*dtype, a, b, &mut emitter.imports);
                let total = lanes.reduce(|a, b| format!("({})", combine(&a, &b)));
                let (partial, identity) = (format!("partial{id}"), op.identity(*dtype));
                // A branch here would draw the loads into it, and make each wait for the last.
                let share =
                    format!("select({identity}, {}, inside{item})", total.unwrap_or_default());
                let statement = format!("{partial} = {};", combine(&partial, &share));
                emitter.line(statement);
            }
        }
        emitter.some_stores_of_items(items, stores);
    });
    for reduction @ Reduction { id, .. } in reductions {
        emitter.line(format!(
            "let reduced{id} = {}(partial{id}, thread, lanes);",
            reduction.function()
        ));
    }
}

/// Calls `visit` with the number of items in reach. Item `n` is in the row if `inside{n}` holds.
fn pass<'a>(
    emitter: &mut Emitter<'a>,
    passes: RowTraversal,
    visit: impl Fn(&mut Emitter<'a>, u32),
) {
    match passes {
        RowTraversal::InRegisters(items) => visit(emitter, items),
        RowTraversal::Looped(items) => {
            emitter.line(format!("for (var col = first; col < end; col += {items}u * step) {{"));
            for n in 0..items {
                emitter.line(format!("let inside{n} = {n}u * step < end - col;"));
                emitter.line(format!("let col{n} = col + select(0u, {n}u * step, inside{n});"));
                emitter.line(format!("let i{n} = start + col{n} * args.inner;"));
            }
            visit(emitter, items);
            emitter.line("}");
            emitter.forget_elements();
        }
    }
}
