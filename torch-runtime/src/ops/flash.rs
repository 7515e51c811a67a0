//! Records attention and its gradients as primitives, which store no score.

use smallvec::SmallVec;
use torch_plan::Layout;
use torch_plan::prims::{Attention, AttentionGradient};
use torch_shaders::DType;

use super::attention::Causal;
use crate::autograd::is_grad_enabled;
use crate::shape::{Shape, ShapeEdits};
use crate::tensor::Temp;

/// The queries, keys and values, and perhaps a mask or positions, as the primitives take them.
type Views<'s> = SmallVec<[Temp<'s>; 6]>;

/// `None` if the primitives cannot take these operands. Those that do not fit each other are left for the
/// composition to report.
#[track_caller]
pub(super) fn as_primitive<'s>(
    operands: [Temp<'s>; 3],
    mask: Option<Temp<'s>>,
    scale: f64,
    causal: Causal,
) -> Option<Temp<'s>> {
    let [query, key, value] = operands;
    let (shape, dtype) = query.describe();
    let (rank, size) = (shape.len(), query.size(-1));
    let all = || operands.into_iter().chain(mask);
    let fits = dtype.is_floating_point()
        && size.is_multiple_of(4)
        && (key.dtype(), value.dtype(), value.size(-1)) == (dtype, dtype, size)
        && all().all(|operand| operand.numel() > 0 && operand.dim() < crate::MAX_RANK);
    if !fits {
        return None;
    }
    let prim = Attention::new(scale as f32, causal.position as u32).within(causal.window);

    // The heads of a query lie side by side, as the projection that follows wants them.
    let heads = rank.saturating_sub(3);
    let stored = Layout::contiguous(shape).transpose(heads, rank - 2).shape;
    let mixed = query.scope().record(prim, dtype, stored, &views(operands, mask)?);
    let in_order = Layout::contiguous(stored).transpose(heads, rank - 2);
    if !is_grad_enabled() || !all().any(Temp::requires_grad) {
        return Some(mixed.relayout(in_order));
    }
    let has_mask = mask.is_some();
    let inputs = [query, key, value, mask.unwrap_or(query.detach())];
    // The gradients' primitives take no positions, and give nothing to a mask.
    if mask.is_some_and(|mask| mask.requires_grad() || mask.dtype() == DType::I32) {
        let mixed = mixed.differentiated_as(inputs, move |[query, key, value, mask]| {
            Temp::attention_by_scores([query, key, value], Some(mask), scale, Some(causal), 0.0)
                .transpose(heads, rank - 2)
        });
        return Some(mixed.relayout(in_order));
    }
    let mixed = mixed.with_backward(inputs, move |grad, [query, key, value, mask], mixed| {
        let views = views([query, key, value], has_mask.then_some(mask));
        let views = views.expect("they fitted on the way forward");
        let [grad, mixed] = [grad, mixed].map(|it| it.transpose(heads, rank - 2));
        let [of_query, of_key, of_value] = gradients(prim, views, grad.detach(), mixed.detach());
        let of_each = [of_query, summed_to(of_key, key), summed_to(of_value, value)];
        // The kernels have no gradients of their own, so a gradient of these stores the scores.
        let [of_query, of_key, of_value] = [0, 1, 2].map(|at| {
            of_each[at].differentiated_as([query, key, value, mask, grad], move |inputs| {
                let [query, key, value, mask, grad] = inputs;
                let (operands, mask) =
                    ([query, key, value].map(Temp::with_grad), has_mask.then_some(mask));
                Temp::attention_by_scores(operands, mask, scale, Some(causal), 0.0)
                    .pull_back(grad, operands)[at]
            })
        });
        [of_query, of_key, of_value, mask]
    });
    Some(mixed.relayout(in_order))
}

/// Keys and values are repeated for each head of the queries that they serve.
#[track_caller]
fn views<'s>([query, key, value]: [Temp<'s>; 3], mask: Option<Temp<'s>>) -> Option<Views<'s>> {
    let (shape, keys) = (query.shape(), key.size(-2));
    let rank = shape.len();
    let mut views = Views::from_slice(&[in_quads(query)]);
    for rows in [in_quads(key), in_quads(value)] {
        let (mut layout, mut wanted) = (rows.layout(), shape);
        wanted[rank - 2] = keys;
        // Each head serves a group of the queries' heads.
        if let (&[.., heads, _, _], &[.., shared, _, _]) = (&shape[..], &layout.shape[..])
            && heads % shared == 0
        {
            layout = layout.insert(layout.shape.len() - 2, heads / shared);
            wanted[rank - 3] = shared;
            wanted.insert(rank - 2, heads / shared);
        }
        views.push(rows.relayout(layout.expand(wanted)?));
    }
    if let Some(mask) = mask {
        let (mask, mut scores) = (mask.detach().in_memory(), shape);
        scores[rank - 1] = keys;
        views.push(mask.relayout(mask.layout().expand(scores)?));
    }
    Some(views)
}

/// The gradients of the first three `views`, as `F32`, from that of the result.
#[track_caller]
fn gradients<'s>(
    of: Attention,
    mut views: Views<'s>,
    grad: Temp<'s>,
    mixed: Temp<'s>,
) -> [Temp<'s>; 3] {
    let (scope, size, mut widened) = (grad.scope(), grad.size(-1), grad.shape());
    views.extend([in_quads(grad), (grad.widened() * mixed.widened()).sum_dim(-1, true)]);
    widened[grad.dim() - 1] += 4;
    let first = scope.record(AttentionGradient { of, of_keys: false }, DType::F32, widened, &views);

    views.pop();
    views.push(first.narrow(-1, size, 4));
    let both = Shape::from([2, views[1].numel()]);
    let second = scope.record(AttentionGradient { of, of_keys: true }, DType::F32, both, &views);
    let [of_key, of_value] = [0, 1].map(|at| second.select(0, at).reshape(views[1 + at].shape()));
    let of_query = first.narrow(-1, 0, size);
    // The search for NaNs looks at all of a result's memory, and part of each row here is never written.
    let is_searched = scope.device().debugging().checks_finite;
    [if is_searched { of_query.contiguous() } else { of_query }, of_key, of_value]
}

/// The gradient of the keys or values `own`, from that of their view.
#[track_caller]
fn summed_to<'s>(grad: Temp<'s>, own: Temp<'s>) -> Temp<'s> {
    let mut sizes = own.shape();
    // Where both have heads, the view has an axis for each one's group.
    if sizes.len() >= 3 && grad.dim() > sizes.len() {
        sizes.insert(sizes.len() - 2, 1);
    }
    while sizes.len() < grad.dim() {
        sizes.insert(0, 1);
    }
    let repeated = (0..sizes.len()).filter(|&axis| sizes[axis] != grad.size(axis));
    grad.sum_dim(&repeated.collect::<SmallVec<[usize; 8]>>()[..], true).reshape(own.shape())
}

/// The same values with no gradient, in rows that are made of aligned quads.
#[track_caller]
fn in_quads(rows: Temp) -> Temp {
    let rows = rows.detach().in_memory();
    if rows.layout().has_rows_of_quads() { rows } else { rows.contiguous() }
}
