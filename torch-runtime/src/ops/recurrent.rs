//! Recurrent layers over sequences, each one primitive.

use torch_macros::tensor_ops;
use torch_plan::prims::{self, Cell};
use torch_shaders::DType;

use super::recurrent_back::gradients;
use super::{cat, stack};
use crate::autocast::Floats;
use crate::tensor::{Temp, misuse};

/// The weights and options of one direction of one recurrent layer, with the gates in PyTorch's order.
///
/// ```
/// use torch::Recurrence;
/// use torch::prelude::*;
///
/// let (speech, into, within) = (torch::ones([50, 1, 8]), torch::zeros([3 * 16, 8]), torch::zeros([3 * 16, 16]));
/// let outputs = scope!(<speech, into, within> {
///     let (outputs, _last) = speech.gru(Recurrence::new(into, within), torch::zeros([1, 16]));
///     escape!(outputs)
/// });
/// assert_eq!(outputs.shape(), [50, 1, 16]);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Recurrence<'s> {
    weight_ih: Temp<'s>,
    weight_hh: Temp<'s>,
    biases: Option<[Temp<'s>; 2]>,
    lengths: Option<Temp<'s>>,
    is_reversed: bool,
}

impl<'s> Recurrence<'s> {
    /// From the weights of the input, `[gates * hidden, inputs]`, and of the state, `[gates * hidden, hidden]`.
    pub fn new(weight_ih: Temp<'s>, weight_hh: Temp<'s>) -> Self {
        Self { weight_ih, weight_hh, biases: None, lengths: None, is_reversed: false }
    }

    /// The biases that go with those weights, each `[gates * hidden]`.
    pub fn bias(self, bias_ih: Temp<'s>, bias_hh: Temp<'s>) -> Self {
        Self { biases: Some([bias_ih, bias_hh]), ..self }
    }

    /// How many steps each sample has, as integers `[batch]`. Past its end a sample keeps its state, and
    /// its outputs are zeros, as in a packed sequence.
    pub fn lengths(self, lengths: Temp<'s>) -> Self {
        Self { lengths: Some(lengths), ..self }
    }

    /// Whether it runs from each sample's last step to its first.
    pub fn reverse(self, is_reversed: bool) -> Self {
        Self { is_reversed, ..self }
    }

    fn operands(&self) -> impl Iterator<Item = Temp<'s>> {
        [self.weight_ih, self.weight_hh].into_iter().chain(self.biases.into_iter().flatten())
    }
}

impl Floats for Recurrence<'_> {
    fn floats_as(self, dtype: DType) -> Self {
        let (weight_ih, weight_hh) = (self.weight_ih, self.weight_hh).floats_as(dtype);
        let biases = self.biases.map(|both| both.map(|bias| bias.floats_as(dtype)));
        Self { weight_ih, weight_hh, biases, ..self }
    }
}

/// These have no twins on `Tensor`, since a [`Recurrence`] belongs to a scope. Each has one plan for any number
/// of steps, unless its gradient is taken.
#[tensor_ops(no_twins)]
impl<'s> Temp<'s> {
    /// A long short-term memory over `[steps, batch, inputs]`, from a hidden and a cell state of
    /// `[batch, hidden]`. It gives `[steps, batch, hidden]`, and the last two states.
    pub fn lstm(self, layer: Recurrence<'s>, (hidden, cell): (Self, Self)) -> (Self, (Self, Self)) {
        let [outputs, hidden, cell] = self.recur(Cell::Lstm, layer, [hidden, cell]);
        (outputs, (hidden, cell))
    }

    /// A gated recurrent unit. It is like [`lstm`](Self::lstm), with one state.
    pub fn gru(self, layer: Recurrence<'s>, hidden: Self) -> (Self, Self) {
        let [outputs, hidden, _] = self.recur(Cell::Gru, layer, [hidden; 2]);
        (outputs, hidden)
    }

    /// A plain recurrent layer with `tanh`. It is like [`gru`](Self::gru), with one gate.
    pub fn rnn_tanh(self, layer: Recurrence<'s>, hidden: Self) -> (Self, Self) {
        let [outputs, hidden, _] = self.recur(Cell::Tanh, layer, [hidden; 2]);
        (outputs, hidden)
    }

