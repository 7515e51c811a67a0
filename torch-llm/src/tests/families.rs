//! The later families against transformers and llama.cpp, from `scripts/fixtures/llm_families.py`.

use serde::Deserialize;

use super::*;

pub(super) static CASES: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../family-fixtures.json")).unwrap());

fn families() -> impl Iterator<Item = (&'static String, &'static Value)> {
    CASES["families"].as_object().unwrap().iter()
}

/// The tensors of a case, each made from its name.
pub(super) fn tensors(case: &Value) -> Vec<(String, Tensor)> {
    let tensor = |name: &str, shape: &[usize]| match by_formula(name, shape) {
        divisors if name.contains("rope") => (name.to_owned(), divisors + 1.0),
        other => (name.to_owned(), other),
    };
    let all = Vec::<(Vec<usize>, String)>::deserialize(&case["shapes"]).unwrap();
    all.iter().flat_map(|(shape, names)| names.split(' ').map(|it| tensor(it, shape))).collect()
}

fn saved(case: &Value, config: &Value) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    write_json(directory.path(), "config.json", config);
    write_weights(directory.path(), &tensors(case));
    directory
}

/// A family's model, with its settings as they are published (0) or as transformers saves them (1).
pub(super) fn open(family: &str, form: usize, precision: Precision) -> Model {
    let case = &CASES["families"][family];
    let directory = saved(case, &case["configs"][form]);
    Options::default().precision(precision).open(directory.path()).unwrap()
}

/// The short prompt and the long one.
pub(super) fn prompts() -> Vec<Vec<u32>> {
    Deserialize::deserialize(&CASES["prompts"]).unwrap()
}

/// Each prompt with its greedy tokens.
pub(super) fn replies(case: &Value) -> Vec<(Vec<u32>, Vec<u32>)> {
    Deserialize::deserialize(&case["replies"]).unwrap()
}

/// Holds the first scores after the last token to a share of the largest.
#[track_caller]
pub(super) fn assert_near(what: &str, scores: crate::Result<Tensor>, expected: &Value, share: f64) {
    let expected = Vec::<f64>::deserialize(expected).unwrap();
    let actual = &scores.unwrap().select(0, -1).to_vec::<f64>()[..expected.len()];
    let allowed = share * expected.iter().fold(0.0, |most, it| it.abs().max(most));
    let is_near = actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < allowed);
    assert!(is_near, "{what}: {actual:?} for {expected:?}");
}

/// The windows are 8 or 16 tokens long, and the chunks 16.
#[test]
fn greedy_tokens_are_transformers_past_the_window() {
    alone(|| {
        for (name, case) in families() {
            let mut dialogue = Dialogue::new(&open(name, 0, Precision::F32), limits(2)).unwrap();
            let (prompts, expected): (Vec<_>, Vec<_>) = replies(case).into_iter().unzip();
            let all: Vec<_> =
                prompts.iter().map(|prompt| completing(&dialogue, prompt, &exactly(20))).collect();
            run(&mut dialogue);
            assert_eq!(
                all.iter().map(Conversation::tokens).collect::<Vec<_>>(),
                expected,
                "{name}"
            );
        }
    });
}

#[test]
fn scores_are_transformers_from_a_directory_and_llama_cpps_from_a_gguf_file() {
    alone(|| {
        let prompts = prompts();
        for (name, case) in families() {
            assert_near(
                name,
                open(name, 1, Precision::F32).logits(&prompts[1]),
                &case["logits"][1],
                1e-4,
            );
            let own = &case["gguf"];
            let file = gguf_writer::write(&own["keys"], &tensors(own));
            let options = Options::default().precision(Precision::F32);
            let model = options.start_from_bytes(name, file).unwrap().finish().unwrap();
            // llama.cpp looks GELU up in a table of halves.
            let share = if name == "gemma3_text" { 5e-3 } else { 1e-4 };
            assert_near(&format!("{name}.gguf"), model.logits(&prompts[1]), &own["logits"], share);
        }
        // Only here do LongRoPE's factors for short contexts count.
        let short = open("phi3", 0, Precision::F32).logits(&prompts[0]);
        assert_near("a short context", short, &CASES["families"]["phi3"]["logits"][0], 1e-4);
    });
}

/// The second seat copies the first one's rows, and the first goes back into its own.
#[test]
fn a_convolution_goes_on_from_any_position_of_its_cache() {
    alone(|| {
        let (prompt, expected) = replies(&CASES["families"]["lfm2"]).remove(1);
        let mut dialogue = Dialogue::new(&open("lfm2", 0, Precision::F32), limits(2)).unwrap();
        let mut first = completing(&dialogue, &[&prompt[..39], &[9; 6]].concat(), &exactly(3));
        run(&mut dialogue);
        let second = completing(&dialogue, &prompt, &exactly(8));
        run(&mut dialogue);
        first.complete(&prompt, &exactly(8)).unwrap();
        run(&mut dialogue);
        assert_eq!([first.tokens(), second.tokens()], [&expected[..8]; 2]);
    });
}

#[test]
fn a_setting_that_a_family_does_not_implement_is_named() {
    let sliding = json!({ "sliding_attention": { "rope_type": "linear", "factor": 2 } });
    let short = json!({ "type": "longrope", "short_factor": [1], "long_factor": [1] });
    alone(|| {
        for (family, key, value, parts) in [
            ("gemma3_text", "final_logit_softcapping", json!(30), &["final_logit_softcapping"][..]),
            ("gemma3_text", "use_bidirectional_attention", json!(true), &["bidirectional"]),
            ("gemma3_text", "rope_parameters", sliding, &["sliding_attention", "linear"]),
            ("gemma3_text", "hidden_activation", json!("silu"), &["hidden_activation"]),
            ("gemma3_text", "layer_types", json!(["sliding_attention"]), &["1 entries for 6"]),
            ("mistral", "sliding_window", json!(0), &["sliding_window"]),
            ("phi3", "rope_scaling", short, &["1 factors for 3 pairs"]),
            ("phi3", "partial_rotary_factor", json!(2), &["turn 16 elements of 8"]),
            ("smollm3", "no_rope_layers", json!([1]), &["no_rope_layers", "4 layers"]),
            ("lfm2", "conv_bias", json!(true), &["conv_bias"]),
            ("lfm2", "conv_L_cache", json!(4), &["conv_L_cache is 4", "3"]),
            ("lfm2", "layer_types", json!(vec!["conv"; 3]), &["no layer", "attention"]),
        ] {
            let case = &CASES["families"][family];
            let directory = saved(case, &merged(&case["configs"][0], &json!({ key: value })));
            assert_fails(Options::default().start(directory.path()), parts);
        }
    });
}
