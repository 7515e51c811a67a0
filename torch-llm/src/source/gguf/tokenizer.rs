//! A GGUF file's vocabulary, as the JSON that `tokenizers` reads.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value as Json, json};
use torch::gguf::{Gguf, Value};

use super::splits::{self, Rule};
use crate::text::{Reference, Text, Tokenizer};

/// Types of token. The first three are matched whole, before any splitting.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;
const NORMAL: i64 = 1;

/// The tokens that llama.cpp takes for the end of a reply, and for control tokens, whatever a file says of them.
const ENDS: &str = "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> <end_of_turn> \
    <|endoftext|> <|end_of_text|> </s> <eos> <EOT> _<EOT> [EOT] [EOS] <end_of_utterance> <turn|> <|tool_response> \
    <｜end▁of▁sentence｜> <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> \
    <reponame> <|file_sep|>";

/// For a file that has ChatML's tokens, and either no template or only that name for one.
const CHAT_ML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

/// A list, which is empty if the file lacks it.
fn list<'a, T>(
    file: &'a Gguf,
    name: &str,
    item: impl Fn(&'a Value) -> Option<T>,
) -> Result<Vec<T>, String> {
    let Some(value) = file.metadata(&key(name)) else { return Ok(Vec::new()) };
    let items = value.as_array().and_then(|all| all.iter().map(item).collect());
    items.ok_or_else(|| format!("{} is no list of the right type", key(name)))
}

/// The places of the tokens that [`ENDS`] names.
fn named_ends(tokens: &[&str]) -> Vec<u32> {
    let ends: Vec<_> = ENDS.split(' ').collect();
    tokens.iter().zip(0..).filter(|(token, _)| ends.contains(token)).map(|(_, id)| id).collect()
}

pub(crate) fn end_tokens(file: &Gguf) -> Vec<u32> {
    let id = |kind| u32::try_from(file.metadata(&key(&format!("{kind}_token_id")))?.as_int()?).ok();
    let stated = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"].into_iter().filter_map(id);
    stated.chain(named_ends(&list(file, "tokens", Value::as_str).unwrap_or_default())).collect()
}

pub(crate) fn text(file: &Gguf) -> Result<Text, String> {
    let mut own = super::settings(file, "tokenizer.");
    let is_sentence_piece = match own.take::<String>(&key("model"))?.as_deref().unwrap_or("none") {
        "llama" => true,
        "gpt2" => false,
        "none" | "no_vocab" => return Err("the file has no tokenizer".to_owned()),
        other => {
            return Err(format!("its tokenizer is of the kind {other:?}, which is not supported"));
        }
    };
    let tokens = list(file, "tokens", Value::as_str)?;
    let (mut kinds, mut scores) =
        (list(file, "token_type", Value::as_int)?, list(file, "scores", Value::as_float)?);
    for (name, count) in [("token_type", kinds.len()), ("scores", scores.len())] {
        if (1..tokens.len()).contains(&count) {
            return Err(format!("{} has {count} values for {} tokens", key(name), tokens.len()));
        }
    }
    kinds.resize(tokens.len(), NORMAL);
    scores.resize(tokens.len(), 0.0);
    named_ends(&tokens).into_iter().for_each(|id| kinds[id as usize] = CONTROL);
    let ids: HashMap<_, _> = tokens.iter().copied().zip(0_usize..).collect();

    let (pre, adds_space) = (own.take::<String>(&key("pre"))?, own.take(&key("add_space_prefix"))?);
    let (mut json, adds_start, usual_ends) = if is_sentence_piece {
        (sentence_piece(adds_space.unwrap_or(true)), true, [1, 2])
    } else {
        own.need::<Json>(&key("merges"))?;
        let rule = splits::rule(&pre.unwrap_or_default())?;
        (
            byte_level(&rule, &list(file, "merges", Value::as_str)?, &ids),
            rule.is_like_llama3,
            [11; 2],
        )
    };
    json["model"]["type"] = json!("BPE");
    json["model"]["vocab"] = json!(ids);
    json["added_tokens"] = added_tokens(file, &tokens, &kinds);

    let (mut names, mut around) = (BTreeMap::new(), [None; 2]);
    for (at, (kind, is_usual)) in [("bos", adds_start), ("eos", false)].into_iter().enumerate() {
        let id = own.take(&key(&format!("{kind}_token_id")))?.filter(|&id| id < tokens.len());
        let id = id.unwrap_or(usual_ends[at]);
        let is_added = own.take(&key(&format!("add_{kind}_token")))?.unwrap_or(is_usual);
        around[at] = Some(id as u32).filter(|_| is_added && id < tokens.len());
        names.insert(format!("{kind}_token"), tokens.get(id).copied().unwrap_or("").to_owned());
    }
    json["post_processor"] = putting_around(around);

    let template: Option<String> =
        own.take("tokenizer.chat_template")?.or(own.take("tokenizer.chat_template.tool_use")?);
    let template = template.as_deref().filter(|it| !["", "chatml"].contains(it));
    for name in ["tokens", "token_type", "scores", "merges"] {
        own.take::<Json>(&key(name))?;
    }
    own.finish()?;

    let mut tokenizer = Tokenizer::new(&json, Reference::LlamaCpp)?;
    tokenizer
        .set_unused(kinds.iter().zip(0..).filter(|it| *it.0 == UNUSED).map(|it| it.1).collect());
    if is_sentence_piece {
        tokenizer.set_scores(&scores);
    }
    let template = template.or(ids.contains_key("<|im_start|>").then_some(CHAT_ML));
    Ok(Text::new(tokenizer, template, &names, around[0]))
}

