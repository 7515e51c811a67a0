//! Faults of a `tokenizer.json` that the crate `tokenizers` would panic on.

use serde_json::Value;
use tokenizers::normalizers::Precompiled;

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn check(file: &Value) -> Result<(), String> {
    merges(&file["model"])?;
    ["normalizer", "pre_tokenizer", "post_processor", "decoder"]
        .iter()
        .try_for_each(|&key| step(&file[key]))
}

fn merges(model: &Value) -> Result<(), String> {
    let prefix = model["continuing_subword_prefix"].as_str().unwrap_or("");
    for merge in items(&model["merges"]) {
        let pair = match merge.as_str() {
            Some(text) => text.split_once(' '),
            None => merge[0].as_str().zip(merge[1].as_str()),
        };
        let joined =
            pair.and_then(|(left, right)| Some([left, right.strip_prefix(prefix)?].concat()));
        if joined.is_none_or(|token| model["vocab"].get(token).is_none()) {
            return Err(format!(
                "its tokenizer has the merge {merge}, which makes none of its tokens"
            ));
        }
    }
    Ok(())
}

fn step(own: &Value) -> Result<(), String> {
    let kind = own["type"].as_str().unwrap_or("");
    let is_known = |piece: &Value| match piece["SpecialToken"]["id"].as_str() {
        Some(name) => own["special_tokens"].get(name).is_some(),
        None => piece["Sequence"]["id"] == "A",
    };
    let is_sound = items(&own["single"]).iter().all(is_known)
        && own.get("stop").is_none_or(|it| it == 0)
        && (kind != "FixedLength" || own["length"] != 0)
        && (kind != "Precompiled" || serde_json::from_str::<Precompiled>(&own.to_string()).is_ok());
    if !is_sound {
        return Err(format!("its tokenizer has a step {kind:?} that is damaged, or not supported"));
    }
    let inner =
        ["normalizers", "pretokenizers", "processors", "decoders"].map(|key| items(&own[key]));
    inner.into_iter().flatten().try_for_each(step)
}
