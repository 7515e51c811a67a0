//! Scaled dot-product attention.

use std::num::NonZeroU32;

use torch_macros::tensor_ops;
use torch_shaders::DType;

use super::fitted;
use super::flash::as_primitive;
use super::kept::Kept;
use crate::shape::shapes::{self, AttentionSizes};
use crate::shape::{Shape, ShapeEdits};
use crate::tensor::{Operand, Temp, misuse};
use torch_plan::prims;

/// The options of [`Temp::scaled_dot_product_attention`]. By default every query sees every key.
///
/// ```
/// let x = torch::tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]);
/// let mixed = x.scaled_dot_product_attention(&x, &x, torch::Attention::causal());
/// assert_eq!(mixed.to_vec::<f32>()[..2], [1.0, 2.0]); // the first sees only itself
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention<'a> {
    causal_from: Option<Kept<'a>>,
    window: Option<NonZeroU32>,
    mask: Option<Kept<'a>>,
    lengths: Option<Kept<'a>>,
    scale: Option<f64>,
    dropout: f64,
}

/// Query `i` sees the keys up to `position + i`, and with a `window`, only that many of the latest. Where each sequence
/// has a position of its own, the window ends there.
#[derive(Clone, Copy)]
pub(super) struct Causal {
    pub(super) position: usize,
    pub(super) window: Option<NonZeroU32>,
}

impl<'a> Attention<'a> {
    /// Query `i` sees the keys up to `i`: PyTorch's `is_causal`.
    pub fn causal() -> Self {
        Self::causal_from(0)
    }

    /// Query `i` sees the keys up to `position + i`, as when `position` keys were cached before it.
    ///
    /// `position` is a number, or a tensor with one for each sequence: integers whose shape is that of the dimensions
    /// before the heads. A position of -1 hides every key from the first query.
    ///
    /// With a tensor, up to eight queries with no mask read no key that they cannot see. So a cache can be passed
    /// whole, and every step of decoding is the same work.
    pub fn causal_from(position: impl Operand<'a>) -> Self {
        Self { causal_from: Some(Kept::new(position)), ..Self::default() }
    }

    /// A sliding window: a causal query sees only its latest `keys` keys, its own among them. That is transformers'
    /// `sliding_window`. Kernels skip the keys before the window, so the work stops growing with the sequence.
    ///
    /// # Panics
    /// If `keys` is 0, or the attention is not causal.
    #[track_caller]
    pub fn window(self, keys: usize) -> Self {
        /// Longer than any sequence, and short enough that kernels can add it to a position.
        const LONGEST: usize = 1 << 30;
        assert!(keys > 0, "window: it needs at least one key");
        assert!(
            self.causal_from.is_some(),
            "window: it needs causal attention; start from `Attention::causal` or `causal_from`"
        );
        Self { window: NonZeroU32::new(keys.min(LONGEST) as u32), ..self }
    }

    /// A mask that broadcasts to `[…, queries, keys]`. A `Bool` one is true where a query may look,
    /// and a float one is added to the scores.
    ///
    /// # Panics
    /// If it is integers. Convert a tokenizer's mask of ones and zeros to `Bool`.
    #[track_caller]
    pub fn mask(self, mask: impl Operand<'a>) -> Self {
        let (_, dtype) = mask.arg().describe();
        assert!(
            dtype == DType::Bool || dtype.is_floating_point(),
            "mask: it takes bool, or floats to add to the scores, not {dtype}; convert ones and \
             zeros with `to_dtype(DType::Bool)`"
        );
        Self { mask: Some(Kept::new(mask)), ..self }
    }

    /// How many keys each sequence has, shaped as for [`causal_from`](Self::causal_from). The rest are hidden.
    pub fn lengths(self, lengths: impl Operand<'a>) -> Self {
        Self { lengths: Some(Kept::new(lengths)), ..self }
    }

