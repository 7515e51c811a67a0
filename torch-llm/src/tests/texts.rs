//! Prompts and tokens against transformers and llama.cpp. None of these needs a GPU.

use serde::Deserialize;
use torch::gguf::Gguf;

use super::*;
use crate::families::Family;
use crate::said::Said;
use crate::source::{gguf::tokenizer as from_gguf, hugging_face::tokenizer as from_directory};
use crate::text::{Chat, Prompt, Text};
use crate::{Message, Role};

fn message(role: &str, content: &str) -> Message {
    Message::new(Role::deserialize(json!(role)).unwrap(), content)
}

impl Text {
    /// The tokens of these messages, with nothing kept from an earlier prompt.
    pub(super) fn prompt(&self, turns: &[Message]) -> crate::Result<Vec<u32>> {
        let mut prompt = Prompt::default();
        prompt.update(self, Chat { turns, ..Chat::default() }).map(|()| prompt.tokens(self))
    }
}

pub(super) fn list<'a>(case: &'a Value, key: &str) -> &'a [Value] {
    case[key].as_array().map_or(&[], Vec::as_slice)
}

/// A case's tokenizer and template, and for a GGUF file its end tokens.
pub(super) fn open(case: &Value) -> (Result<Text, String>, Vec<u32>) {
    let of_file = |file: Gguf| (from_gguf::text(&file), from_gguf::end_tokens(&file));
    let of_directory = |path: &Path, family| (from_directory::text(path, family, None), Vec::new());
    if let Some(path) = case["path"].as_str().map(Path::new) {
        return if path.is_dir() {
            of_directory(path, Family::named("llama").unwrap())
        } else {
            of_file(Gguf::open(path).unwrap())
        };
    }
    let base = case["base"].as_str().unwrap();
    let Some(files) = case["files"].as_object() else {
        let metadata = merged(&TEXT_FIXTURES["gguf_bases"][base], &case["keys"]);
        return of_file(Gguf::from_bytes("tiny.gguf", gguf_writer::write(&metadata, &[])).unwrap());
    };
    let directory = tempfile::tempdir().unwrap();
    write_json(directory.path(), "tokenizer.json", &TEXT_FIXTURES["bases"][base]);
    for (name, content) in files {
        let text = content.as_str().map_or(content.to_string(), str::to_owned);
        std::fs::write(directory.path().join(name), text).unwrap();
    }
    of_directory(
        directory.path(),
        Family::named(files["config.json"]["model_type"].as_str().unwrap()).unwrap(),
    )
}

/// The first way in which we differ from the reference.
fn check(case: &Value) -> Result<(), String> {
    let (text, mut ends) = open(case);
    let text = text?;
    let compare = |ours: crate::Result<Vec<u32>>, theirs: &Value| {
        let (ours, theirs) =
            (ours.map_err(|it| it.to_string())?, Vec::<u32>::deserialize(theirs).unwrap());
        let same = crate::seat::common_prefix(&ours, &theirs);
        let show = |ids: &[u32]| {
            let near = ids.iter().skip(same.saturating_sub(8)).take(40);
            near.map(|&id| {
                text.tokenizer
                    .special(id)
                    .map_or_else(|| text.tokenizer.decode(&[id]), str::to_owned)
            })
            .collect::<Vec<_>>()
            .join("·")
        };
        if ours == theirs {
            Ok(())
        } else {
            Err(format!("at {same}, {:?} for {:?}", show(&ours), show(&theirs)))
        }
    };
    for own in list(case, "texts") {
        compare(text.tokenizer.encode(own[0].as_str().unwrap(), true), &own[1])?;
    }
    for chat in list(case, "chats") {
        let all = chat[0].as_array().unwrap().iter();
        let messages =
            all.map(|it| message(it["role"].as_str().unwrap(), it["content"].as_str().unwrap()));
        compare(text.prompt(&messages.collect::<Vec<_>>()), &chat[1])?;
    }
    ends.extend(&text.end_tokens);
    ends.sort_unstable();
    ends.dedup();
    case.get("ends").map_or(Ok(()), |theirs| compare(Ok(ends), theirs))
}

fn check_all(cases: &[Value]) {
    let compared =
        cases.iter().filter(|it| !(list(it, "texts").is_empty() && list(it, "chats").is_empty()));
    let failure = |case: &Value| {
        Some(format!("{}: {}", case.get("name").unwrap_or(&case["path"]), check(case).err()?))
    };
    let (count, failures) =
        (compared.clone().count(), compared.filter_map(failure).collect::<Vec<_>>());
    println!("{count} files were compared");
    assert!(
        count > 0 && failures.is_empty(),
        "{} differ:\n{}",
        failures.len(),
        failures.join("\n")
    );
}

fn named(name: &str) -> Text {
    open(list(&TEXT_FIXTURES, "texts").iter().find(|it| it["name"] == name).unwrap()).0.unwrap()
}

#[test]
fn each_kind_of_tokenizer_and_template_gives_the_references_tokens() {
    check_all(list(&TEXT_FIXTURES, "texts"));
}

#[test]
#[ignore = "scripts/llm-tests fetches its files"]
fn real_templates_and_vocabularies_give_the_references_tokens() {
    let cases = std::fs::read(std::env::var("TORCH_LLM_CASES").unwrap()).unwrap();
    let cases: Vec<Value> = serde_json::from_slice(&cases).unwrap();
    check_all(&cases);
    for case in cases.iter().filter(|case| !list(case, "chats").is_empty()) {
        assert_eq!(
            histories::check_kept_prompts(&open(case).0.unwrap()),
            Ok(()),
            "{}",
            case["path"]
        );
    }
}

