//! Makes a graph fit in a limit of memory, by cutting it into strips and by computing values again.
//!
//! Each way has one number that trades time for memory: the strips, or the segments. The search plans a few numbers for each
//! way, and takes the quickest plan that fits by an estimate. So it costs a bounded number of plans, and what it says of
//! memory is exact.

mod axis;
mod cut;
mod passes;
mod recompute;
mod strips;
mod views;
mod windows;

use std::sync::Arc;

use torch_shaders::DType;

use self::axis::Cuts;
use self::passes::Passes;
use self::recompute::Peak;
pub(crate) use self::recompute::marked_stretches;
use crate::error::Result;
use crate::graph::{Graph, Rewritten, Shaped};
use crate::ir::{Invocations, NodeId, Trace};
use crate::prims::Prim;
use crate::rewrite::Rewriting;
use crate::{Choices, Home, Plan, Schedule, Target, select};

/// No graph is cut into more nodes than this, or into more than [`LEAST_STRIPS`] copies of itself if that is more.
const MAX_NODES: usize = 12_000;
const LEAST_STRIPS: usize = 16;
/// How many sizes are tried for the values that stay whole between passes, besides none.
const KEPT_SIZES: usize = 4;

/// How much longer strips of columns take than strips of rows. Their own rows are short, and seldom whole quads.
const SLOWNESS_OF_COLUMNS: f64 = 1.15;

/// Why a node is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Whole,
    /// It does one of so many strips of its work.
    Strip {
        at: u32,
        of: u32,
    },
    /// It computes a value again.
    Again,
}

/// What was done to a trace to make it smaller.
#[derive(Debug)]
pub struct Fitting {
    /// The memory that it would have needed, unless the device could not have run it at all.
    pub whole_bytes: Option<u64>,
    /// The arithmetic that was added, as a share of what there was, and the dispatches.
    pub added_work: f64,
    pub added_dispatches: usize,
}

/// The quickest rewrite whose plan needs at most `limit` bytes, or failing that the one that needs least.
pub fn fit(
    recorded: &Trace,
    shaped: &impl Shaped,
    invocations: &Invocations,
    target: &Target,
    choices: &Choices,
    limit: u64,
) -> Result<Rewritten> {
    let start = Rewriting::start(recorded, shaped, target, choices);
    let mut search =
        Search { start: &start, invocations, choices, limit, slowness: 1.0, best: None };
    let plain = search.measure(start.graph.clone(), false);
    let whole = plain.as_ref().ok().map(|it| it.cost);
    let refusal = plain.map(|it| search.best = Some(it)).err();
    if whole.is_none_or(|it| it.bytes > limit) {
        let (graph, users) = (&start.graph, Users::new(&start.graph));
        search.strips(graph);
        let peak = Peak::of(graph, &users);
        let leanest = search.least_number(
            peak.most_segments(),
            |count| peak.in_segments(graph, &users, count),
            false,
        );
        if let Some(count) = leanest.filter(|_| !search.has_found()) {
            search.strips(&peak.in_segments(graph, &users, count));
        }
    }
    let Attempt { mut rewritten, cost, is_cut } =
        search.best.ok_or_else(|| refusal.expect("the plain plan was refused"))?;
    if is_cut {
        let before = whole.unwrap_or(cost);
        rewritten.trace.fitting = Some(Arc::new(Fitting {
            whole_bytes: whole.map(|it| it.bytes),
            added_work: cost.flops as f64 / before.flops.max(1) as f64 - 1.0,
            added_dispatches: cost.dispatches.saturating_sub(before.dispatches),
        }));
    }
    Ok(rewritten)
}

#[derive(Clone, Copy)]
struct Cost {
    bytes: u64,
    flops: u64,
    dispatches: usize,
    nanoseconds: f64,
}

struct Attempt {
    rewritten: Rewritten,
    cost: Cost,
    is_cut: bool,
}

struct Search<'s, 'a> {
    start: &'s Rewriting<'a>,
    invocations: &'s Invocations,
    choices: &'s Choices,
    limit: u64,
    /// What the times of the present attempts are multiplied by.
    slowness: f64,
    best: Option<Attempt>,
}

