//! Small models against `scripts/fixtures/llm.py`. `scripts/llm-tests` compares real files with llama.cpp.

mod conversations;
mod draws;
mod files;
mod sampling;

use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;
use torch::{Device, DeviceOptions, Tensor};

use crate::{Conversation, Dialogue, Limits, Model, Options, Precision, Reply};

static FIXTURES: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../fixtures.json")).unwrap());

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
    torch::safetensors::save(
        directory.path().join("model.safetensors"),
        weights(family).iter().map(|(a, b)| (a, b)),
    )
    .unwrap();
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