fn added_tokens(file: &Gguf, tokens: &[&str], kinds: &[i64]) -> Json {
    // A file cannot say that a token takes the spaces after it. Phi-3's do, and llama.cpp goes by the model's name.
    let name = file.metadata("general.name").and_then(Value::as_str).unwrap_or("").to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let all = tokens.iter().zip(kinds).enumerate();
    let whole = all.filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    let added = whole.map(|(id, (content, &kind))| {
        let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(content);
        json!({
            "id": id, "content": content, "special": kind != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": rstrip, "normalized": false,
        })
    });
    added.collect()
}

/// The step that puts these tokens before and after a text.
fn putting_around(ids: [Option<u32>; 2]) -> Json {
    let [start, end] =
        ["start", "end"].map(|id| json!({ "SpecialToken": { "id": id, "type_id": 0 } }));
    let all = json!([start, { "Sequence": { "id": "A", "type_id": 0 } }, end]);
    let token = |name, id: Option<u32>| json!({ "id": name, "ids": id.as_slice(), "tokens": id.map(|_| name).as_slice() });
    json!({
        "type": "TemplateProcessing", "single": all, "pair": all,
        "special_tokens": { "start": token("start", ids[0]), "end": token("end", ids[1]) },
    })
}

/// GPT-2's kind.
fn byte_level(rule: &Rule, merges: &[&str], ids: &HashMap<&str, usize>) -> Json {
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let splits = rule.patterns.iter().map(|pattern| {
        json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
    });
    // A vocabulary that was cut down may keep merges of tokens that it has lost.
    let is_known = |&(left, right): &(&str, &str)| {
        [left, right, &[left, right].concat()].iter().all(|token| ids.contains_key(token))
    };
    let merges: Vec<_> =
        merges.iter().filter_map(|it| it.split_once(' ')).filter(is_known).collect();
    json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": Json::from_iter(splits.chain([bytes.clone()])) },
        "decoder": bytes,
        "model": { "merges": merges, "ignore_merges": rule.is_like_llama3 },
    })
}

/// Llama 2's kind, whose scores take the place of merges.
fn sentence_piece(adds_space: bool) -> Json {
    let replace = |old: &str, new: &str| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
    let (prefix, stripped) = if adds_space { ("▁", 1) } else { ("", 0) };
    let strip = json!({ "type": "Strip", "content": " ", "start": stripped, "stop": 0 });
    json!({
        "normalizer": { "type": "Sequence", "normalizers": [{ "type": "Prepend", "prepend": prefix }, replace(" ", "▁")] },
        "decoder": { "type": "Sequence", "decoders": [replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" }, strip] },
        "model": { "merges": [] },
    })
}
