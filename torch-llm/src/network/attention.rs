//! A layer's attention.

use std::num::NonZeroUsize;

use torch::prelude::*;
use torch::{Operand, Rotary};

use super::{Heads, Pass};
use crate::arithmetic::Input;
use crate::requests::{Id, Projection};

pub(super) struct SelfAttention {
    /// The queries, keys and values. The two elements that turn together are side by side, whatever the file has.
    pub(super) qkv_proj: Vec<Projection>,
    /// The norms of each query's head and each key's, in a family that has them.
    pub(super) qk_norms: Option<[Id; 2]>,
    /// Those norms' weights with a row for each head, once they are loaded. The values' rows are never used.
    pub(super) head_weights: Option<Tensor>,
    /// Which of the network's rotations turns its queries and keys, if any does.
    pub(super) rotation: Option<usize>,
    pub(super) reach: Reach,
    pub(super) o_proj: Projection,
}

/// How a layer's queries see the keys up to their own.
#[derive(Clone, Copy)]
pub(crate) struct Reach {
    pub(super) window: Option<NonZeroUsize>,
    pub(super) scale: f64,
}

impl Reach {
    /// Attention's options, for queries from `position` on among at most this many `keys`.
    pub(crate) fn options<'s>(self, position: impl Operand<'s>, keys: usize) -> Attention<'s> {
        let window = self.window.map(NonZeroUsize::get).filter(|&window| window < keys);
        window
            .into_iter()
            .fold(Attention::causal_from(position).scale(self.scale), Attention::window)
    }
}

impl SelfAttention {
    /// `x` is the sum before its `norm`. `tables` has the angles of each of the network's rotations.
    pub(super) fn forward<'s>(
        &self,
        pass: Pass<'_, 's>,
        layer: usize,
        x: Temp<'s>,
        norm: Id,
        tables: &[Rotary<'s>],
    ) -> Temp<'s> {
        profile_span!("attention");
        let (config, head) = (&pass.network.config, pass.network.head);
        let shared = pass.input(pass.normed(x, norm));
        let products = self.qkv_proj.iter().map(|it| {
            // A product of one row computes a norm of its own in its prologue, which saves a dispatch.
            let normed = if x.size(0) == 1 { pass.input(pass.normed(x, norm)) } else { shared };
            let own = self.heads(pass, normed, it, self.rotation.map(|at| &tables[at]));
            (it.rows.start / head..it.rows.end / head, own.to_dtype(pass.arithmetic.in_f32.heads()))
        });
        let heads =
            Heads { products: products.collect(), queries: config.heads, keys: config.kv_heads };
        let mixed = pass.memory.attend(layer, &heads, self.reach);
        pass.project(pass.input(mixed.flatten(1, 2)), &self.o_proj)
    }

    /// One projection's heads as `[tokens, heads, size]`, normalised and turned unless they are values.
    fn heads<'s>(
        &self,
        pass: Pass<'_, 's>,
        x: Input<'s>,
        projection: &Projection,
        rotary: Option<&Rotary<'s>>,
    ) -> Temp<'s> {
        let (config, head) = (&pass.network.config, pass.network.head);
        let own = pass.project(x, projection).unflatten(1, [projection.rows.len() / head, head]);
        let (first, turning) = (projection.rows.start / head, config.heads + config.kv_heads);
        if first >= turning || (rotary.is_none() && self.head_weights.is_none()) {
            return own;
        }
        let heads = own.scope().arange(own.size(1)).unsqueeze(1).expand(own.shape());
        let turn = |x: Temp<'s>| rotary.map_or(x, |rotary| x.rotary_embedding(0, rotary));
        let turned = match &self.head_weights {
            None => turn(own),
            Some(weights) => {
                // A rotation is linear, so the norm's divisor can come last. One kernel then does both.
                let weights = own.scope().lift(weights).narrow(0, first, own.size(1));
                turn(own * weights) * (own.square().mean_dim(2, true) + config.eps).rsqrt()
            }
        };
        heads.lt(turning - first).where_cond(turned, own)
    }
}