    /// The probability that each weight is dropped. Leave it at 0 outside training.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// What the scores are multiplied by, in place of one over the root of the head size.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Attention of these queries, `[…, heads, queries, size]`, over `key` and `value`,
    /// `[…, heads, keys, size]`. Those may have fewer heads, each shared by a group of the queries'.
    /// A query that may see no key gives zeros.
    ///
    /// It stores no score, and neither does its gradient, where there is no dropout and the heads of all
    /// three have one size, a multiple of 4 up to 256. `docs/ops.md` has the exceptions.
    pub fn scaled_dot_product_attention(
        self,
        key: impl Operand<'s>,
        value: impl Operand<'s>,
        options: Attention<'s>,
    ) -> Self {
        let (key, value) = (self.scope().lift(key), self.scope().lift(value));
        let AttentionSizes { queries, keys, size } =
            fitted(shapes::attention(&self.shape(), &key.shape(), &value.shape()));

        // A kernel takes one position for all sequences as an argument, and reads any other from memory.
        let causal_from = options.causal_from.as_ref().and_then(Kept::as_count);
        let positions = options.causal_from.as_ref().filter(|_| causal_from.is_none());
        let kept = [options.mask.as_ref(), positions, options.lengths.as_ref()]
            .map(|it| it.map(Kept::arg));
        let mut scope = self.scope().innermost(&[key.into(), value.into()]);
        let mut given = [None; 3];
        scope = kept.iter().fold(scope, |scope, arg| scope.innermost(arg.as_slice()));
        // A closure would lose the caller's line.
        for (temp, arg) in given.iter_mut().zip(kept) {
            if let Some(arg) = arg {
                *temp = Some(scope.bring(arg));
            }
        }
        let [mut mask, mut positions, mut lengths] = given;
        for each in [&mut positions, &mut lengths].into_iter().flatten() {
            *each = self.for_each_sequence(*each);
        }
        let mut window = options.window;
        if let (Some(own), 1, None) = (lengths, queries, window) {
            (positions, lengths) =
                (Some(positions.map_or(own - 1, |it| it.minimum(own - 1))), None);
        }
        let scale = options.scale.unwrap_or((size as f64).powf(-0.5));
        let operands =
            [scope.bring(self.into()), scope.bring(key.into()), scope.bring(value.into())];
        let reach = window.map_or(0, |it| it.get() as usize);
        let position = causal_from.unwrap_or(keys).min(keys + reach);
        if (mask.is_none() && lengths.is_none()) && prims::Attention::takes_positions(queries) {
            mask = positions.take();
        }
        // Positions that no kernel reads become a mask, and take their window with them.
        let own_keys = positions.map(|it| it + scope.arange(queries).unsqueeze(1));
        let recent = own_keys.filter(|_| window.take().is_some());
        let conditions = [
            own_keys.map(|own| scope.arange(keys).le(own)),
            recent.map(|own| scope.arange(keys).gt(own - reach)),
            lengths.map(|it| scope.arange(keys).le(it - 1)),
        ];
        let causal = Causal { position, window };
        for is_seen in conditions.into_iter().flatten() {
            mask = Some(match mask {
                None => is_seen,
                Some(mask) if mask.dtype() == DType::Bool => mask & is_seen,
                Some(mask) => is_seen.where_cond(mask, f32::NEG_INFINITY),
            });
        }
        if options.dropout == 0.0
            && let Some(mixed) = as_primitive(operands, mask, scale, causal)
        {
            return mixed;
        }

        let [query, key, value] = operands;
        if [key, value].iter().any(|other| other.dtype() != query.dtype()) {
            misuse!(
                "it takes three tensors of one float dtype, not {}, {} and {}",
                query.dtype(),
                key.dtype(),
                value.dtype()
            );
        }
        let causal = (causal_from.is_some() || window.is_some()).then_some(causal);
        Self::attention_by_scores(operands, mask, scale, causal, options.dropout)
    }

    /// Attention as a composition, which stores its scores. A `mask` of `I32` is each sequence's position.
    pub(super) fn attention_by_scores(
        [query, key, mut value]: [Self; 3],
        mut mask: Option<Self>,
        scale: f64,
        causal: Option<Causal>,
        dropout: f64,
    ) -> Self {
        let (queries, keys) = (query.size(-2), key.size(-2));
        let mut window = causal.and_then(|it| it.window).map(|it| it.get() as usize);
        if let Some(positions) = mask.filter(|mask| mask.dtype() == DType::I32) {
            let [of_keys, of_queries] = [keys, queries].map(|count| query.scope().arange(count));
            // A cache may hold anything past the position, and a weight of 0 does not hide a NaN.
            value = of_keys.unsqueeze(1).lt(positions + queries).where_cond(value, 0);
            let own_keys = positions + of_queries.unsqueeze(1);
            let is_seen = of_keys.le(own_keys);
            mask = Some(window.take().map_or(is_seen, |it| is_seen & of_keys.gt(own_keys - it)));
        }
        let mut scores = query.widened().grouped_matmul(key.widened().transpose(-1, -2)) * scale;
        if let Some(mask) = mask {
            let mask = mask.expand(scores.shape());
            scores = if mask.dtype() == DType::Bool {
                mask.where_cond(scores, f32::NEG_INFINITY)
            } else {
                scores + mask
            };
        }
        if let Some(Causal { position, .. }) = causal {
            let (of_keys, own_keys) = (scores.positions(-1), scores.positions(-2) + position);
            let is_later = of_keys.gt(own_keys);
            let hidden = window.map_or(is_later, |it| is_later | of_keys.le(own_keys - it));
            scores = scores.masked_fill(hidden, f32::NEG_INFINITY);
        }
        if keys > 0 && queries > 0 {
            // A sum is at least 1, unless its whole row is hidden.
            let weights = (scores - scores.detach().max_dim(-1, true).maximum(f32::MIN)).exp();
            scores = weights * weights.sum_dim(-1, true).clamp_min(0.5).reciprocal();
        }
        scores.dropout(dropout, true).grouped_matmul(value.widened()).to_dtype(query.dtype())
    }

    /// A number for each sequence of these queries, as `I32`, shaped to broadcast over their scores.
    fn for_each_sequence(self, numbers: Self) -> Self {
        numbers.expect_indices();
        let sequences = Shape::from(&self.shape()[..self.dim().saturating_sub(3)]);
        if numbers.layout().expand(sequences).is_none() {
            misuse!(
                "queries of the shape {} need a position or a length for each of {sequences}, not {}",
                self.shape(),
                numbers.shape()
            );
        }
        numbers.to_dtype(DType::I32).along(0, self.dim() - sequences.len() + 1)
    }

    /// A product in which each of `other`'s heads serves a group of ours, with no copy of it.
    fn grouped_matmul(self, other: Self) -> Self {
        let (&[.., heads, _, _], &[.., shared, _, _]) = (&self.shape()[..], &other.shape()[..])
        else {
            return self.matmul(other);
        };
        if shared <= 1 || heads <= shared || heads % shared != 0 {
            return self.matmul(other);
        }
        let mut grouped = self.shape();
        let head_axis = grouped.len() - 3;
        grouped[head_axis] = heads / shared;
        grouped.insert(head_axis, shared);
        self.reshape(grouped).matmul(other.unsqueeze(-3)).flatten(-4, -3)
    }
}
