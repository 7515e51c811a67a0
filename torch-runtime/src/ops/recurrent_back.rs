//! The gradient of a recurrent layer: backpropagation through time.
//!
//! The forward pass has left every hidden state, so the gates of all steps come from one product, and so does the
//! weight's gradient. Only the gradient of the state goes back a step at a time.

use torch_plan::prims::{Cell, Recurrent};

use super::{cat, stack};
use crate::tensor::Temp;

/// The derivatives of all steps, in the order that the steps ran.
struct Slopes<'s> {
    /// From the gradient of a step's new state to that of its product, as `[steps, batch, gates, hidden]`. For the first
    /// three gates of an LSTM, that state is the cell's.
    of_product: Temp<'s>,
    /// The same to the gradient of what the input adds, if that differs.
    of_added: Option<Temp<'s>>,
    /// The share of the old hidden state that the new one has directly.
    kept: Option<Temp<'s>>,
    /// For an LSTM, from the hidden state to the cell's, and from the cell's state to the one before.
    of_cell: Option<[Temp<'s>; 2]>,
}

/// The gradients of the primitive's first three operands, from that of its `results`.
#[track_caller]
pub(super) fn gradients<'s>(
    Recurrent { cell, is_reversed }: Recurrent,
    [added, weight, states]: [Temp<'s>; 3],
    lengths: Option<Temp<'s>>,
    [results, grad]: [Temp<'s>; 2],
) -> [Temp<'s>; 3] {
    let (steps, weight) = (added.size(0), weight.widened());
    let in_order = |all: Temp<'s>| if is_reversed { all.flip(0) } else { all };
    let [outputs, of_outputs] = [results, grad].map(|all| in_order(all.narrow(0, 0, steps)));
    let is_running = lengths
        .map(|lengths| in_order(added.scope().arange(steps).unsqueeze(1).lt(lengths)).unsqueeze(2));
    let first = states.select(0, 0);
    let or = |running: Temp<'s>, stopped: f32| {
        is_running.map_or(running, |it| it.where_cond(running, stopped))
    };
    let before =
        one_step_later(first, is_running.map_or(outputs, |it| it.where_cond(outputs, first)));

    let mut slopes =
        Slopes::of(cell, [in_order(added), weight, states.select(0, 1), before, outputs], &or);
    if let Some(is_running) = is_running {
        let running = |all: Temp<'s>| is_running.unsqueeze(2).where_cond(all, 0);
        (slopes.of_product, slopes.of_added) =
            (running(slopes.of_product), slopes.of_added.map(running));
        slopes.kept = Some(or(slopes.kept.unwrap_or(outputs.zeros_like()), 1.0));
    }

    let of_outputs = or(of_outputs, 0.0);
    let (mut of_hidden, mut of_cell) = (grad.select(0, steps), grad.select(0, -1));
    let (mut hiddens, mut cells) = (Vec::with_capacity(steps), Vec::new());
    for step in (0..steps).rev() {
        of_hidden += of_outputs.select(0, step);
        hiddens.push(of_hidden);
        if let Some([from_hidden, _]) = slopes.of_cell {
            of_cell += of_hidden * from_hidden.select(0, step);
            cells.push(of_cell);
        }
        let of_product =
            driven(cell, slopes.of_product.select(0, step), of_hidden, cells.last().copied());
        let earlier = of_product.flatten(1, 2).matmul(weight);
        of_hidden = slopes.kept.map_or(earlier, |kept| earlier + of_hidden * kept.select(0, step));
        of_cell = slopes.of_cell.map_or(of_cell, |[_, forget]| of_cell * forget.select(0, step));
    }

    // Parts that are stacked in the order that they are computed in are stored straight into their places.
    let stacked = |all: &[Temp<'s>]| stack(all, 0).flip(0);
    let (hiddens, cells) = (stacked(&hiddens), (cell == Cell::Lstm).then(|| stacked(&cells)));
    let of_products = driven(cell, slopes.of_product, hiddens, cells);
    let of_added = slopes.of_added.map_or(of_products, |own| driven(cell, own, hiddens, cells));
    let of_carried = match cell {
        Cell::Lstm => of_cell,
        Cell::Gru => of_products.select(2, 2).sum_dim(0, false),
        Cell::Tanh | Cell::Relu => first.zeros_like(),
    };
    let of_weight = of_products.flatten(2, 3).flatten(0, 1).t().matmul(before.flatten(0, 1));
    [in_order(of_added.flatten(2, 3)), of_weight, stack(&[of_hidden, of_carried], 0)]
}

/// For each step, what the step before gave.
#[track_caller]
fn one_step_later<'s>(first: Temp<'s>, all: Temp<'s>) -> Temp<'s> {
    cat(&[first.unsqueeze(0), all.narrow(0, 0, all.size(0) - 1)], 0)
}

/// Each gate's slope, times the gradient of the state that the gate acts on.
#[track_caller]
fn driven<'s>(
    cell: Cell,
    slopes: Temp<'s>,
    of_hidden: Temp<'s>,
    of_cell: Option<Temp<'s>>,
) -> Temp<'s> {
    let of_hidden = of_hidden.unsqueeze(-2);
    // A unit that is off stops even a gradient that is not finite.
    if cell == Cell::Relu {
        return slopes.eq(0).where_cond(0, of_hidden);
    }
    let is_output_gate =
        |cell: Temp<'s>| slopes.positions(-2).eq(3).where_cond(of_hidden, cell.unsqueeze(-2));
    slopes * of_cell.map_or(of_hidden, is_output_gate)
}

