//! Lowers `y[mask] = f(x[mask])` without reading how many elements the mask picks.
//!
//! A `NonZero` or a `Compress` is first taken to pick every row. The rows that it should have left out are *dead*. Each
//! value that follows is tagged with the axis that its rows lie along, and a scatter, which skips the dead rows, ends that:
//!
//! ```text
//! mask              = [no, yes, no]
//! at   = NonZero    = [0, 1, 2]           rows 0 and 2 are dead
//! rows = GatherND   = [·, x₁, ·]
//! y    = ScatterND  = [y₀, f(x₁), y₂]
//! ```
//!
//! That is right as long as no node mixes rows or looks at their count, which [`rules`] sees to. At the first that does,
//! lowering goes back to the `NonZero`, and reads its count after all.

mod rules;

use std::collections::{HashMap, HashSet};

use self::rules::{Content, Form, Masked};
use super::select::coordinates;
use super::{Call, Stop};
use crate::ElementType::Bool;
use crate::file::Name;
use crate::values::{Id, Value};

/// The most elements in a value that has dead rows. Past this, their work costs more than a read.
const MAX_ELEMENTS: usize = 1 << 24;

/// A node among those of the graphs that have been entered.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) depth: usize,
    pub(crate) node: usize,
}

/// All that follows from one mask.
#[derive(Clone)]
struct Region {
    mask: Id,
    /// A vector that is true for each row that is not dead.
    live: Id,
    /// The first node that picked by the mask, and its output.
    start: Position,
    name: Name,
}

#[derive(Clone, Default)]
pub(crate) struct Masking {
    /// In the order that they began.
    regions: Vec<Region>,
    /// The values that have dead rows or their count, each with its region's position.
    tags: HashMap<Id, (usize, Form)>,
    /// The outputs of the nodes that have to read their counts.
    counted: HashSet<Name>,
}

impl Masking {
    /// Lowers a node that picks by a mask or has a tagged input. `None` for any other.
    pub(crate) fn lower<'b>(
        &mut self,
        call: &Call<'b>,
        position: Position,
        is_custom: bool,
    ) -> Result<Option<Vec<Value<'b>>>, Stop> {
        let inputs = || (0..call.node.inputs.len()).map(|at| call.optional(at));
        let Some(region) = self.first_region(inputs().flatten().map(|input| input.id)) else {
            return Ok(if is_custom { None } else { self.pick(call, position) });
        };
        let tags: Vec<_> = inputs().map(|input| self.tags.get(&input?.id).copied()).collect();
        let forms = tags.iter().map(|tag| tag.map(|(_, form)| form)).collect();
        let (live, first_new) =
            (call.builder.value(self.regions[region].live), call.builder.next_id());
        let is_plain = !is_custom && tags.iter().flatten().all(|&(own, _)| own == region);
        let outputs = is_plain.then(|| Masked { call, forms, live }.lower()).flatten();

        // An op may give an input as its result, and that must not take on a tag.
        let can_be_tagged = |(output, form): &(Value, Option<Form>)| {
            let is_own = output.id >= first_new || self.tags.contains_key(&output.id);
            form.is_none() || (is_own && output.numel() <= MAX_ELEMENTS)
        };
        let outputs =
            outputs.filter(|all| call.builder.check().is_ok() && all.iter().all(can_be_tagged));
        let outputs = outputs.ok_or(Stop::Count(region))?;
        self.tags.extend(
            outputs.iter().filter_map(|&(output, form)| Some((output.id, (region, form?)))),
        );
        Ok(Some(outputs.into_iter().map(|(output, _)| output).collect()))
    }

    /// Lowers a `NonZero` or a `Compress` as if it picked every row, unless it has to count them or need not.
    fn pick<'b>(&mut self, call: &Call<'b>, start: Position) -> Option<Vec<Value<'b>>> {
        let mask = match &*call.node.op {
            "NonZero" => call.optional(0)?,
            "Compress" => call.optional(1)?,
            _ => return None,
        };
        let (name, x, rows) = ((*call.node.outputs.first()?)?, call.optional(0)?, mask.numel());
        let is_known = mask.is_on_host() || mask.nonzeros().is_some();
        // An axis of one row could not be told from the axes that are broadcast.
        if is_known || self.counted.contains(&name) || !(2..=MAX_ELEMENTS).contains(&rows) {
            return None;
        }
        call.expect_tensors().ok()?;
        let live = mask.flatten().cast(Bool);
        let (picked, axis) = match (&*call.node.op, call.node.int("axis")) {
            ("NonZero", _) => (coordinates(mask, call.builder.iota(rows)), 1),
            (_, axis) => {
                let x = if axis.is_some() { x } else { x.flatten() };
                let axis = x.axis(axis.unwrap_or(0)).ok().filter(|&axis| x.size(axis) == rows)?;
                (live.along(axis, x.rank()).choose(x, 1), axis)
            }
        };
        let region = self.regions.iter().position(|it| it.mask == mask.id).unwrap_or_else(|| {
            self.regions.push(Region { mask: mask.id, live: live.id, start, name });
            self.regions.len() - 1
        });
        self.tags.insert(picked.id, (region, Form::Rows(axis, Content::Data)));
        Some(vec![picked])
    }

    /// The earliest region that any of these values belongs to.
    pub(crate) fn first_region(&self, values: impl IntoIterator<Item = Id>) -> Option<usize> {
        let regions = values.into_iter().take_while(|_| !self.tags.is_empty());
        regions.filter_map(|id| Some(self.tags.get(&id)?.0)).min()
    }

    /// Gives up a region and those after it. Lowering is to go on from the position that this gives.
    pub(crate) fn give_up(&mut self, region: usize) -> Position {
        let Region { start, name, .. } = self.regions[region];
        self.counted.insert(name);
        self.keep(region);
        start
    }

    /// Forgets the regions that began at this depth or deeper. Nothing needs their values any more.
    pub(crate) fn end_from(&mut self, depth: usize) {
        self.keep(self.regions.partition_point(|region| region.start.depth < depth));
    }

    fn keep(&mut self, count: usize) {
        if count < self.regions.len() {
            self.regions.truncate(count);
            self.tags.retain(|_, &mut (region, _)| region < count);
        }
    }
}
