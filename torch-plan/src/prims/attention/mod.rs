//! Flash attention: a running softmax, so that no score is stored.

mod division;

use std::num::NonZeroU32;

use torch_shaders::{
    AttentionParams, Binding, Body, DType, Form, Heads, Role, Space, THREADS, Width,
};

use self::division::{Division, Work, fits, prefer_small_tiles_if_short};
use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Launch, Place, Step};
use crate::{FastPath, FastPaths, Target};

/// Operands: queries, keys, values, and perhaps a mask, or in its place each sequence's position as `I32`. The rows of
/// the first three are made of aligned quads. The result is `[…, queries, heads, size]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    /// The bits of what scores are multiplied by.
    scale: u32,
    /// How many keys come before the first query.
    position: u32,
    /// How many of the keys up to its own a query sees, if not all.
    window: Option<NonZeroU32>,
}

/// How many run-time values the node has, beside a window.
const VALUES: usize = 3;
/// Past this many keys, they may be split among workgroups, at the cost of a second dispatch.
const MANY_KEYS: usize = 1024;

impl Attention {
    /// The positions of its run-time values.
    pub(crate) const SCALE: u32 = 0;
    pub(crate) const POSITION: u32 = 1;
    pub(crate) const KEYS: u32 = 2;
    pub(crate) const WINDOW: u32 = 3;

    #[inline]
    pub fn new(scale: f32, position: u32) -> Self {
        Self { scale: scale.to_bits(), position, window: None }
    }

    /// The same attention within a sliding window, if there is one.
    #[inline]
    pub fn within(self, window: Option<NonZeroU32>) -> Self {
        Self { window, ..self }
    }

    pub(crate) fn has_window(self) -> bool {
        self.window.is_some()
    }

    /// The same attention for the queries from `first` on.
    pub(crate) fn skipping(self, first: u32) -> Self {
        Self { position: self.position + first, ..self }
    }

    /// Whether the kernel for this many queries can read positions from a tensor.
    pub fn takes_positions(queries: usize) -> bool {
        queries <= Form::DECODE_QUERIES as usize
    }

    /// Whether the device has a kernel for heads of this `size`.
    pub(crate) fn suits([queries, size]: [usize; 2], target: &Target) -> bool {
        let mut forms =
            Form::ranked(queries as u32, (size / 4) as u32, target.workgroup_bytes(), false);
        target.has(FastPath::FusedAttention) && forms.next().is_some()
    }

