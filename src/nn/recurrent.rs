//! One step of a recurrent network.

use super::{LayerName, Module, affine, pieces, scaled_for};
use crate::{Param, Temp, profile_span};

macro_rules! cells {
    ($($(#[$doc:meta])* $Cell:ident: $gates:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Module)]
        #[module(crate = crate)]
        pub struct $Cell {
            #[doc = concat!("`[", $gates, " * hidden, inputs]`.")]
            pub weight_ih: Param,
            #[doc = concat!("`[", $gates, " * hidden, hidden]`.")]
            pub weight_hh: Param,
            #[doc = concat!("`[", $gates, " * hidden]`.")]
            pub bias_ih: Param,
            #[doc = concat!("`[", $gates, " * hidden]`.")]
            pub bias_hh: Param,
            name: LayerName,
        }

        impl $Cell {
            /// A cell whose state has the width `hidden`.
            #[track_caller]
            pub fn new(inputs: usize, hidden: usize) -> Self {
                Self {
                    weight_ih: scaled_for([$gates * hidden, inputs], hidden),
                    weight_hh: scaled_for([$gates * hidden, hidden], hidden),
                    bias_ih: scaled_for([$gates * hidden], hidden),
                    bias_hh: scaled_for([$gates * hidden], hidden),
                    name: LayerName::new(stringify!($Cell)),
                }
            }

            /// What the input and the state each give all the gates.
            #[track_caller]
            fn gates<'s>(&self, x: Temp<'s>, hidden: Temp<'s>) -> (Temp<'s>, Temp<'s>) {
                (affine(x, &self.weight_ih, Some(&self.bias_ih)), affine(hidden, &self.weight_hh, Some(&self.bias_hh)))
            }
        }
    )*};
}

cells! {
    /// A gated recurrent unit: PyTorch's `GRUCell`.
    GruCell: 3;
    /// A long short-term memory: PyTorch's `LSTMCell`.
    LstmCell: 4;
}

impl GruCell {
    /// The next state, from `[…, inputs]` and the state `[…, hidden]`.
    #[track_caller]
    pub fn forward<'s>(&self, x: Temp<'s>, hidden: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        let (new, old) = self.gates(x, hidden);
        let (new, old) = (pieces::<3>(new, -1), pieces::<3>(old, -1));
        let (reset, update) = ((new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid());
        (new[2] + reset * old[2]).tanh().lerp(hidden, update)
    }
}

impl LstmCell {
    /// The next hidden and cell states, from `[…, inputs]` and the last two, each `[…, hidden]`.
    #[track_caller]
    pub fn forward<'s>(
        &self,
        x: Temp<'s>,
        (hidden, cell): (Temp<'s>, Temp<'s>),
    ) -> (Temp<'s>, Temp<'s>) {
        profile_span!("{}", self.name);
        let (new, old) = self.gates(x, hidden);
        let [input, forget, candidate, output] = pieces(new + old, -1);
        let cell = forget.sigmoid() * cell + input.sigmoid() * candidate.tanh();
        (output.sigmoid() * cell.tanh(), cell)
    }
}
