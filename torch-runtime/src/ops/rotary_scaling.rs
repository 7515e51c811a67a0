//! The ways to slow a rotary embedding's pairs, by which models reach past the context that they were first trained for.

use std::f64::consts::TAU;

/// A scaling of a rotary embedding, for [`Rotary::scaled`](super::Rotary::scaled). Each has the results of the
/// `rope_type` of its name in transformers.
///
/// `factor` is how many times longer the context has become, and `original` is the length that it had.
///
/// ```
/// let yarn = torch::RotaryScaling::yarn(4.0, 32_768);
/// let frequencies = yarn.frequencies(1e6, 128)?;
/// assert_eq!(frequencies[0], 1.0); // the quickest pair is as it was
/// assert!(yarn.magnitude() > 1.0);
/// # Ok::<(), String>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct RotaryScaling {
    kind: Kind,
    factor: f64,
    original: f64,
    /// A pair that turns fewer times than the first of these in the original context is slowed by the whole factor,
    /// and one that turns more than the second is not slowed.
    turns: [f64; 2],
}

#[derive(Clone, Debug, PartialEq)]
enum Kind {
    Linear,
    Llama3,
    Yarn { truncates: bool },
    LongRope { divisors: Vec<f64> },
}

impl RotaryScaling {
    fn new(kind: Kind, factor: f64, original: usize, turns: [f64; 2]) -> Self {
        Self { kind, factor, original: original as f64, turns }
    }

    /// Divides every frequency by `factor`.
    pub fn linear(factor: f64) -> Self {
        Self::new(Kind::Linear, factor, 1, [1.0; 2])
    }

    /// Llama 3.1's, which slows only the slow pairs. Its [`turns`](Self::turns) are 1 and 4.
    pub fn llama3(factor: f64, original: usize) -> Self {
        Self::new(Kind::Llama3, factor, original, [1.0, 4.0])
    }

    /// YaRN, which slows only the slow pairs, and has a magnitude. Its [`turns`](Self::turns) are 1 and 32.
    pub fn yarn(factor: f64, original: usize) -> Self {
        Self::new(Kind::Yarn { truncates: true }, factor, original, [1.0, 32.0])
    }

    /// Phi-3's LongRoPE, which has a divisor for each pair, and a magnitude. Give it the model's `short_factor` for
    /// sequences that fit in the `original` context, and its `long_factor` for longer ones.
    pub fn long_rope(factor: f64, original: usize, divisors: &[f64]) -> Self {
        Self::new(Kind::LongRope { divisors: divisors.to_vec() }, factor, original, [1.0; 2])
    }

    /// A pair that turns under `few` times in the original context is slowed by the whole factor, and one that turns
    /// over `many` times is left alone. They are YaRN's `beta_slow` and `beta_fast`, and Llama 3's `low_freq_factor`
    /// and `high_freq_factor`.
    pub fn turns(self, few: f64, many: f64) -> Self {
        Self { turns: [few, many], ..self }
    }

    /// Whether YaRN's ramp starts and ends at whole pairs, as it does by default.
    pub fn truncate(self, truncates: bool) -> Self {
        match self.kind {
            Kind::Yarn { .. } => Self { kind: Kind::Yarn { truncates }, ..self },
            _ => self,
        }
    }

    /// What the queries and the keys are each multiplied by: transformers' default `attention_factor`.
    pub fn magnitude(&self) -> f64 {
        let growth = self.factor.max(1.0).ln();
        match self.kind {
            Kind::Linear | Kind::Llama3 => 1.0,
            Kind::Yarn { .. } => 1.0 + 0.1 * growth,
            Kind::LongRope { .. } => (1.0 + growth / self.original.ln()).sqrt(),
        }
    }

    /// The angle that each pair of a head of this `size` turns by, from one position to the next.
    ///
    /// # Errors
    /// Says why, if LongRoPE has not one divisor for each pair, or a frequency would not be finite.
    pub fn frequencies(&self, base: f64, size: usize) -> Result<Vec<f64>, String> {
        if let Kind::LongRope { divisors } = &self.kind
            && divisors.len() != size / 2
        {
            return Err(format!("LongRoPE has {} factors for {} pairs", divisors.len(), size / 2));
        }
        let all: Vec<_> = (0..size / 2).map(|pair| self.frequency(base, size, pair)).collect();
        match all.iter().position(|it| !it.is_finite()) {
            Some(pair) => Err(format!("the rotary scaling gives pair {pair} no finite frequency")),
            None => Ok(all),
        }
    }

    fn frequency(&self, base: f64, size: usize, pair: usize) -> f64 {
        let ([few, many], size) = (self.turns, size as f64);
        let plain = base.powf(-2.0 * pair as f64 / size);
        let slowed = match &self.kind {
            Kind::LongRope { divisors } => return plain / divisors[pair],
            Kind::Linear => 1.0,
            Kind::Llama3 => (many - self.original * plain / TAU) / (many - few),
            Kind::Yarn { truncates } => {
                let pair_with = |turns: f64| size / 2.0 * (self.original / turns / TAU).log(base);
                let (first, last) = (pair_with(many), pair_with(few));
                let (first, last) =
                    if *truncates { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(size - 1.0));
                (pair as f64 - first) / if first == last { 0.001 } else { last - first }
            }
        };
        let slowed = slowed.clamp(0.0, 1.0);
        plain * (1.0 - slowed + slowed / self.factor)
    }
}