    /// The same with `relu`.
    pub fn rnn_relu(self, layer: Recurrence<'s>, hidden: Self) -> (Self, Self) {
        let [outputs, hidden, _] = self.recur(Cell::Relu, layer, [hidden; 2]);
        (outputs, hidden)
    }

    /// The outputs and the last states. Only an LSTM's second state means anything.
    fn recur(self, cell: Cell, layer: Recurrence<'s>, states: [Self; 2]) -> [Self; 3] {
        let [steps, batch, hidden] = self.sequence_sizes(cell, layer, states);
        let mut added = self.widened().linear(layer.weight_ih.widened());
        let mut carried = states[1].widened();
        if let Some([early, late]) = layer.biases {
            let mut late = late.widened();
            if cell == Cell::Gru {
                carried = late.narrow(0, 2 * hidden, hidden).expand([batch, hidden]);
                late = late.masked_fill(late.positions(0).ge(2 * hidden), 0);
            }
            added += early.widened() + late;
        } else if cell == Cell::Gru {
            carried = carried.zeros_like();
        }

        let (states, is_reversed) = (stack(&[states[0].widened(), carried], 0), layer.is_reversed);
        let lengths = layer.lengths.map(|it| it.to_dtype(DType::I32));
        let given = [added, layer.weight_hh, states, lengths.unwrap_or(added.detach())];
        let scope = self.scope().innermost(&given.map(Into::into));
        let (given, has_lengths) = (given.map(|it| scope.bring(it.into())), lengths.is_some());
        let last_states = if cell == Cell::Lstm { 2 } else { 1 };
        let results = if added.numel() == 0 {
            cat(&[given[0].narrow(2, 0, hidden), given[2].narrow(0, 0, last_states)], 0)
        } else {
            let operands = given.map(|it| it.detach().in_memory());
            let (operands, shape) =
                (&operands[..3 + usize::from(has_lengths)], [steps + last_states, batch, hidden]);
            let prim = prims::Recurrent { cell, is_reversed };
            scope.record(prim, DType::F32, shape.into(), operands).with_backward(
                given,
                move |grad, [added, weight, states, lengths], results| {
                    let (operands, own) = ([added, weight, states], has_lengths.then_some(lengths));
                    let [added, weight, states] = gradients(prim, operands, own, [results, grad]);
                    [added, weight, states, lengths]
                },
            )
        };
        let results = results.to_dtype(self.dtype());
        [results.narrow(0, 0, steps), results.select(0, steps), results.select(0, -1)]
    }

    /// The steps, the batch and the hidden size, once everything is known to fit.
    fn sequence_sizes(self, cell: Cell, layer: Recurrence<'s>, states: [Self; 2]) -> [usize; 3] {
        let (&[steps, batch, inputs], &[_, hidden]) =
            (&self.shape()[..], &layer.weight_hh.shape()[..])
        else {
            misuse!(
                "it takes [steps, batch, inputs] and a matrix `weight_hh`, not the shapes {} and {}",
                self.shape(),
                layer.weight_hh.shape()
            )
        };
        let rows = cell.gates() * hidden;
        let expected: [(&str, &[usize]); 6] = [
            ("a state", &[batch, hidden]),
            ("a state", &[batch, hidden]),
            ("`weight_ih`", &[rows, inputs]),
            ("`weight_hh`", &[rows, hidden]),
            ("`bias_ih`", &[rows]),
            ("`bias_hh`", &[rows]),
        ];
        for (given, (name, shape)) in states.into_iter().chain(layer.operands()).zip(expected) {
            if given.shape() != shape || given.dtype() != self.dtype() {
                misuse!(
                    "{name} must be {} of the shape {shape:?}, not {} of the shape {}",
                    self.dtype(),
                    given.dtype(),
                    given.shape()
                );
            }
        }
        if let Some(lengths) = layer.lengths {
            lengths.expect_indices();
            if lengths.shape() != [batch] {
                misuse!("the lengths must have the shape [{batch}], not {}", lengths.shape());
            }
        }
        [steps, batch, hidden]
    }
}
