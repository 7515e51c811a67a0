//! The model against Hugging Face transformers. `scripts/fixtures/gpt2.py` makes the expected values.

#[path = "../../tests/suite/formula.rs"]
mod formula;

use serde_json::Value;
use torch::{DType, Device, DeviceOptions};

use self::formula::by_formula;
use super::*;
use crate::matrix::Precision;

const F32: Precision = Precision::Float(DType::F32);

fn fixtures() -> Value {
    serde_json::from_str(include_str!("../../tests/fixtures/gpt2.json")).unwrap()
}

fn tokens(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn tiny(precision: Precision) -> Gpt2 {
    let config =
        Config { vocabulary: 101, positions: 64, width: 32, layers: 2, heads: 4, ..Config::SMALL };
    let source = |name: &str, shape: &[usize]| {
        Ok(by_formula(name, shape) * if name.ends_with("bias") { 0.1 } else { 2.0 })
    };
    Gpt2::load(config, precision, &source).unwrap()
}

/// Generates as many tokens as `expected` has, and checks that decoding is steady from the third on.
fn check_decoding(model: &Gpt2, prompt: &[u32], expected: &[u32]) {
    let mut cache = model.cache(prompt.len() + expected.len());
    let (actual, marks): (Vec<_>, Vec<_>) = generate(model, &mut cache, prompt, 0.0)
        .take(expected.len())
        .map(|token| (token.unwrap(), Mark::now()))
        .unzip();
    assert_eq!(actual, expected);
    let steady = |mark: &Mark| {
        (mark.counters.pipelines_compiled, mark.memory.device_allocs, mark.memory.active_bytes)
    };
    marks[2..].iter().for_each(|mark| assert_eq!(steady(mark), steady(&marks[1])));
}

#[test]
fn a_tiny_model_matches_transformers() {
    let fixture = &fixtures()["tiny"];
    let (prompt, logits) = (tokens(&fixture["prompt"]), fixture["logits"].as_array().unwrap());
    // The last device binds less than the embedding.
    for options in [
        DeviceOptions::default(),
        DeviceOptions::default().portable(true),
        DeviceOptions::default().binding_limit(8192),
    ] {
        Device::with_options(options.poison(true)).unwrap().with(|| {
            let model = tiny(F32);
            let actual = model.logits(&prompt, &mut model.cache(32)).to_vec::<f64>();
            assert_eq!(actual.len(), logits.len());
            actual.iter().zip(logits).for_each(|(actual, expected)| {
                assert!((actual - expected.as_f64().unwrap()).abs() < 1e-4)
            });
            check_decoding(&model, &prompt, &tokens(&fixture["tokens"]));
        });
    }
}

#[test]
fn smaller_weights_stay_near_transformers() {
    let fixture = &fixtures()["tiny"];
    let expected: Vec<f64> = serde_json::from_value(fixture["logits"].clone()).unwrap();
    let length = |values: &[f64]| values.iter().map(|value| value * value).sum::<f64>().sqrt();
    for (name, tolerance) in [("f16", 0.01), ("int8", 0.05), ("int4", 0.4)] {
        let model = tiny(name.parse().unwrap());
        let actual =
            model.logits(&tokens(&fixture["prompt"]), &mut model.cache(32)).to_vec::<f64>();
        let errors: Vec<_> = actual.iter().zip(&expected).map(|(a, b)| a - b).collect();
        let error = length(&errors) / length(&expected);
        assert!(error < tolerance, "{name} is off by {error}");
    }
}

#[test]
fn perplexity_follows_from_the_scores_of_transformers() {
    let (model, fixture) = (tiny(F32), &fixtures()["tiny"]);
    let logits: Vec<f64> = serde_json::from_value(fixture["logits"].clone()).unwrap();
    let surprise = |tokens: &[u32]| {
        model.perplexity(tokens).unwrap().item::<f64>().ln() * (tokens.len() - 1) as f64
    };
    let prompt = tokens(&fixture["prompt"]);
    let of_last = surprise(&[&prompt[..], &[7]].concat()) - surprise(&prompt);
    let expected = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln() - logits[7];
    assert!((of_last - expected).abs() < 1e-3, "{of_last}, not {expected}");
}

#[test]
fn a_setting_that_would_change_the_result_is_refused_by_name() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |setting: &str| {
        let sizes = r#""vocab_size": 9, "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 2"#;
        std::fs::write(&file, format!("\u{feff}{{{sizes}, {setting}}}\r\n")).unwrap();
        weights::read_config(file.path())
    };
    assert_eq!(
        read(r#""layer_norm_epsilon": 0.5, "scale_attn_weights": true"#).unwrap().epsilon,
        0.5
    );
    for (key, value) in [
        ("scale_attn_weights", "false"),
        ("scale_attn_by_inverse_layer_idx", "true"),
        ("tie_word_embeddings", "false"),
        ("layer_norm_epsilon", r#""0.5""#),
    ] {
        let error = read(&format!("{key:?}: {value}")).unwrap_err().to_string();
        assert!(error.contains(key), "{error}");
    }
}

#[test]
#[ignore = "fetches the 548 MB model; .ci/run runs it"]
fn the_published_model_matches_transformers_within_a_128_mib_binding_limit() {
    let directory = torch_hub::fetch(REPOSITORY, &FILES).unwrap();
    let tokenizer = Tokenizer::from_file(directory.join("tokenizer.json")).unwrap();
    Device::with_options(DeviceOptions::default().binding_limit(128 << 20)).unwrap().with(|| {
        let model = weights::from_directory(&directory, F32).unwrap();
        for case in fixtures()["published"].as_array().unwrap() {
            let prompt = tokenizer.encode(case["prompt"].as_str().unwrap(), false).unwrap();
            check_decoding(&model, prompt.get_ids(), &tokens(&case["tokens"]));
        }
    });
}