    fn describe_operands(&self, node: &mut Describer) -> Batch {
        for position in 0..node.operands() {
            let view = node.layout(position);
            // Only the queries keep their sizes, so that a growing cache changes no geometry.
            let matrix =
                if position == 0 { view.unmerged(2) } else { view.unmerged(2).without_sizes() };
            let heads = view.strides_of(0..view.shape.len() - 2);
            // Only many queries load their keys and values in octets.
            let is_many = !Self::takes_positions(node.layout(0).shape[view.shape.len() - 2]);
            let in_octets = is_many && matches!(position, 1 | 2);
            node.in_memory(&[
                if in_octets { heads.aligned_to(view.offset, 8) } else { heads },
                matrix,
            ]);
        }
        let (queries, keys) = (&node.layout(0).shape, &node.layout(1).shape);
        let keys = keys[keys.len() - 2];
        let window = self.window.map_or(0, NonZeroU32::get);
        let values = [self.scale, self.position, keys as u32, window];
        // The windows of all queries span this many keys.
        let spanned =
            self.window.map_or(keys, |_| window as usize + queries[queries.len() - 2] - 1);
        let batch = Batch {
            all_heads: queries[..queries.len() - 2].iter().product::<usize>() as u32,
            heads: queries.iter().rev().nth(2).map_or(1, |&heads| heads as u32),
            has_many_keys: keys.min(spanned) > MANY_KEYS,
            has_window: self.has_window(),
        };
        node.values(&values[..batch.values()]);
        batch
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Batch {
    all_heads: u32,
    /// The number of heads in one sample.
    heads: u32,
    has_many_keys: bool,
    has_window: bool,
}

impl Batch {
    /// How many run-time values the node has.
    fn values(self) -> usize {
        VALUES + usize::from(self.has_window)
    }
}

impl Primitive for Attention {
    /// Whether it has a window.
    type Structure = bool;
    type Sizes = Batch;

    fn describe(&self, node: &mut Describer) -> (bool, Batch) {
        (self.has_window(), self.describe_operands(node))
    }

    fn class(_: bool) -> Class {
        Class::EPILOGUE
    }

    fn flops(node: Instance<Self>) -> u64 {
        2 * product_flops(node, node.sizes)
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let ([queries, size], batch) = (query_sizes(node), node.sizes.all_heads);
        let cooperative = cx.target.has_matrix_units_for(node.dtype());
        let may_split = node.sizes.has_many_keys && cx.pages() < cx.target.max_bindings;
        let work = Work { heads: batch, queries, size, cooperative, may_split };
        let name = || format!("attention-{}-{batch}x{queries}x{size}", node.dtype());
        let (Division { form, parts }, trial) = cx.choices.pick(name, &work.divisions(cx.target));
        let workgroups = batch * form.workgroups(queries);

        let group = if queries == 1 && cx.target.workgroup_bytes() >= 32 << 10 {
            heads_with_one_cache(node)
        } else {
            1
        };
        // A core holds half as many workgroups when each takes a group of heads.
        let room = cx.target.profile.full_grid() / if group > 1 { 4 } else { 2 };
        let parts = match form == Form::Decode && may_split {
            true => (room * group / workgroups).min(Form::MAX_PARTS),
            false => parts,
        };
        if parts < 2 {
            let whole = launch(node, node.sizes, Builder::new(cx), form, Role::Whole, workgroups)?;
            return Ok(Step { trial, ..whole.into() });
        }
        let in_scratch = |role: &dyn Fn(u8, u16) -> Role, workgroups| {
            let mut builder = Builder::new(cx);
            builder.takes(FastPaths::of([(FastPath::LargeTiles, group > 1)]));
            let binding = Binding { dtype: DType::F32, space: Space::Pages(1) };
            let role = role(builder.bind(Place::Scratch, binding), builder.push_args(&[parts]));
            launch(node, node.sizes, builder, form, role, workgroups)
        };
        let rows = batch * queries;
        let joiners = if form == Form::Decode { rows } else { (rows * size / 4).div_ceil(THREADS) };
        let launches = vec![
            in_scratch(
                &|scratch, parts| Role::Parts { scratch, parts, group },
                workgroups / group * parts,
            )?,
            in_scratch(&|scratch, parts| Role::Join { scratch, parts }, joiners)?,
        ];
        Ok(Step { launches, scratch_bytes: u64::from(rows * parts * (size + 4) * 4), trial })
    }
}

/// A gradient of attention. Operands: those of its [`Attention`], then the result's gradient in aligned quads, and
/// statistics of each query. `attention/gradient.wgsl` says what the statistics and the results are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionGradient {
    pub of: Attention,
    /// Whether this is the gradient of the keys and values, and not of the queries.
    pub of_keys: bool,
}

impl AttentionGradient {
    /// Whether the gradients' kernels take these sizes, and tensors of this many `pages` in all. Short sequences would
    /// leave their tiles mostly empty, and have few scores to store.
    pub(crate) fn suits([queries, keys, size]: [usize; 3], pages: u64, target: &Target) -> bool {
        let mut forms =
            Form::ranked_for_gradients((size / 4) as u32, target.workgroup_bytes(), false);
        let is_long = queries >= 16 && keys > 32;
        let fits = pages <= target.max_bindings.into() && forms.next().is_some();
        target.has(FastPath::FusedAttention) && is_long && fits
    }
}

impl Primitive for AttentionGradient {
    /// Whether it is that of the keys, and whether it has a window.
    type Structure = [bool; 2];
    type Sizes = Batch;

    fn describe(&self, node: &mut Describer) -> ([bool; 2], Batch) {
        ([self.of_keys, self.of.has_window()], self.of.describe_operands(node))
    }

    fn class(_: [bool; 2]) -> Class {
        Class::EPILOGUE
    }