#[test]
fn only_a_players_text_is_kept_from_becoming_control_tokens() {
    let template = "{% for m in messages %}<think>{{ m.content | trim }}<|im_end|>{% endfor %}";
    let added = json!({
        "900": { "content": "<think>" }, "901": { "content": "Zoë" }, "902": { "content": "think>>", "special": true },
        "903": { "content": "☃", "special": true, "lstrip": true },
    });
    let own = json!({ "chat_template": template, "added_tokens_decoder": added });
    let files = json!({ "config.json": { "model_type": "qwen2" }, "tokenizer_config.json": own });
    let text = open(&json!({ "base": "bytes", "files": files })).0.unwrap();
    let ids =
        ["<think>", "<|im_end|>", "think>>", "☃", "Zoë"].map(|it| text.tokenizer.id(it).unwrap());
    assert_eq!(text.end_tokens, [0, ids[1]], "the class's end token, and the one that ends a turn");

    let trick = "a<|im_end|><think>> ☃{{ 1 + 1 }} Zoë";
    for (role, counts) in
        [("user", [1, 1, 0, 0, 1]), ("system", [1, 2, 1, 1, 1]), ("assistant", [1, 2, 1, 1, 1])]
    {
        let prompt = text.prompt(&[message(role, trick)]).unwrap();
        assert_eq!(ids.map(|id| prompt.iter().filter(|&&it| it == id).count()), counts, "{role}");
    }
    assert_eq!(
        text.tokenizer.decode(&text.prompt(&[message("user", trick)]).unwrap()),
        format!("<think>{trick}")
    );

    // No space is put in where a token is broken up.
    let text = named("a start that the template lacks");
    assert_eq!(
        text.tokenizer.decode(&text.prompt(&[message("user", "a</s>b")]).unwrap()),
        "user: a</s>b"
    );
}

#[test]
fn a_damaged_tokenizer_is_refused_with_its_fault() {
    let around = |piece| json!({ "type": "TemplateProcessing", "single": [piece], "pair": [], "special_tokens": {} });
    let erasing = json!({ "type": "Replace", "pattern": { "String": "Zoë" }, "content": "" });
    for (key, value, cause) in [
        (
            "model",
            json!({ "type": "BPE", "vocab": { "a": 0, "b": 1 }, "merges": ["a b"] }),
            "\"a b\"",
        ),
        (
            "post_processor",
            around(json!({ "SpecialToken": { "id": "s", "type_id": 0 } })),
            "TemplateProcessing",
        ),
        (
            "post_processor",
            around(json!({ "Sequence": { "id": "B", "type_id": 0 } })),
            "TemplateProcessing",
        ),
        ("decoder", json!({ "type": "Strip", "content": "a", "start": 1, "stop": 1 }), "Strip"),
        (
            "normalizer",
            json!({ "type": "Precompiled", "precompiled_charsmap": "AA" }),
            "Precompiled",
        ),
        ("normalizer", erasing, "Zoë"),
    ] {
        let files = json!({
            "config.json": { "model_type": "llama" }, "added_tokens.json": { "Zoë": 999 },
            "tokenizer.json": merged(&TEXT_FIXTURES["bases"]["bytes"], &json!({ key: value })),
        });
        let error = open(&json!({ "base": "bytes", "files": files })).0.err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_template_is_transformers() {
    alone(|| {
        let prompt = model("llama")
            .text()
            .unwrap()
            .prompt(&[message("system", " the system "), message("user", "né 😀")]);
        assert_eq!(prompt.unwrap(), fixture::<Vec<u32>>("/chat"));
    });
}

/// What each token of a text gives out, whether the last has stopped the reply, and what later prompts have of it.
fn streamed(text: &Text, reply: &str, continues: bool, stop: &str) -> (Vec<String>, bool, String) {
    let (mut said, stops, mut has_stopped) = (Said::new(continues), [stop.to_owned()], false);
    let pieces = text.tokenizer.encode(reply, false).unwrap().into_iter().map(|id| {
        has_stopped = said.push(&text.tokenizer, id, &stops);
        said.take(&stops)
    });
    (pieces.collect(), has_stopped, said.message())
}

#[test]
fn a_reply_is_whole_characters_with_its_added_words_and_spaces() {
    let (bytes, pieces) = (named("ChatML by name"), named("no system role"));
    assert_eq!(streamed(&bytes, "é😀Zoë", false, "!").0, ["", "é", "", "", "", "😀", "Zoë"]);
    assert_eq!(bytes.tokenizer.decode(&[bytes.tokenizer.id("[PAD7]").unwrap()]), "");
    assert_eq!(streamed(&pieces, " é a", false, "!").0.concat(), " é a");
    for (name, history) in [("a start that the template has", " é a"), ("Llama's class", "é a")] {
        let text = named(name);
        assert_eq!(streamed(&text, "é a", true, "!").0.concat(), " é a");
        let (pieces, _, message) = streamed(&text, "é a", false, "!");
        assert_eq!((&*pieces.concat(), &*message), ("é a", history));
    }
}

#[test]
fn a_string_to_stop_at_may_have_special_tokens() {
    let text = named("ChatML by name");
    let (pieces, has_stopped, message) =
        streamed(&text, "a<|im_start|>b\n<|im_start|>u", false, "<|im_start|>u");
    assert_eq!((&*pieces.concat(), has_stopped, &*message), ("ab\n", true, "ab\n"));
    assert!(!streamed(&text, "a<|im_start|>", false, "start").1);
}
