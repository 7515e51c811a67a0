//! A WGSL function for the user's own shader: straight-line code on one row, and one buffer of weights.
//!
//! A [`Function`] is built from lists of scalars. It works out what is constant, computes equal scalars once, and puts
//! the rest side by side in vectors.

mod fold;
mod print;
mod stream;
mod weights;

use std::collections::HashMap;

pub use self::print::Signature;
pub use self::weights::{Member, Storage};
use crate::{DType, MapOp};

/// One number of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar {
    dtype: DType,
    source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Source {
    /// These bits of a register.
    Literal(u32),
    Input {
        input: usize,
        at: usize,
    },
    Lane {
        statement: usize,
        at: usize,
    },
}

impl Scalar {
    /// The number that has these bits in a register.
    pub fn literal(dtype: DType, bits: u32) -> Self {
        Self { dtype, source: Source::Literal(bits) }
    }

    /// The element `at` of one of the function's inputs.
    pub fn input(dtype: DType, input: usize, at: usize) -> Self {
        Self { dtype, source: Source::Input { input, at } }
    }

    fn bits(self) -> Option<u32> {
        match self.source {
            Source::Literal(bits) => Some(bits),
            _ => None,
        }
    }
}

/// An element of a table that an index picks: the one at `first + index * step`, or zeros unless `index < count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Lookup {
    pub member: usize,
    pub index: Scalar,
    pub count: u32,
    pub first: u32,
    pub step: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Work {
    /// The lanes of each operand.
    Apply(MapOp, Vec<Vec<Scalar>>),
    Load {
        member: usize,
        element: usize,
    },
    Lookup(Lookup),
    /// A matrix times a vector. The result is an array of quads.
    Product {
        member: usize,
        vector: Vec<Scalar>,
    },
}

struct Statement {
    /// What its variable is named after.
    op: &'static str,
    dtype: DType,
    width: usize,
    work: Work,
}

/// The statements of a function, each after those that it uses, and the members of its buffer.
#[derive(Default)]
pub struct Function {
    /// The op that new statements are named after.
    pub op: &'static str,
    statements: Vec<Statement>,
    members: Vec<Member>,
    known_work: HashMap<Work, usize>,
    known_scalars: HashMap<(MapOp, DType, Vec<Scalar>), Scalar>,
}

impl Function {
    /// How many statements there are so far.
    pub fn statements(&self) -> usize {
        self.statements.len()
    }

    /// Adds a member to the end of the buffer, and gives its position.
    pub fn add_member(&mut self, member: Member) -> usize {
        self.members.push(member);
        self.members.len() - 1
    }

    /// `op` on each position of `operands`, which have one length.
    pub fn apply(&mut self, op: MapOp, dtype: DType, operands: &[&[Scalar]]) -> Vec<Scalar> {
        let (mut results, mut open) = (Vec::new(), None);
        for at in 0..operands[0].len() {
            let scalars: Vec<_> = operands.iter().map(|operand| operand[at]).collect();
            let key = (op, dtype, scalars);
            let known = Scalar::simplified(op, dtype, &key.2);
            if let Some(known) = known.or_else(|| self.known_scalars.get(&key).copied()) {
                results.push(known);
                continue;
            }
            let statement =
                open.filter(|&it: &usize| self.statements[it].width < 4).unwrap_or_else(|| {
                    let work = Work::Apply(op, vec![Vec::new(); operands.len()]);
                    self.statements.push(Statement { op: self.op, dtype, width: 0, work });
                    self.statements.len() - 1
                });
            let Statement { width, work, .. } = &mut self.statements[statement];
            if let Work::Apply(_, lanes) = work {
                lanes.iter_mut().zip(&key.2).for_each(|(lanes, &scalar)| lanes.push(scalar));
            }
            let result = Scalar { dtype, source: Source::Lane { statement, at: *width } };
            (*width, open) = (*width + 1, Some(statement));
            self.known_scalars.insert(key, result);
            results.push(result);
        }
        results
    }

    /// The number at position `at` of a table.
    pub fn load(&mut self, member: usize, at: usize) -> Scalar {
        let (dtype, width) = (self.members[member].dtype, self.members[member].width());
        self.lanes("weights", dtype, width, Work::Load { member, element: at / width })[at % width]
    }

    /// The numbers of the element that `lookup` picks. Its index is a `U32`.
    pub fn look_up(&mut self, lookup: Lookup) -> Vec<Scalar> {
        let member = self.members[lookup.member];
        self.lanes(self.op, member.dtype, member.width(), Work::Lookup(lookup))
    }

    /// A matrix times `vector`, in `F32`.
    pub fn product(&mut self, member: usize, vector: &[Scalar]) -> Vec<Scalar> {
        let mut vector = vector.to_vec();
        vector.resize(vector.len().next_multiple_of(4), Scalar::literal(DType::F32, 0));
        let width = self.members[member].width();
        self.lanes(self.op, DType::F32, width, Work::Product { member, vector })
    }

    /// Whether a `U32` has just been clamped to less than `count`.
    fn is_below(&self, index: Scalar, count: u32) -> bool {
        let Source::Lane { statement, at } = index.source else { return false };
        let is_bound = |lanes: &Vec<Scalar>| lanes[at].bits().is_some_and(|most| most < count);
        match &self.statements[statement].work {
            Work::Apply(MapOp::Minimum | MapOp::ClampMax, operands) => {
                operands.iter().any(is_bound)
            }
            _ => false,
        }
    }

    fn lanes(&mut self, op: &'static str, dtype: DType, width: usize, work: Work) -> Vec<Scalar> {
        let statement = *self.known_work.entry(work).or_insert_with_key(|work| {
            self.statements.push(Statement { op, dtype, width, work: work.clone() });
            self.statements.len() - 1
        });
        (0..width).map(|at| Scalar { dtype, source: Source::Lane { statement, at } }).collect()
    }
}