impl<'a> Search<'_, 'a> {
    fn has_found(&self) -> bool {
        self.best.as_ref().is_some_and(|it| it.cost.bytes <= self.limit)
    }

    fn measure(&self, graph: Graph<'a>, is_cut: bool) -> Result<Attempt> {
        let (target, rewritten) =
            (graph.target, self.start.finish_as(graph, is_cut, self.invocations));
        let trace = &rewritten.trace;
        let plan = Plan::new(
            Arc::new(Schedule::new(&trace.nodes, target)),
            trace,
            target,
            self.choices,
            None,
        )?;
        Ok(Attempt { cost: Cost::of(&plan, trace, target), rewritten, is_cut })
    }

    /// Plans a graph, and keeps it if it is the best so far.
    fn attempt(&mut self, graph: Graph<'a>) -> Option<Cost> {
        let mut attempt = self.measure(graph, true).ok()?;
        attempt.cost.nanoseconds *= self.slowness;
        let rank = |cost: Cost| (cost.bytes.max(self.limit), cost.nanoseconds);
        let cost = attempt.cost;
        if self.best.as_ref().is_none_or(|best| rank(cost) < rank(best.cost)) {
            self.best = Some(attempt);
        }
        Some(cost)
    }

    fn strips(&mut self, graph: &Graph<'a>) {
        let graph = &prepared(graph.clone());
        let users = Users::new(graph);
        for (cuts, are_columns) in Cuts::all(graph, &users) {
            self.slowness = if are_columns { SLOWNESS_OF_COLUMNS } else { 1.0 };
            let mut sizes = Passes::keepable(graph, &users, &cuts);
            // Sizes that are close make much the same passes.
            sizes.reverse();
            sizes.dedup_by(|smaller, larger| 3 * *smaller > 2 * *larger);
            for kept in [0].into_iter().chain(sizes.into_iter().take(KEPT_SIZES + 1)) {
                if kept > 0 && kept >= self.limit && self.has_found() {
                    continue;
                }
                if let Some(passes) = Passes::new(graph, &users, &cuts, kept) {
                    let most =
                        passes.most_strips(MAX_NODES.max(LEAST_STRIPS * graph.order().len()));
                    self.least_number(most, |count| passes.written_out(graph, count), true);
                }
            }
        }
        self.slowness = 1.0;
    }

    /// Looks for the least number from 2 to `most` whose graph fits, and gives the one that needed least memory. The numbers
    /// that are tried until one fits do not depend on the limit, so the least that a search reports can be reached again.
    fn least_number(
        &mut self,
        most: usize,
        graph: impl Fn(usize) -> Graph<'a>,
        doubles: bool,
    ) -> Option<usize> {
        let next = |count: usize| if doubles { 2 * count } else { count + count.div_ceil(3) };
        let counts =
            std::iter::successors(Some(2), |&count| (count < most).then(|| next(count).min(most)));
        let (mut too_few, mut leanest) = (1, None::<(u64, usize)>);
        for count in counts.filter(|_| most > 1) {
            let quickest =
                self.best.as_ref().filter(|_| self.has_found()).map(|it| it.cost.nanoseconds);
            let Some(cost) = self.attempt(graph(count)) else {
                too_few = count;
                continue;
            };
            if cost.bytes <= self.limit {
                let mut enough = count;
                while 8 * (enough - too_few) > enough.max(8) {
                    let middle = too_few.midpoint(enough);
                    let fits = self.attempt(graph(middle)).is_some_and(|it| it.bytes <= self.limit);
                    *(if fits { &mut enough } else { &mut too_few }) = middle;
                }
                return Some(enough);
            }
            let has_stalled =
                doubles && leanest.is_some_and(|(bytes, _)| cost.bytes > bytes - bytes / 50);
            leanest = leanest.min(Some((cost.bytes, count))).or(Some((cost.bytes, count)));
            if has_stalled || quickest.is_some_and(|it| cost.nanoseconds > it) {
                break;
            }
            too_few = count;
        }
        leanest.map(|it| it.1)
    }
}

/// The graph with each node in a form that can be cut.
fn prepared(mut graph: Graph) -> Graph {
    graph.replace_each(|graph, id| match graph.prim(id) {
        // A norm of long rows is cut across them, so its sums must be nodes.
        Prim::Standardise(it) if it.shape.cols > it.shape.rows() => {
            Some(select::spelt_out_norm(graph, id, it))
        }
        _ => None,
    });
    // A pass of a sort has no value. As a list of its rows, it can be cut as its results are.
    graph.visit(|graph, id| match graph.prim(id) {
        Prim::Sort(sort) => graph.set_shape(id, [sort.rows as usize].into()),
        Prim::ResultOf(_) => graph.set_operand(id, 1, graph.whole(graph.operands(id)[1].node)),
        _ => {}
    });
    graph.settle();
    graph
}

impl Cost {
    /// The time is that of a large GPU. Only its order among plans matters.
    fn of(plan: &Plan, trace: &Trace, target: &Target) -> Self {
        const DISPATCH_NANOSECONDS: f64 = 5000.0;
        const BYTES_A_NANOSECOND: f64 = 2000.0;
        let mut cost =
            Self { bytes: plan.needed_bytes(), flops: 0, dispatches: 0, nanoseconds: 0.0 };
        for (at, (group, step)) in plan.schedule.groups.iter().zip(&plan.steps).enumerate() {
            let dispatches = (0..step.launches.len())
                .filter(|&it| plan.derivations.of_launch(at, it).is_none())
                .count();
            let flops: u64 = group.nodes.iter().map(|&id| trace.flops(id)).sum();
            let is_stored = |&&id: &&NodeId| {
                plan.schedule.slot_of[id as usize].is_some_and(|it| {
                    !matches!(plan.schedule.slots[it as usize].home, Home::Input(_))
                })
            };
            let stored: u64 = group
                .nodes
                .iter()
                .filter(is_stored)
                .map(|&id| u64::from(trace.count(id)) * trace.node(id).dtype.size() as u64)
                .sum();
            let is_on_matrix_units = trace.node(group.anchor).dtype == DType::F16
                && target.has_matrix_units_for(DType::F16);
            let flops_a_nanosecond = if is_on_matrix_units { 150e3 } else { 30e3 };
            cost.flops += flops;
            cost.dispatches += dispatches;
            // What is stored is also loaded.
            cost.nanoseconds += dispatches as f64 * DISPATCH_NANOSECONDS
                + flops as f64 / flops_a_nanosecond
                + 2.0 * stored as f64 / BYTES_A_NANOSECOND;
        }
        cost
    }
}

/// For each node, the nodes that read it, each with the position of that operand.
struct Users(Vec<Vec<(NodeId, usize)>>);

impl Users {
    fn new(graph: &Graph) -> Self {
        let mut users = vec![Vec::new(); graph.len()];
        for &id in graph.order() {
            graph
                .operands(id)
                .iter()
                .enumerate()
                .for_each(|(at, it)| users[it.node as usize].push((id, at)));
        }
        Self(users)
    }

    fn of(&self, id: NodeId) -> &[(NodeId, usize)] {
        &self.0[id as usize]
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
