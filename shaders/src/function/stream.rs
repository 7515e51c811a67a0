//! Finds two products that can share a loop: each round computes a quad of the first, does the elementwise work on it, and
//! adds its terms to the second.
//!
//! The first product's results then need no array. An array that a loop fills lies in memory, and not in registers.

use std::collections::HashSet;

use super::{Function, Scalar, Source, Work};

/// What gives the vector of a product, a quad at a time.
#[derive(Default)]
pub(super) struct Stream {
    /// The earlier product.
    pub(super) source: Option<usize>,
    /// The statements between the two for the first quad, in order. In each round, their loads move on by one element.
    pub(super) body: Vec<usize>,
    /// What every round uses alike.
    pub(super) invariants: Vec<Scalar>,
    /// The earlier product, and the elementwise statements of all quads.
    computed: HashSet<usize>,
    /// The statements that stand for each one of the body, quad by quad.
    matched: HashSet<Vec<usize>>,
}

impl Function {
    /// The stream that gives the vector of the statement `product`, if nothing else needs any part of it.
    pub(super) fn stream_into(&self, product: usize, results: &[Vec<Scalar>]) -> Option<Stream> {
        let Work::Product { vector, .. } = &self.statements[product].work else { return None };
        let mut stream = Stream::default();
        stream.follow(self, &vector.chunks(4).collect::<Vec<_>>(), 0)?;
        let is_in = |scalar: &Scalar, set: &dyn Fn(&usize) -> bool| matches!(scalar.source, Source::Lane { statement, .. } if set(&statement));
        let is_computed = |it: &usize| stream.computed.contains(it);
        let others = (0..self.statements.len()).filter(|it| *it != product && !is_computed(it));
        let mut used =
            others.flat_map(|it| self.statements[it].work.operands()).chain(results.concat());
        let is_own = |it: &usize| is_computed(it) || stream.body.contains(it);
        let is_enclosed = !used.any(|it| is_in(&it, &is_computed))
            && !stream.invariants.iter().any(|it| is_in(it, &is_own));
        (stream.source.is_some() && is_enclosed).then_some(stream)
    }
}

impl Stream {
    /// Adds the work that gives `quads`, if that is the same for each.
    fn follow(&mut self, function: &Function, quads: &[&[Scalar]], depth: usize) -> Option<()> {
        /// No activation is deeper.
        const MAX_DEPTH: usize = 32;
        if quads.iter().all(|&it| it == quads[0]) {
            self.invariants.extend(quads[0]);
            return Some(());
        }
        let homes: Vec<_> = quads.iter().map(|it| home(it)).collect::<Option<_>>()?;
        let (first, statements) = (homes[0].0, homes.iter().map(|it| it.0).collect::<Vec<_>>());
        let works = || statements.iter().map(|&it| &function.statements[it].work);
        match function.statements[first].work {
            Work::Product { .. } => {
                let is_whole = function.statements[first].width == 4 * quads.len()
                    && homes.iter().copied().eq((0..quads.len()).map(|at| (first, at)));
                self.computed.insert(first);
                return (is_whole && *self.source.get_or_insert(first) == first).then_some(());
            }
            _ if self.matched.contains(&statements) => return Some(()),
            _ if self.body.contains(&first) || depth > MAX_DEPTH => return None,
            Work::Load { member, element } => {
                let is_next = |(at, work): (usize, &Work)| {
                    *work == Work::Load { member, element: element + at }
                };
                works().enumerate().all(is_next).then_some(())?;
            }
            Work::Apply(op, ref operands) => {
                let dtype = function.statements[first].dtype;
                statements.iter().all(|&it| function.statements[it].dtype == dtype).then_some(())?;
                for position in 0..operands.len() {
                    let operands = works().map(|work| match work {
                        Work::Apply(own, operands) if *own == op => Some(&operands[position][..]),
                        _ => None,
                    });
                    self.follow(function, &operands.collect::<Option<Vec<_>>>()?, depth + 1)?;
                }
                self.computed.extend(&statements);
            }
            Work::Lookup(_) => return None,
        }
        self.body.push(first);
        self.matched.insert(statements);
        Some(())
    }
}

/// The statement that a `quad` is four neighbouring lanes of, and which of its quads that is.
fn home(quad: &[Scalar]) -> Option<(usize, usize)> {
    let Source::Lane { statement, at } = quad[0].source else { return None };
    let lanes = (at..at + 4).map(|at| Source::Lane { statement, at });
    (at % 4 == 0 && quad.iter().map(|it| it.source).eq(lanes)).then_some((statement, at / 4))
}
