//! Flash attention: a running softmax, so that no score is stored.

use torch_shaders::{AttentionParams, Body, Form, Heads, Width};

use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Step};
use crate::{FastPath, Target};

/// Operands: queries, keys, values, and perhaps a mask, or in its place each sequence's position as `I32`. The rows of the first three are made of
/// aligned quads. It gives `[…, queries, heads, size]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    /// The bits of what scores are multiplied by.
    scale: u32,
    /// How many keys come before the first query.
    position: u32,
}

/// Its run-time values are the scale, the position and the number of keys.
const VALUES: usize = 3;

impl Attention {
    /// Whether its kernel for this many queries can read positions from a tensor.
    pub fn takes_positions(queries: usize) -> bool {
        queries <= Form::DECODE_QUERIES as usize
    }

    /// `None` if no kernel takes heads of this `size`, and tensors of this many `pages` in all.
    #[inline]
    pub fn choose(
        [queries, size]: [usize; 2],
        pages: u64,
        scale: f32,
        position: u32,
        target: &Target,
    ) -> Option<Self> {
        let fits = target.has(FastPath::FusedAttention)
            && size % 4 == 0
            && pages <= target.max_bindings.into();
        let mut forms =
            Form::ranked(queries as u32, (size / 4) as u32, target.workgroup_bytes(), false);
        (fits && forms.next().is_some()).then_some(Self { scale: scale.to_bits(), position })
    }
}

impl Primitive for Attention {
    type Structure = ();
    /// The heads in one sample.
    type Sizes = u32;

    fn describe(&self, node: &mut Describer) -> ((), u32) {
        for position in 0..node.operands() {
            let view = node.layout(position);
            // Only the queries keep their sizes, so that a growing cache changes no geometry.
            let matrix =
                if position == 0 { view.unmerged(2) } else { view.unmerged(2).without_sizes() };
            node.in_memory(&[view.strides_of(0..view.shape.len() - 2), matrix]);
        }
        let (queries, keys) = (&node.layout(0).shape, &node.layout(1).shape);
        node.values(&[self.scale, self.position, keys[keys.len() - 2] as u32]);
        ((), queries.iter().rev().nth(2).map_or(1, |&heads| heads as u32))
    }

    fn class((): ()) -> Class {
        Class::Epilogue { prologue: false }
    }

    fn flops(node: Instance<Self>) -> u64 {
        let values = &node.trace.values[node.trace.values_at(node.id)..];
        let [(queries, _), _] = node.trace.strides(node.id, 0)[1].each();
        let [queries, position, keys] = [queries, values[1], values[2]].map(u64::from);
        // Query `i` sees the keys up to `position + i`. The kernel skips the rest.
        let partly = keys.saturating_sub(position).min(queries);
        let pairs = partly * position + partly * (partly + 1) / 2 + (queries - partly) * keys;
        4 * (u64::from(node.numel()) / queries) * pairs
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let Instance { trace, id, sizes: heads, .. } = node;
        let has_mask = trace.node(id).operands.len() == 4;
        let matrix = |position: usize| trace.strides(id, position)[1].each();
        let [[(queries, query_stride), (size, _)], [(_, key_stride), _], [(_, value_stride), _]] =
            [0, 1, 2].map(matrix);
        let [(_, mask_query_stride), (_, mask_key_stride)] =
            if has_mask { matrix(3) } else { [(0, 0); 2] };
        let batch = node.numel() / (queries * size);
        #[rustfmt::skip]
        let params = AttentionParams {
            batch, heads, queries, query_stride, key_stride, value_stride, mask_query_stride, mask_key_stride,
        };
        let cooperative = cx.target.has_matrix_units_for(node.dtype());
        let mut forms: Vec<_> =
            Form::ranked(queries, size / 4, cx.target.workgroup_bytes(), cooperative).collect();
        // Where the first form would leave cores idle, the second has twice the workgroups.
        if let [first, Form::Cooperative { shares: 4, .. }, ..] = forms[..]
            && batch * first.workgroups(queries) < cx.target.profile.cores
        {
            forms.swap(0, 1);
        }
        let name = || format!("attention-{}-{batch}x{queries}x{size}", node.dtype());
        let (form, trial) = cx.choices.pick(name, &forms);

        let mut builder = Builder::new(cx);
        let mut operand = |position: usize| Heads {
            binding: builder.bind_node(node.operand(position)),
            origin: builder.addresses(id, position, 0),
        };
        let operands = [0, 1, 2].map(&mut operand);
        let mask = has_mask.then(|| (operand(3), trace.node(node.operand(3)).dtype));
        let args = builder.value_args(id, VALUES);
        builder.add_program(cx.group, Width::Quad);
        builder.takes_tiles(FastPath::FusedAttention.into());
        let body = Body::Attention(torch_shaders::Attention {
            operands,
            mask,
            args,
            quads: size / 4,
            form,
        });
        Ok(Step {
            trial,
            ..builder.finish(body, params.words(), batch * form.workgroups(queries))?.into()
        })
    }
}
