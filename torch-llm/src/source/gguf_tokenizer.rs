//! A GGUF file's vocabulary, as the JSON that `tokenizers` reads.

use std::collections::HashMap;

use serde_json::{Value as Json, json};
use torch::gguf::{Gguf, Value};

use crate::text::Text;

/// The types of token that are matched whole, before any splitting.
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;

pub(super) fn text(file: &Gguf) -> Result<Text, String> {
    let get = |key: &str| file.metadata(&format!("tokenizer.ggml.{key}"));
    let list = |key: &str| get(key).and_then(Value::as_array).unwrap_or_default();
    let flag = |key: &str, default| get(key).and_then(Value::as_bool).unwrap_or(default);
    let tokens: Vec<_> = list("tokens").iter().map(|it| it.as_str().unwrap_or("")).collect();
    let ids: HashMap<_, _> = tokens.iter().copied().zip(0_usize..).collect();

    let (mut tokenizer, adds_start) = match get("model").and_then(Value::as_str).unwrap_or("none") {
        "gpt2" => {
            byte_level(get("pre").and_then(Value::as_str).unwrap_or("gpt-2"), list("merges"))?
        }
        "llama" => {
            (sentence_piece(&tokens, &ids, list("scores"), flag("add_space_prefix", true)), true)
        }
        "none" | "no_vocab" => return Err("the file has no tokenizer".to_owned()),
        other => {
            return Err(format!("its tokenizer is of the kind {other:?}, which is not supported"));
        }
    };
    tokenizer["model"]["type"] = json!("BPE");
    tokenizer["model"]["vocab"] = json!(ids);
    let added =
        tokens.iter().zip(list("token_type")).enumerate().filter_map(|(id, (content, kind))| {
            let kind = kind.as_int().filter(|kind| [CONTROL, USER_DEFINED].contains(kind))?;
            Some(json!({
                "id": id, "content": content, "special": kind == CONTROL,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }))
        });
    tokenizer["added_tokens"] = added.collect();

    let [start, end] = ["bos_token_id", "eos_token_id"].map(|key| {
        let id = usize::try_from(get(key)?.as_int()?).ok()?;
        Some((id, *tokens.get(id)?))
    });
    if let Some((id, token)) = start.filter(|_| flag("add_bos_token", adds_start)) {
        let single = json!([{ "SpecialToken": { "id": token, "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": { token: { "id": token, "ids": [id], "tokens": [token] } },
        });
    }
    let template =
        file.metadata("tokenizer.chat_template").and_then(Value::as_str).map(str::to_owned);
    Text::new(
        &tokenizer.to_string(),
        template,
        [start, end].map(|it| it.map_or("", |it| it.1).to_owned()),
    )
}

/// GPT-2's kind, whose text is first cut by the rule that `pre` names. It also says whether text starts with a token.
fn byte_level(pre: &str, merges: &[Value]) -> Result<(Json, bool), String> {
    let bytes = |cuts: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts });
    // Contractions, words, numbers, punctuation, line ends and spaces.
    let words = |digits: &str| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
    };
    let is_llama3 = matches!(pre, "llama-bpe" | "llama3" | "llama-v3");
    let steps = match pre {
        _ if is_llama3 => json!([words("{1,3}"), bytes(false)]),
        "qwen2" | "deepseek-r1-qwen" => json!([words(""), bytes(false)]),
        "smollm" => json!([{ "type": "Digits", "individual_digits": true }, bytes(true)]),
        "gpt-2" => json!([bytes(true)]),
        other => {
            return Err(format!(
                "its tokenizer cuts text by the rule {other:?}, which is not supported"
            ));
        }
    };
    let merges: Vec<_> =
        merges.iter().filter_map(|merge| merge.as_str()?.split_once(' ')).collect();
    let tokenizer = json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes(true),
        "model": { "merges": merges, "ignore_merges": is_llama3 },
    });
    Ok((tokenizer, is_llama3))
}

/// Llama 2's kind, which lists no merges. Any two tokens that make a third are one, ranked by that one's score.
fn sentence_piece(
    tokens: &[&str],
    ids: &HashMap<&str, usize>,
    scores: &[Value],
    adds_space: bool,
) -> Json {
    /// Longer tokens are never the result of a merge, and would take long to try.
    const MAX_BYTES: usize = 256;
    let mut merges = Vec::new();
    for (token, score) in tokens.iter().zip(scores).filter(|(token, _)| token.len() <= MAX_BYTES) {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let known =
            halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
        merges.extend(known.map(|pair| (score.as_float().unwrap_or(0.0), pair)));
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0));
    let replace = |old: &str, new: &str| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
    let (prefix, stripped) = if adds_space { ("▁", 1) } else { ("", 0) };
    let strip = json!({ "type": "Strip", "content": " ", "start": stripped, "stop": 0 });
    json!({
        "normalizer": { "type": "Sequence", "normalizers": [{ "type": "Prepend", "prepend": prefix }, replace(" ", "▁")] },
        "decoder": { "type": "Sequence", "decoders": [replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" }, strip] },
        "model": { "merges": merges.into_iter().map(|(_, pair)| pair).collect::<Vec<_>>(), "byte_fallback": true },
    })
}
