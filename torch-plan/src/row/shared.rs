//! Values that are the same for every row: literals, and the weights in the function's buffer.

use torch_shaders::{DType, Member, Scalar, Storage};

use super::{Lowering, Operand, Weight};
use crate::prims::{Constant, Map, Supply};
use crate::{Layout, Prim};

impl Lowering<'_> {
    /// The elements at some `addresses` of a node that depends on no input.
    pub(super) fn shared(&mut self, id: usize, addresses: &[u32]) -> Vec<Scalar> {
        if let Some(literals) = addresses.iter().map(|&at| self.literal(id, at)).collect() {
            return literals;
        }
        let (first, last) =
            addresses.iter().fold((u32::MAX, 0), |(a, b), &at| (a.min(at), b.max(at)));
        let len = (last - first) as usize + 1;
        let layout = Layout { offset: first, ..Layout::contiguous([len].into()) };
        // Biases and scales are few, and some would not fit in a half.
        let member =
            self.member(Operand { node: id, layout }, Storage::Table { len, width: 4 }, false);
        addresses.iter().map(|&at| self.function.load(member, (at - first) as usize)).collect()
    }

    /// The position of the member that holds `source`, stored in this way.
    pub(super) fn member(
        &mut self,
        source: Operand,
        storage: Storage,
        may_be_rounded: bool,
    ) -> usize {
        let dtype = self.nodes[source.node].dtype;
        let is_halved =
            dtype == DType::F16 || (dtype == DType::F32 && self.halves && may_be_rounded);
        let weight = Weight { source, member: Member { storage, dtype, is_halved } };
        self.weights.iter().position(|known| *known == weight).unwrap_or_else(|| {
            self.weights.push(weight);
            self.function.add_member(weight.member)
        })
    }

    /// An element of a node, if the host can work it out once and for all.
    fn literal(&mut self, id: usize, address: u32) -> Option<Scalar> {
        if let Some(&known) = self.literals.get(&(id, address)) {
            return known;
        }
        let node = &self.nodes[id];
        let bits = |bits| Some(Scalar::literal(node.dtype, bits));
        let literal = match (node.prim, &node.contents) {
            (_, Some(contents)) => bits(contents[address as usize]),
            (Prim::Constant(Constant { bits: own, supply: Supply::Fixed }), _) => bits(own),
            (Prim::Iota(_), _) => bits(address),
            (Prim::Map(Map(op)), _) => {
                let operand = |it: &Operand| self.literal(it.node, address_of(&it.layout, address));
                let operands: Option<Vec<_>> = node.operands.iter().map(operand).collect();
                operands.and_then(|operands| Scalar::simplified(op, node.dtype, &operands))
            }
            _ => None,
        };
        self.literals.insert((id, address), literal);
        literal
    }
}

/// Where the element `index` of a view lies.
fn address_of(view: &Layout, index: u32) -> u32 {
    let step = |(address, rest): (u32, u32), (size, stride): (u32, u32)| {
        (address.wrapping_add(stride.wrapping_mul(rest % size)), rest / size)
    };
    view.merged().axes().rev().fold((view.offset, index), step).0
}
