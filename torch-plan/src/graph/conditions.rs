//! What a rewrite has assumed of the run-time values: the numbers and offsets, which are no part of its key.
//!
//! Most run-time values pass through to the new trace. A rewrite that looks at a value leaves a condition, and a call
//! that breaks the condition is rewritten anew.

use torch_shaders::DType;

use super::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::Prim;

/// Holds if the value `at`, less the value `less`, agrees with `bits` wherever `mask` is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Condition {
    at: u32,
    less: Option<u32>,
    bits: u32,
    mask: u32,
}

impl Condition {
    /// The condition that these bits stay as they are in `values`.
    pub(super) fn keeping(values: &[u32], at: u32, less: Option<u32>, mask: u32) -> Self {
        let condition = Self { at, less, bits: 0, mask };
        Self { bits: condition.bits_in(values), ..condition }
    }

    #[inline]
    pub(super) fn holds(&self, values: &[u32]) -> bool {
        self.bits_in(values) == self.bits
    }

    #[inline]
    fn bits_in(&self, values: &[u32]) -> u32 {
        let less = self.less.map_or(0, |at| values[at as usize]);
        values[self.at as usize].wrapping_sub(less) & self.mask
    }
}

impl Graph<'_> {
    fn assume(&mut self, at: u32, less: Option<u32>) {
        self.conditions.push(Condition::keeping(&self.recorded.values, at, less, u32::MAX));
    }

    /// Assumes that a node's own run-time value at `position` stays as it is.
    pub(crate) fn pin(&mut self, id: NodeId, position: u32) {
        if let Some(first) = self.node(id).values {
            self.assume(first + position, None);
        }
    }

    /// A constant that follows a node's own run-time value at `position`.
    pub(crate) fn run_time_value(&mut self, id: NodeId, position: u32, dtype: DType) -> Value {
        let at = self.node(id).values.expect("it was recorded") + position;
        let constant = self.constant(self.recorded.values[at as usize], dtype);
        self.nodes[constant.node as usize].values = Some(at);
        constant
    }

    /// `outer` views a copy of `inner`. This gives the same elements as a view of `inner`'s node. Unless `inner` is a
    /// whole result, the offset of `outer` is assumed to stay as it is.
    pub(crate) fn through(&mut self, outer: Value, inner: Value) -> Option<Value> {
        if self.is_whole(inner) {
            return Some(Value { node: inner.node, ..outer });
        }
        let layout = outer.layout.through(&inner.layout)?;
        if !matches!(self.prim(inner.node), Prim::Constant(_)) {
            self.pin_offset(outer);
        }
        Some(Value { layout, is_known_whole: false, ..inner })
    }

    /// Assumes that a view's offset stays as it is, and gives the view with that fixed offset.
    pub(crate) fn pin_offset(&mut self, value: Value) -> Value {
        if let Some(at) = value.follows {
            self.assume(at, None);
        }
        Value { follows: None, ..value }
    }

    /// Whether two values have the same elements in the same order. If so, a condition holds later calls to that.
    pub(crate) fn are_same(&mut self, a: Value, b: Value) -> bool {
        let are_same = (a.node, a.layout.offset) == (b.node, b.layout.offset)
            && a.layout.merged() == b.layout.merged();
        match (a.follows, b.follows) {
            _ if !are_same || a.follows == b.follows => {}
            (Some(at), less) | (less, Some(at)) => self.assume(at, less),
            (None, None) => {}
        }
        are_same
    }
}
