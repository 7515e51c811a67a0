//! What a model's settings say of its layers, whichever kind of file they are from.

use std::num::NonZeroUsize;

use serde_json::json;
use torch::{RotaryPairs, RotaryScaling};

use super::Settings;
use crate::families::Family;

pub(super) const MAX_LAYERS: usize = 1024;

/// The sizes of a transformer. Its widths and its vocabulary are those of its weights.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) family: &'static Family,
    pub(crate) layers: usize,
    /// One for each layer.
    pub(crate) mixers: Vec<Mixer>,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) scale: Scale,
    pub(crate) eps: f64,
    /// What is added to the weights of each norm.
    pub(crate) norm_shift: f32,
    /// The longest context that it was trained for.
    pub(crate) context: usize,
    pub(crate) rotary: Rotary,
    /// That of the layers with a window, if they have one of their own.
    pub(crate) sliding_rotary: Option<Rotary>,
    /// Which elements of a head turn together, in the file's order.
    pub(crate) pairs: RotaryPairs,
    pub(crate) turned: Turned,
    pub(crate) parts: Parts,
    /// The sizes that the weights must turn out to have, each with the key that states it.
    pub(crate) stated: Vec<(Size, String, usize)>,
}

/// How a layer takes in earlier tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mixer {
    /// Over a sliding `window` or the whole context, with queries and keys that are turned or not.
    Attention { window: Option<NonZeroUsize>, turns: bool },
    /// A short causal convolution between two gates.
    Convolution,
}

/// Attention's scores are divided by the root of this.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scale {
    HeadSize,
    WidthPerHead,
    Stated(f64),
}

/// How much of each head turns, from its start.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Turned {
    Share(f64),
    Elements(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Size {
    Vocabulary,
    Width,
    FeedForward,
    Head,
    /// The length of a convolution.
    Taps,
}

/// The tensors that only some models have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    /// The biases of the queries, keys and values.
    pub(crate) qkv_biases: Need,
    /// The bias of attention's last product.
    pub(crate) o_bias: Need,
    pub(crate) ffn_biases: Need,
    /// A matrix for the scores, apart from the table of tokens.
    pub(crate) output: Need,
    pub(crate) output_bias: Need,
    /// What the rotary frequencies are divided by.
    pub(crate) divisors: Need,
    /// The same, for short contexts and for long ones.
    pub(crate) long_rope: Need,
}

impl Parts {
    /// What llama.cpp looks for in every family.
    pub(crate) const USUAL: Self = Self {
        qkv_biases: Need::Optional,
        o_bias: Need::Never,
        ffn_biases: Need::Never,
        output: Need::Optional,
        output_bias: Need::Never,
        divisors: Need::Never,
        long_rope: Need::Never,
    };
}

/// Whether a file may have a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Never,
    Optional,
    Required,
}

#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    pub(crate) base: f64,
    /// For a context of up to `original` tokens, and for a longer one. Only LongRoPE's differ.
    pub(crate) scalings: [RotaryScaling; 2],
    pub(crate) original: usize,
    /// What queries and keys are multiplied by as they turn.
    pub(crate) magnitude: f64,
}

impl Rotary {
    pub(crate) fn plain(base: f64) -> Self {
        Self::scaled(base, RotaryScaling::linear(1.0), usize::MAX)
    }

    pub(super) fn scaled(base: f64, scaling: RotaryScaling, original: usize) -> Self {
        let magnitude = scaling.magnitude();
        Self { base, scalings: [scaling.clone(), scaling], original, magnitude }
    }
}

impl Config {
    /// Layers of full attention, with the rest of the settings still to be read.
    pub(super) fn new(
        family: &'static Family,
        layers: usize,
        [heads, kv_heads]: [usize; 2],
        context: usize,
    ) -> Result<Self, String> {
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(format!("{layers} layers are outside the limit of 1 to {MAX_LAYERS}"));
        }
        if heads == 0 || kv_heads == 0 || heads % kv_heads != 0 {
            return Err(format!(
                "its {heads} heads cannot share {kv_heads} heads of keys and values"
            ));
        }
        Ok(Self {
            family,
            layers,
            mixers: vec![Mixer::Attention { window: None, turns: true }; layers],
            heads,
            kv_heads,
            scale: Scale::HeadSize,
            eps: 0.0,
            norm_shift: 0.0,
            context,
            rotary: Rotary::plain(1e4),
            sliding_rotary: None,
            pairs: RotaryPairs::Halves,
            turned: Turned::Share(1.0),
            parts: Parts::USUAL,
            stated: Vec::new(),
        })
    }

    pub(super) fn set_eps(&mut self, eps: f64) -> Result<(), String> {
        if eps < 0.0 {
            return Err(format!("the epsilon of its norms is {eps}, which is below 0"));
        }
        self.eps = eps;
        Ok(())
    }

    /// Holds the weights to the size that this key states, if it is set.
    pub(crate) fn read_size(
        &mut self,
        own: &mut Settings,
        size: Size,
        key: &str,
    ) -> Result<(), String> {
        self.stated.extend(own.take(key)?.map(|value| (size, key.to_owned(), value)));
        Ok(())
    }

    /// Gives the `window` to the layers of attention that slide.
    pub(crate) fn set_windows(
        &mut self,
        window: Option<NonZeroUsize>,
        slides: impl Fn(usize) -> bool,
    ) {
        for (layer, mixer) in self.mixers.iter_mut().enumerate() {
            if let Mixer::Attention { window: own, .. } = mixer {
                *own = window.filter(|_| slides(layer));
            }
        }
    }

    /// The same for a directory, whose `layer_types` decide in place of `slides` if it has them.
    pub(crate) fn read_windows(
        &mut self,
        own: &mut Settings,
        window: Option<NonZeroUsize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<(), String> {
        let kinds = own.take::<Vec<String>>("layer_types")?.unwrap_or_default();
        for kind in kinds.iter().filter(|&kind| kind != "full_attention") {
            if kind != "sliding_attention" || window.is_none() {
                return Err(own.unsupported("layer_types", json!([kind])));
            } else if kinds.len() != self.layers {
                return Err(own.miscounted("layer_types", kinds.len(), self.layers));
            }
        }
        self.set_windows(window, |layer| match kinds.get(layer) {
            Some(kind) => kind == "sliding_attention",
            None => kinds.is_empty() && slides(layer),
        });
        Ok(())
    }
}

pub(super) fn unsupported_scaling(kind: &str) -> String {
    format!(
        "its rotary embedding is scaled by {kind:?}, and only linear, llama3, yarn and longrope are supported"
    )
}
