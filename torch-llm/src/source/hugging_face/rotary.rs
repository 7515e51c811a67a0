//! The rotary embedding's settings in `config.json`.

use torch::RotaryScaling;

use crate::source::config::{Rotary, Turned, unsupported_scaling};
use crate::source::{Config, Settings};

pub(super) fn read(own: &mut Settings, config: &mut Config) -> Result<(), String> {
    let outer_base = own.positive("rope_theta", Some(1e4))?;
    // Transformers 5 saves `rope_parameters`, and lets the older `rope_scaling` replace the whole of it.
    let (mut rope, replaced) = match (own.table("rope_scaling")?, own.table("rope_parameters")?) {
        (Some(older), newer) => (older, newer),
        (None, newer) => (newer.unwrap_or_else(|| own.empty()), None),
    };
    let base = rope.positive("rope_theta", Some(outer_base))?;
    if let Some(mut replaced) = replaced
        && replaced.positive("rope_theta", Some(base))? != base
    {
        return Err(
            "its rope_scaling replaces its rope_parameters, and so loses their rope_theta; \
                    put the scaling in rope_parameters"
                .to_owned(),
        );
    }

    const SHARE: &str = "partial_rotary_factor";
    if config.family.block.may_turn_partly {
        let outer = own.positive(SHARE, Some(1.0))?;
        config.turned = Turned::Share(rope.positive(SHARE, Some(outer))?);
    }
    own.only(SHARE, 1).and(rope.only(SHARE, 1))?;

    const ORIGINAL: &str = "original_max_position_embeddings";
    let inner = rope.positive(ORIGINAL, Some(config.context.max(1) as f64))?;
    let original = own.positive(ORIGINAL, Some(inner))? as usize;
    config.rotary = scaled(&mut rope, base, original, config.context)?;
    rope.finish()
}

/// `original` is the context that it had before it was extended to `context`.
fn scaled(
    rope: &mut Settings,
    base: f64,
    original: usize,
    context: usize,
) -> Result<Rotary, String> {
    let kind: Option<String> = rope.take("rope_type")?.or(rope.take("type")?);
    let (with, growth) =
        (|scaling| Rotary::scaled(base, scaling, original), context as f64 / original as f64);
    let mut rotary = match kind.as_deref().unwrap_or("default") {
        "default" => return rope.only("factor", 1).map(|()| Rotary::plain(base)),
        "linear" => return Ok(with(RotaryScaling::linear(rope.positive("factor", None)?))),
        "llama3" => {
            let scaling = RotaryScaling::llama3(rope.positive("factor", None)?, original);
            let few = rope.positive("low_freq_factor", None)?;
            return Ok(with(scaling.turns(few, rope.positive("high_freq_factor", None)?)));
        }
        "yarn" => {
            let scaling = RotaryScaling::yarn(rope.positive("factor", Some(growth))?, original);
            let few = rope.positive("beta_slow", Some(1.0))?;
            let scaling = scaling.turns(few, rope.positive("beta_fast", Some(32.0))?);
            with(scaling.truncate(rope.take("truncate")?.unwrap_or(true)))
        }
        "longrope" | "su" => {
            let factor = rope.positive("factor", Some(growth))?;
            let mut scaling = |key| {
                rope.need::<Vec<f64>>(key).map(|it| RotaryScaling::long_rope(factor, original, &it))
            };
            let scalings = [scaling("short_factor")?, scaling("long_factor")?];
            Rotary { magnitude: scalings[0].magnitude(), base, scalings, original }
        }
        other => return Err(unsupported_scaling(other)),
    };
    rotary.magnitude = rope.positive("attention_factor", Some(rotary.magnitude))?;
    Ok(rotary)
}
