//! Small models against `scripts/fixtures/llm.py`. `scripts/llm-tests` compares real files with llama.cpp.

mod adapters;
mod conversations;
mod draws;
mod families;
mod files;
mod gguf;
mod gguf_writer;
mod halves;
mod held;
mod histories;
mod recovery;
mod sampling;
mod texts;
mod village;

use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;
use torch::{Device, DeviceOptions, Tensor};

use crate::{Conversation, Dialogue, Limits, Model, Options, Precision, Reply};

static FIXTURES: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../fixtures.json")).unwrap());

/// From `scripts/fixtures/llm_text.py`.
static TEXT_FIXTURES: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../text-fixtures.json")).unwrap());

fn fixture<T: for<'a> serde::Deserialize<'a>>(pointer: &str) -> T {
    T::deserialize(FIXTURES.pointer(pointer).unwrap()).unwrap()
}

/// Runs a test on a device of its own, where stale memory reads as NaN.
fn alone(test: impl FnOnce()) {
    Device::with_options(DeviceOptions::default().poison(true).fusion(true)).unwrap().with(test);
}

/// As in `scripts/fixtures/common.py`.
fn by_formula(name: &str, shape: &[usize]) -> Tensor {
    let start: usize = name.bytes().map(usize::from).sum();
    let value = |at: usize| {
        (at as u64 * at as u64 * 7919 % 1009) as f32 / 1009.0 - 0.5
            + f32::from(name.contains("norm"))
    };
    torch::tensor(
        &(start..start + shape.iter().product::<usize>()).map(value).collect::<Vec<_>>(),
        shape,
    )
}

fn weights(family: &str) -> Vec<(String, Tensor)> {
    let shapes: std::collections::BTreeMap<String, Vec<usize>> =
        fixture(&format!("/families/{family}/shapes"));
    shapes.into_iter().map(|(name, shape)| (name.clone(), by_formula(&name, &shape))).collect()
}

fn write_json(directory: &Path, file: &str, json: &Value) {
    std::fs::write(directory.join(file), json.to_string()).unwrap();
}

/// One JSON object with the keys of another put in.
fn merged(base: &Value, changes: &Value) -> Value {
    let both = [base, changes].into_iter().flat_map(|it| it.as_object().unwrap().clone());
    Value::Object(both.collect())
}

fn write_weights(directory: &Path, weights: &[(String, Tensor)]) {
    let path = directory.join("model.safetensors");
    torch::safetensors::save(path, weights.iter().map(|(a, b)| (a, b))).unwrap();
}

/// A model as transformers saves it.
fn directory(family: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    write_json(directory.path(), "config.json", &FIXTURES["families"][family]["config"]);
    write_json(directory.path(), "tokenizer.json", &FIXTURES["tokenizer"]);
    write_json(
        directory.path(),
        "tokenizer_config.json",
        &json!({ "chat_template": FIXTURES["template"] }),
    );
    write_weights(directory.path(), &weights(family));
    directory
}

fn model(family: &str) -> Model {
    Options::default().precision(Precision::F32).open(directory(family).path()).unwrap()
}

fn limits(seats: usize) -> Limits {
    Limits::default().seats(seats).context(96).prompt_chunk(16)
}

fn exactly(tokens: usize) -> Reply {
    Reply::greedy().max_tokens(tokens).ignore_end_tokens()
}

fn run(dialogue: &mut Dialogue) {
    while dialogue.is_busy() {
        dialogue.wait().unwrap();
    }
}

fn completing(dialogue: &Dialogue, prompt: &[u32], reply: &Reply) -> Conversation {
    let mut conversation = dialogue.conversation("").unwrap();
    conversation.complete(prompt, reply).unwrap();
    conversation
}

/// Greedy tokens, from a dialogue of its own.
fn greedy(model: &Model, prompt: &[u32], tokens: usize) -> Vec<u32> {
    let mut dialogue = Dialogue::new(model, limits(1)).unwrap();
    let conversation = completing(&dialogue, prompt, &exactly(tokens));
    run(&mut dialogue);
    conversation.tokens()
}

/// How far the worst of a reply's tokens is behind the best score with no cache, as a share of the largest score.
fn behind(model: &Model, prompt: &[u32], said: &[u32]) -> f32 {
    let scores =
        model.logits(&[prompt, said].concat()).unwrap().narrow(0, prompt.len() - 1, said.len());
    let drawn = scores.gather(1, torch::tensor(said, [said.len(), 1]).to_dtype(torch::DType::I32));
    ((scores.max_dim(1, true) - drawn).max() / scores.abs().max()).item()
}

#[track_caller]
fn assert_fails<T>(outcome: crate::Result<T>, parts: &[&str]) {
    let message = outcome.err().expect("an error").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

#[test]
fn each_familys_greedy_tokens_are_transformers() {
    alone(|| {
        for family in ["llama", "qwen2", "qwen3"] {
            let mut dialogue = Dialogue::new(&model(family), limits(3)).unwrap();
            let prompts: Vec<Vec<u32>> = fixture("/prompts");
            let all: Vec<_> =
                prompts.iter().map(|prompt| completing(&dialogue, prompt, &exactly(32))).collect();
            run(&mut dialogue);
            let expected: Vec<Vec<u32>> = fixture(&format!("/families/{family}/replies"));
            assert_eq!(
                all.iter().map(Conversation::tokens).collect::<Vec<_>>(),
                expected,
                "{family}"
            );
        }
    });
}
