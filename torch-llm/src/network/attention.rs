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
    /// `tables` has the angles of each of the network's rotations.
    pub(super) fn forward<'s>(
        &self,
        pass: Pass<'_, 's>,
        layer: usize,
        x: Temp<'s>,
        tables: &[Rotary<'s>],
    ) -> Temp<'s> {
        profile_span!("attention");
        let (config, head) = (&pass.network.config, pass.network.head);
        let x = pass.input(x);
        let products = self.qkv_proj.iter().map(|it| {
            let own = self.heads(pass, x, it, self.rotation.map(|at| &tables[at]));
            (it.heads(head), own.to_dtype(pass.arithmetic.in_f32.heads()))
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
        let (heads, turning) = (projection.heads(head), config.heads + config.kv_heads);
        let own = pass.project(x, projection).unflatten(1, [heads.len(), head]);
        if heads.start >= turning || (rotary.is_none() && self.head_weights.is_none()) {
            return own;
        }
        let (scope, has_values) = (own.scope(), heads.end > turning);
        let turn = |x: Temp<'s>| rotary.map_or(x, |rotary| x.rotary_embedding(0, rotary));
        let weights = self.head_weights.as_ref();
        let turned = match weights.map(|it| scope.lift(it).narrow(0, heads.start, heads.len())) {
            None => turn(own),
            // A rotation is linear, so the norm's divisor can come last. One kernel then does both, for the heads
            // that are not values.
            Some(weights) if has_values => {
                turn(own * weights) * (own.square().mean_dim(2, true) + config.eps).rsqrt()
            }
            Some(weights) => turn(own.rms_norm(scope.ones([head]), config.eps) * weights),
        };
        if !has_values {
            return turned;
        }
        let each = scope.arange(heads.len()).unsqueeze(1).expand(own.shape());
        each.lt(turning - heads.start).where_cond(turned, own)
    }
}