    fn flops(node: Instance<Self>) -> u64 {
        product_flops(node, node.sizes) * if node.structure[0] { 4 } else { 3 }
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let ([queries, size], batch, of_keys) =
            (query_sizes(node), node.sizes.all_heads, node.structure[0]);
        let (side, rows) = if of_keys {
            ("keys", node.numel() / (2 * batch * size))
        } else {
            ("queries", queries)
        };
        let dtype = node.trace.node(node.operand(0)).dtype;
        let cooperative = cx.target.has_matrix_units_for(dtype);
        let mut forms: Vec<_> =
            Form::ranked_for_gradients(size / 4, cx.target.workgroup_bytes(), cooperative)
                .collect();
        forms.retain(|&form| fits(form, size, cx.target));
        if [FastPath::ManyRegisters, FastPath::UnrolledLoops, FastPath::Subgroups]
            .iter()
            .all(|&it| cx.target.has(it))
        {
            let at = forms.partition_point(|it| it.is_cooperative());
            forms.splice(at..at, Form::held_for_gradients(size / 4, cx.target.workgroup_bytes()));
        }
        prefer_small_tiles_if_short(&mut forms, queries, size);
        let name = || format!("attention-gradient-{side}-{dtype}-{batch}x{rows}x{size}");
        let (form, trial) = cx.choices.pick(name, &forms);

        let mut builder = Builder::new(cx);
        builder.takes(FastPaths::of([(
            FastPath::Subgroups,
            matches!(form, Form::HeldGradient { .. }),
        )]));
        let own = [2, 1].map(|back| node.trace.node(node.id).operands.len() - back);
        let role = Role::Gradient {
            of_keys,
            operands: own.map(|position| heads(node, &mut builder, position)),
            strides: builder.push_args(&own.map(|position| strides(node, position)[0])),
        };
        let workgroups = batch * form.workgroups(rows);
        Ok(Step { trial, ..launch(node, node.sizes, builder, form, role, workgroups)?.into() })
    }
}

/// How many neighbouring heads, up to 4, have the same keys, values and position.
fn heads_with_one_cache(node: Instance<Attention>) -> u32 {
    let operands = &node.trace.node(node.id).operands;
    let has_positions =
        operands.get(3).is_some_and(|it| node.trace.node(it.node).dtype == DType::I32);
    let repeats = |position: usize, group: u32| {
        let innermost = node.trace.strides(node.id, position)[0].axes().next_back();
        innermost.is_some_and(|(size, stride)| stride == 0 && size.is_multiple_of(group))
    };
    let fits =
        |&group: &u32| (1..3 + usize::from(has_positions)).all(|position| repeats(position, group));
    [4, 3, 2].into_iter().find(fits).unwrap_or(1)
}

/// The number of queries in a head, and their size.
fn query_sizes<P: Primitive>(node: Instance<P>) -> [u32; 2] {
    node.trace.strides(node.id, 0)[1].each().map(|(size, _)| size)
}

/// The distances between the rows of an operand, and between its columns.
fn strides<P: Primitive>(node: Instance<P>, position: usize) -> [u32; 2] {
    node.trace.strides(node.id, position)[1].each().map(|(_, stride)| stride)
}

/// Whether the rows of an operand are made of aligned runs of eight halves.
fn has_octets<P: Primitive>(node: Instance<P>, position: usize) -> bool {
    let heads = node.trace.strides(node.id, position)[0];
    node.trace.node(node.operand(position)).dtype == DType::F16
        && heads.alignment() >= 8
        && heads.axes().all(|(_, stride)| stride % 8 == 0)
        && strides(node, position)[0].is_multiple_of(8)
}

fn heads<P: Primitive>(node: Instance<P>, builder: &mut Builder, position: usize) -> Heads {
    let binding = builder.bind_node(node.operand(position));
    Heads { binding, origin: builder.addresses(node.id, position, 0) }
}

/// The arithmetic of one product of queries and the keys that they see.
fn product_flops<P: Primitive>(node: Instance<P>, batch: Batch) -> u64 {
    let values = &node.trace.values[node.trace.values_at(node.id)..];
    let [queries, size] = query_sizes(node).map(u64::from);
    let [position, keys] = [values[1], values[2]].map(u64::from);
    // Query `i` sees the keys up to `position + i`. The kernel skips the rest.
    let partly = keys.saturating_sub(position).min(queries);
    let pairs = partly * position + partly * (partly + 1) / 2 + (queries - partly) * keys;
    let pairs = if batch.has_window { pairs.min(queries * u64::from(values[3])) } else { pairs };
    2 * u64::from(batch.all_heads) * size * pairs
}

fn launch<P: Primitive>(
    node: Instance<P>,
    sizes: Batch,
    mut builder: Builder,
    form: Form,
    role: Role,
    workgroups: u32,
) -> Result<Launch> {
    let Batch { all_heads: batch, heads: in_sample, has_window, .. } = sizes;
    // A gradient has two operands more.
    let has_mask = node.trace.node(node.id).operands.len().is_multiple_of(2);
    let [queries, size] = query_sizes(node);
    let [query_stride, key_stride, value_stride] = [0, 1, 2].map(|at| strides(node, at)[0]);
    let [mask_query_stride, mask_key_stride] = if has_mask { strides(node, 3) } else { [0; 2] };
    #[rustfmt::skip]
    let params = AttentionParams {
        batch, heads: in_sample, queries, query_stride, key_stride, value_stride, mask_query_stride, mask_key_stride,
    };
    let operands = [0, 1, 2].map(|position| heads(node, &mut builder, position));
    let mask =
        has_mask.then(|| (heads(node, &mut builder, 3), node.trace.node(node.operand(3)).dtype));
    let args = builder.value_args(node.id, sizes.values());
    match role {
        Role::Parts { .. } => builder.start_program(builder.cx.group, Width::Quad),
        _ => builder.add_program(builder.cx.group, Width::Quad),
    }
    builder.takes_tiles(FastPath::FusedAttention.into());
    let in_octets =
        matches!(form, Form::Resident { .. }) && [1, 2].into_iter().all(|it| has_octets(node, it));
    let quads = size / 4;
    let attention =
        torch_shaders::Attention { operands, mask, args, has_window, quads, in_octets, form, role };
    builder.finish(Body::Attention(attention), params.words(), workgroups)
}
