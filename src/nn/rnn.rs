//! Recurrent networks over whole sequences.

use super::module::child;
use super::{LayerName, Mode, Module, Setting, scaled_for};
use crate::{Param, Recurrence, Temp, cat, profile_span, stack};

/// The options of an [`Lstm`] or a [`Gru`]. By default there is one layer in one direction, with biases.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Rnn {
    layers: usize,
    directions: usize,
    has_bias: bool,
    batch_first: bool,
    dropout: f64,
}

impl Default for Rnn {
    fn default() -> Self {
        Self { layers: 1, directions: 1, has_bias: true, batch_first: false, dropout: 0.0 }
    }
}

impl Rnn {
    /// How many layers there are. Each takes the outputs of the one before.
    pub fn num_layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Whether each layer also runs backwards, which makes its outputs twice as wide.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { directions: 1 + usize::from(bidirectional), ..self }
    }

    /// Whether the layers have biases.
    pub fn bias(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }

    /// Whether sequences are `[batch, steps, …]`, and not `[steps, batch, …]`. States do not change.
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self { batch_first, ..self }
    }

    /// The dropout between layers, in training. It needs two layers or more.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }
}

/// What both kinds of network are.
#[derive(Clone, Debug)]
struct Stack {
    /// For each layer and direction, the first two or all four of [`KINDS`].
    params: Vec<Vec<Param>>,
    options: Rnn,
    mode: Mode,
    name: LayerName,
}

const KINDS: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

