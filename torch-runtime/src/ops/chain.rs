//! Lets a narrow product start from the input of the products before it, so that they are one kernel.

use smallvec::SmallVec;
use torch_macros::tensor_ops;
use torch_plan::prims::{Hidden, Layers, Map, Matmul};
use torch_plan::{Layout, Prim};
use torch_shaders::MapOp;

use crate::autograd::is_grad_enabled;
use crate::scope::{Handle, with_stack};
use crate::shape::Shape;
use crate::tensor::Temp;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The product of these values, as `rows` rows, and a matrix, if they are the result of a narrow layer.
    pub(super) fn chained(self, rows: usize, weight: Self) -> Option<Self> {
        let ([inputs, outputs], target) = ([weight.size(0), weight.size(1)], self.scope().target());
        let needs_gradient = is_grad_enabled() && (self.requires_grad() || weight.requires_grad());
        let has_room = target.workgroup_bytes() >= Layers::WORKGROUP_BYTES;
        if needs_gradient || !target.passes.fuse || !has_room {
            return None;
        }
        let (mut x, mut bias, mut activation) = (self, None, None);
        if let Some((Prim::Map(Map(op)), operands)) = x.made_by()
            && Layers::takes_activation(op)
        {
            (x, activation) = (Self::new(operands[0]), Some(op));
        }
        if let Some((Prim::Map(Map(MapOp::Add)), operands)) = x.made_by() {
            let added = Self::new(operands[1]);
            let row = added.layout().reshape([rows, inputs].into())?;
            (x, bias) = (Self::new(operands[0]), Some(added.relayout(row.only(1..2)).in_memory()));
            (row.strides[0] == 0).then_some(())?;
        }
        let is_whole = x.dtype() == self.dtype() && x.layout() == Layout::contiguous(x.shape());
        let (prim, operands) =
            is_whole.then(|| x.relayout(Layout::contiguous([rows, inputs].into())).made_by())??;
        let mut operands: SmallVec<[Self; 12]> = operands.into_iter().map(Self::new).collect();
        let before = match prim {
            Prim::Layers(layers) => layers,
            Prim::Matmul(Matmul::PLAIN) if Layers::takes([rows, operands[0].size(1), inputs]) => {
                Layers::FIRST
            }
            _ => return None,
        };
        let layers = before.extended(Hidden { has_bias: bias.is_some(), activation })?;
        operands.extend(bias.into_iter().chain([weight]));
        let pages = operands.iter().map(|it| it.pages()).sum::<u64>()
            + target.pages(rows * outputs, self.dtype());
        (pages <= target.max_bindings.into() && target.page_bytes >= Layers::MAX_SCRATCH_BYTES)
            .then(|| {
                self.scope().record(layers, self.dtype(), Shape::from([rows, outputs]), &operands)
            })
    }

    fn made_by(self) -> Option<(Prim, SmallVec<[Handle; 4]>)> {
        with_stack(|stack| stack.maker(self.handle))
    }
}