impl<'s> Slopes<'s> {
    /// `carried` is an LSTM's first cell state, or the bias inside a GRU's reset gate. `or` gives a number in place of
    /// a value wherever a sample is not running.
    #[track_caller]
    fn of(
        cell: Cell,
        [added, weight, carried, before, outputs]: [Temp<'s>; 5],
        or: &dyn Fn(Temp<'s>, f32) -> Temp<'s>,
    ) -> Self {
        let hidden = weight.size(1);
        let gate = |all: Temp<'s>, at: usize| all.narrow(2, at * hidden, hidden);
        let [of_sigmoid, of_tanh] = [|y: Temp<'s>| y * (1 - y), |y: Temp<'s>| 1 - y * y];
        let plain = |of_product| Self { of_product, of_added: None, kept: None, of_cell: None };
        match cell {
            Cell::Tanh => plain(of_tanh(outputs).unsqueeze(2)),
            Cell::Relu => plain((!outputs.le(0)).to_dtype(outputs.dtype()).unsqueeze(2)),
            Cell::Gru => {
                let product = before.linear(weight);
                let [reset, update] =
                    [0, 1].map(|at| (gate(added, at) + gate(product, at)).sigmoid());
                let recalled = gate(product, 2) + carried;
                let candidate = (gate(added, 2) + reset * recalled).tanh();
                let of_candidate = (1 - update) * of_tanh(candidate);
                let of_reset = of_candidate * recalled * of_sigmoid(reset);
                let of_update = (before - candidate) * of_sigmoid(update);
                Self {
                    of_added: Some(stack(&[of_reset, of_update, of_candidate], 2)),
                    kept: Some(update),
                    ..plain(stack(&[of_reset, of_update, of_candidate * reset], 2))
                }
            }
            Cell::Lstm => {
                let all = added + before.linear(weight);
                let [input, forget, output] = [0, 1, 3].map(|at| gate(all, at).sigmoid());
                let (candidate, forget) = (gate(all, 2).tanh(), or(forget, 1.0));
                let terms = or(input * candidate, 0.0);
                let terms = terms.positions(0).eq(0).where_cond(terms + forget * carried, terms);
                let cells = terms.linear_scan(forget, 0, false);
                let squashed = cells.tanh();
                let gates = [
                    candidate * of_sigmoid(input),
                    one_step_later(carried, cells) * of_sigmoid(forget),
                    input * of_tanh(candidate),
                    squashed * of_sigmoid(output),
                ];
                let of_cell = Some([or(output * of_tanh(squashed), 0.0), forget]);
                Self { of_cell, ..plain(stack(&gates, 2)) }
            }
        }
    }
}