/// One direction of one layer: from an input and `N` states to the outputs and the next states.
type Cell<'s, const N: usize> =
    fn(Temp<'s>, Recurrence<'s>, [Temp<'s>; N]) -> (Temp<'s>, [Temp<'s>; N]);

impl Stack {
    #[track_caller]
    fn new(name: &str, gates: usize, inputs: usize, hidden: usize, options: Rnn) -> Self {
        assert!(options.layers > 0, "a recurrent network needs at least one layer");
        assert!(
            options.layers > 1 || options.dropout == 0.0,
            "{name}: dropout is applied between layers, and there is only one; put an `nn::Dropout` after it"
        );
        let (rows, mut params) = (gates * hidden, Vec::new());
        for at in 0..options.layers * options.directions {
            let width = if at < options.directions { inputs } else { options.directions * hidden };
            let mut own =
                vec![scaled_for([rows, width], hidden), scaled_for([rows, hidden], hidden)];
            if options.has_bias {
                own.extend([scaled_for([rows], hidden), scaled_for([rows], hidden)]);
            }
            params.push(own);
        }
        Self { params, options, mode: Mode::default(), name: LayerName::new(name) }
    }

    #[track_caller]
    fn forward<'s, const N: usize>(
        &self,
        x: Temp<'s>,
        lengths: Option<Temp<'s>>,
        states: Option<[Temp<'s>; N]>,
        cell: Cell<'s, N>,
    ) -> (Temp<'s>, [Temp<'s>; N]) {
        let Rnn { directions, batch_first, dropout, .. } = self.options;
        if x.dim() == 2 {
            let batch = usize::from(!batch_first);
            let states = states.map(|all| all.map(|state| state.unsqueeze(1)));
            let (outputs, states) = self.forward(x.unsqueeze(batch), lengths, states, cell);
            return (outputs.squeeze(batch), states.map(|state| state.squeeze(1)));
        }
        profile_span!("{}", self.name);
        let (scope, turned) =
            (x.scope(), |x: Temp<'s>| if batch_first { x.transpose(0, 1) } else { x });
        let (mut x, weight) = (turned(x), &self.params[0][1]);
        let shape = [self.params.len(), x.size(1), weight.shape()[1]];
        let states = states.unwrap_or([scope.zeros(shape).to_dtype(weight.dtype()); N]);
        for state in states {
            assert!(
                state.shape() == shape,
                "a state must have the shape {shape:?}, not {}",
                state.shape()
            );
        }

        let mut last: [Vec<Temp>; N] = std::array::from_fn(|_| Vec::new());
        for (layer, params) in self.params.chunks(directions).enumerate() {
            let mut outputs = Vec::new();
            x = x.dropout(dropout, layer > 0 && dropout != 0.0 && self.mode.is_training());
            for (direction, params) in params.iter().enumerate() {
                let mut weights = Recurrence::new(scope.lift(&params[0]), scope.lift(&params[1]));
                if let [_, _, bias_ih, bias_hh] = &params[..] {
                    weights = weights.bias(scope.lift(bias_ih), scope.lift(bias_hh));
                }
                let weights =
                    lengths.map_or(weights, |it| weights.lengths(it)).reverse(direction == 1);
                let (own, states) = cell(
                    x,
                    weights,
                    states.map(|all| all.select(0, layer * directions + direction)),
                );
                last.iter_mut().zip(states).for_each(|(all, state)| all.push(state));
                outputs.push(own);
            }
            x = if let [only] = outputs[..] { only } else { cat(&outputs, 2) };
        }
        (turned(x), last.map(|all| stack(&all, 0)))
    }
}

macro_rules! networks {
    ($($(#[$doc:meta])* $Network:ident: $gates:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $Network(Stack);

        impl $Network {
            /// A network whose states have the width `hidden`.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize, options: Rnn) -> Self {
                Self(Stack::new(stringify!($Network), $gates, inputs, hidden, options))
            }
        }

        impl Module for $Network {
            fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, &Param)) {
                let directions = self.0.options.directions;
                for (at, params) in self.0.params.iter().enumerate() {
                    let (layer, suffix) = (at / directions, ["", "_reverse"][at % directions]);
                    for (kind, param) in KINDS.iter().zip(params) {
                        visitor(&child(path, &format!("{kind}_l{layer}{suffix}")), param);
                    }
                }
            }

            fn configure(&mut self, path: &str, setting: Setting) {
                self.0.mode.configure(path, setting);
                self.0.name.configure(&child(path, "name"), setting);
            }
        }
    )*};
}

networks! {
    /// PyTorch's `LSTM`, with its parameters' names, such as `weight_ih_l0`.
    Lstm: 4;
    /// PyTorch's `GRU`, with its parameters' names.
    Gru: 3;
}

impl Lstm {
    /// From `[steps, batch, inputs]`, or `[steps, inputs]`, to the last layer's outputs and the last hidden and
    /// cell states. A state is `[layers * directions, batch, hidden]`, and by default starts as zeros.
    #[track_caller]
    pub fn forward<'s>(
        &self,
        x: Temp<'s>,
        states: Option<(Temp<'s>, Temp<'s>)>,
    ) -> (Temp<'s>, (Temp<'s>, Temp<'s>)) {
        self.run(x, None, states)
    }

    /// The same for sequences that are padded, with these [lengths](Recurrence::lengths).
    #[track_caller]
    pub fn forward_padded<'s>(
        &self,
        x: Temp<'s>,
        lengths: Temp<'s>,
        states: Option<(Temp<'s>, Temp<'s>)>,
    ) -> (Temp<'s>, (Temp<'s>, Temp<'s>)) {
        self.run(x, Some(lengths), states)
    }

    #[track_caller]
    fn run<'s>(
        &self,
        x: Temp<'s>,
        lengths: Option<Temp<'s>>,
        states: Option<(Temp<'s>, Temp<'s>)>,
    ) -> (Temp<'s>, (Temp<'s>, Temp<'s>)) {
        let (outputs, states) =
            self.0.forward(x, lengths, states.map(Into::into), |x, layer, states| {
                let (outputs, states) = x.lstm(layer, states.into());
                (outputs, states.into())
            });
        (outputs, states.into())
    }
}

impl Gru {
    /// As [`Lstm::forward`], with one state.
    #[track_caller]
    pub fn forward<'s>(&self, x: Temp<'s>, state: Option<Temp<'s>>) -> (Temp<'s>, Temp<'s>) {
        self.run(x, None, state)
    }

    /// As [`Lstm::forward_padded`], with one state.
    #[track_caller]
    pub fn forward_padded<'s>(
        &self,
        x: Temp<'s>,
        lengths: Temp<'s>,
        state: Option<Temp<'s>>,
    ) -> (Temp<'s>, Temp<'s>) {
        self.run(x, Some(lengths), state)
    }

    #[track_caller]
    fn run<'s>(
        &self,
        x: Temp<'s>,
        lengths: Option<Temp<'s>>,
        state: Option<Temp<'s>>,
    ) -> (Temp<'s>, Temp<'s>) {
        let (outputs, [state]) =
            self.0.forward(x, lengths, state.map(|it| [it]), |x, layer, [state]| {
                let (outputs, state) = x.gru(layer, state);
                (outputs, [state])
            });
        (outputs, state)
    }
}
