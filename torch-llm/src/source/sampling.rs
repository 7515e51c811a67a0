//! How a model's maker wants its replies drawn.
//!
//! Where a file has any such setting, the others are those of the program that it was written for. A value that no
//! draw could use counts as missing, since a [`Reply`](crate::Reply) may never ask for it.

use serde_json::{Map, Value};
use torch::gguf::{self, Gguf};

use crate::sampler::Draw;

/// For a model whose files say nothing.
const USUAL: Draw = Draw::plain(0.7, 40, 0.95, 0.05);

/// From `generation_config.json`, if there is one.
pub(super) fn of_directory(file: Option<Map<String, Value>>) -> Draw {
    let (file, transformers) = (file.unwrap_or_default(), Draw::plain(1.0, 50, 1.0, 0.0));
    let keys = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"];
    let own = stated(keys.map(|key| file.get(key)?.as_f64()), transformers.clone());
    let own = match file.get("do_sample").and_then(Value::as_bool) {
        Some(true) => own.unwrap_or(transformers),
        Some(false) => Draw { temperature: 0.0, ..own.unwrap_or(transformers) },
        None => own.unwrap_or(USUAL),
    };
    Draw { window: if own.penalty == 1.0 { 0 } else { usize::MAX }, ..own }
}

pub(crate) fn of_gguf(file: &Gguf) -> Draw {
    let number = |key: &str| match file.metadata(&format!("general.sampling.{key}"))? {
        gguf::Value::Int(int) => Some(*int as f64),
        gguf::Value::Float(float) => Some(*float),
        _ => None,
    };
    // llama.cpp's -1 is the whole context.
    let window =
        number("penalty_last_n").map_or(64, |it| if it < 0.0 { usize::MAX } else { it as _ });
    let llama_cpp = Draw { window, ..Draw::plain(0.8, 40, 0.95, 0.05) };
    let keys = ["temp", "top_k", "top_p", "min_p", "penalty_repeat"];
    stated(keys.map(number), llama_cpp).unwrap_or(USUAL)
}

/// `others` with these values in it, unless none can be used.
fn stated(
    [temperature, top_k, top_p, min_p, penalty]: [Option<f64>; 5],
    others: Draw,
) -> Option<Draw> {
    let within = |value: Option<f64>, range: std::ops::RangeInclusive<f32>| {
        value.map(|it| it as f32).filter(|it| range.contains(it))
    };
    let all @ [temperature, top_k, top_p, min_p, penalty] = [
        within(temperature, 0.0..=f32::MAX),
        within(top_k, -1.0..=f32::MAX),
        within(top_p, 0.0..=1.0),
        within(min_p, 0.0..=1.0),
        within(penalty, f32::MIN_POSITIVE..=f32::MAX),
    ];
    all.iter().any(Option::is_some).then(|| Draw {
        temperature: temperature.unwrap_or(others.temperature),
        top_k: top_k.map_or(others.top_k, |it| it as usize),
        top_p: top_p.unwrap_or(others.top_p),
        min_p: min_p.unwrap_or(others.min_p),
        penalty: penalty.unwrap_or(others.penalty),
        ..others
    })
}
