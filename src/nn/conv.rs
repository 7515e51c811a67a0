//! Convolution layers.

use super::{Forward, LayerName, Module, biased, scaled_for};
use crate::{Conv, Conv3, Param, Temp, profile_span};

macro_rules! convolutions {
    ($($(#[$doc:meta])* $Layer:ident: $op:ident, $Conv:ident, $dims:literal, $transposed:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Module)]
        #[module(crate = crate)]
        pub struct $Layer {
            #[doc = concat!("As [`Temp::", stringify!($op), "`] takes it.")]
            pub weight: Param,
            /// `[outputs]`.
            pub bias: Option<Param>,
            conv: $Conv,
            name: LayerName,
        }

        impl $Layer {
            /// A layer from `inputs` to `outputs` channels, with a bias.
            ///
            /// # Panics
            /// If the groups do not divide both.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, kernel: [usize; $dims], conv: $Conv) -> Self {
                let (weight, bias) = parameters(inputs, outputs, &kernel, conv.group_count(), $transposed);
                Self { weight, bias: Some(bias), conv, name: LayerName::new(stringify!($Layer)) }
            }

            /// Drops the bias.
            #[must_use]
            pub fn no_bias(self) -> Self {
                Self { bias: None, ..self }
            }
        }

        impl Forward for $Layer {
            fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
                profile_span!("{}", self.name);
                let y = x.$op(&self.weight, self.conv);
                match &self.bias {
                    Some(bias) => biased(y, x.scope().lift(bias).reshape(&[-1, 1, 1, 1][..=$dims])),
                    None => y,
                }
            }
        }
    )*};
}

convolutions! {
    /// A convolution of `[batch, channels, length]`.
    Conv1d: conv1d, Conv, 1, false;
    /// A convolution of `[batch, channels, height, width]`.
    Conv2d: conv2d, Conv, 2, false;
    /// A convolution of `[batch, channels, depth, height, width]`.
    Conv3d: conv3d, Conv3, 3, false;
    /// A transposed convolution of `[batch, channels, height, width]`.
    ConvTranspose2d: conv_transpose2d, Conv, 2, true;
}

#[track_caller]
fn parameters(
    inputs: usize,
    outputs: usize,
    kernel: &[usize],
    groups: usize,
    transposed: bool,
) -> (Param, Param) {
    let divides = groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups);
    assert!(divides, "{inputs} inputs and {outputs} outputs cannot be split into {groups} groups");
    let channels = if transposed { [inputs, outputs / groups] } else { [outputs, inputs / groups] };
    let fan_in = channels[1] * kernel.iter().product::<usize>();
    (scaled_for([&channels, kernel].concat(), fan_in), scaled_for([outputs], fan_in))
}
