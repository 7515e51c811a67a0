//! A language model with one of its files changed is opened or refused, and so is a text for its tokenizer.
//!
//! An input's first byte picks the file. The rest is a template, or JSON whose keys replace the file's.

#![no_main]

#[path = "../../torch-llm/src/tests/gguf_writer.rs"]
mod gguf_writer;

use std::path::PathBuf;
use std::sync::LazyLock;

use serde_json::{Value, json};
use torch::Tensor;
use torch_fuzz::file;
use torch_llm::{Error, Loading, Options};

const FILES: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];

static MODELS: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../torch-llm/fixtures.json")).unwrap());
static TEXTS: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../torch-llm/text-fixtures.json")).unwrap()
});
static TENSORS: LazyLock<Vec<(String, Tensor)>> =
    LazyLock::new(|| zeros(&TEXTS["networks"][0]["shapes"]));
static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let (path, weights) =
        (file("model.safetensors", ""), zeros(&MODELS["families"]["llama"]["shapes"]));
    torch::safetensors::save(&path, weights.iter().map(|(name, it)| (name, it))).unwrap();
    path.parent().unwrap().to_owned()
});

fn zeros(shapes: &Value) -> Vec<(String, Tensor)> {
    let sizes = |shape: &Value| serde_json::from_value::<Vec<usize>>(shape.clone()).unwrap();
    shapes
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, it)| (name.clone(), torch::zeros(&sizes(it)[..])))
        .collect()
}

fn merged(all: &[&Value]) -> Value {
    Value::Object(all.iter().filter_map(|it| it.as_object().cloned()).flatten().collect())
}

fn start(which: usize, bytes: &[u8]) -> torch_llm::Result<Loading> {
    let changes = serde_json::from_slice::<Value>(bytes);
    if which == FILES.len() {
        let keys = [
            &TEXTS["networks"][0]["keys"],
            &TEXTS["gguf_bases"]["bytes"],
            &changes.unwrap_or_default(),
        ];
        return Options::default()
            .start_from_bytes("input", gguf_writer::write(&merged(&keys), &TENSORS));
    }
    for (at, name) in FILES.into_iter().enumerate() {
        let base = match name {
            "config.json" => &MODELS["families"]["llama"]["config"],
            "tokenizer.json" => &MODELS["tokenizer"],
            _ => &json!({}),
        };
        match &changes {
            _ if at != which => file(name, base.to_string()),
            Ok(changes) => file(name, merged(&[base, changes]).to_string()),
            Err(_) => file(name, bytes),
        };
    }
    Options::default().start(&*DIRECTORY)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((first, rest)) = bytes.split_first() else { return };
    let which = usize::from(first % 8);
    // Loading the weights is most of the time, and only a tokenizer that may have changed is worth it.
    let tokenizes = which > 1 && serde_json::from_slice::<Value>(rest).is_ok();
    if which == FILES.len() && !tokenizes {
        return;
    }
    let outcome = start(which, rest).and_then(|loading| {
        if !tokenizes {
            return Ok(());
        }
        let model = loading.finish()?;
        model.decode(&[model.encode(" ab é<s>")?, (0..300).collect()].concat()).map(drop)
    });
    if let Err(Error::Torch(error)) = outcome {
        torch_fuzz::accepted::<()>(Err(error));
    }
});
