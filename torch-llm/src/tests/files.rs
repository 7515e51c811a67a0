//! Precisions, and directories as they are saved, rightly or not.

use torch::Quantization;

use super::*;

/// The largest error of the scores after the second prompt, as a share of the largest score.
pub(super) fn error(model: &Model, family: &str) -> f64 {
    let expected: Vec<f64> = fixture(&format!("/families/{family}/logits"));
    let actual =
        model.logits(&fixture::<Vec<u32>>("/prompts/1")).unwrap().select(0, -1).to_vec::<f64>();
    let largest =
        |all: &mut dyn Iterator<Item = f64>| all.map(f64::abs).max_by(f64::total_cmp).unwrap();
    largest(&mut actual.iter().zip(&expected).map(|(a, b)| a - b))
        / largest(&mut expected.iter().copied())
}

#[test]
fn each_precision_is_near_transformers_and_loads_over_frames() {
    alone(|| {
        let directory = directory("qwen3");
        for (precision, allowed) in [
            (Precision::F32, 1e-5),
            (Precision::F16, 1e-2),
            (Precision::Quantized(Quantization::Int8), 0.1),
        ] {
            let mut loading =
                Options::default().precision(precision).start(directory.path()).unwrap();
            let frames = (1..).find(|_| loading.advance(16_000).unwrap()).unwrap();
            assert!((9..14).contains(&frames) && loading.progress() == 1.0, "{frames}");
            let error = error(&loading.finish().unwrap(), "qwen3");
            assert!(error < allowed, "{precision:?} is off by {error}");
        }
    });
}

#[test]
fn a_model_that_does_not_fit_says_why_before_any_weight_is_loaded() {
    alone(|| {
        let directory = directory("qwen2");
        for (key, value, parts) in [
            ("model_type", json!("gemma"), &["\"gemma\"", "qwen3"][..]),
            ("num_hidden_layers", json!(3), &["lacks the tensor", "model.layers.2."]),
            ("num_hidden_layers", json!(1_u64 << 40), &["limit of 1 to 1024"]),
            ("num_key_value_heads", json!(3), &["4 heads cannot share 3"]),
            ("num_key_value_heads", json!(4), &["k_proj", "[16, 32]", "[32, 32]"]),
            ("rope_parameters", json!({ "rope_type": "dynamic" }), &["\"dynamic\""]),
            ("hidden_act", json!("gelu"), &["hidden_act", "gelu"]),
            ("num_hidden_layers", json!(1), &["model.layers.1.", "no place"]),
            ("num_hidden_layers", json!(2.5), &["num_hidden_layers", "2.5"]),
            ("hidden_size", json!(64), &["hidden_size is 64", "32"]),
            ("rope_theta", json!("500000.0"), &["rope_theta", "string"]),
            ("rope_parameters", json!({ "rope_type": "linear", "factor": 0 }), &["factor", "is 0"]),
            (
                "rope_parameters",
                json!({ "mrope_section": [2, 1, 1] }),
                &["rope_parameters", "mrope_section"],
            ),
            ("partial_rotary_factor", json!(0.5), &["partial_rotary_factor"]),
            ("is_causal", json!(false), &["is_causal"]),
            ("layer_types", json!(["sliding_attention"]), &["sliding_attention"]),
            ("logit_scale", json!(0.5), &["config.json", "logit_scale"]),
            ("no_repeat_ngram_size", json!(3), &["no_repeat_ngram_size"]),
            (
                "quantization_config",
                json!({ "quant_method": "awq" }),
                &["quantization_config", "awq"],
            ),
            ("tie_word_embeddings", json!(false), &["lacks", "lm_head.weight"]),
            ("model_type", json!("llama"), &["k_proj.bias", "no place"]),
        ] {
            let mut config = FIXTURES["families"]["qwen2"]["config"].clone();
            config[key] = value;
            write_json(directory.path(), "config.json", &config);
            assert_fails(Options::default().start(directory.path()), parts);
        }
        assert_fails(
            Model::open(directory.path().join("model.safetensors")),
            &["it is a safetensors file"],
        );
        assert_eq!(torch::memory_stats().active_bytes, 0);
    });
}

#[test]
fn a_file_beside_the_weights_that_cannot_be_honoured_is_named() {
    alone(|| {
        let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n";
        for (file, content, cause) in [
            ("adapter_model.safetensors", &b""[..], "merge"),
            (
                "generation_config.json",
                br#"{ "begin_suppress_tokens": [3] }"#,
                "begin_suppress_tokens",
            ),
            ("generation_config.json", br#"{ "sequence_bias": [[[3], 1.0]] }"#, "sequence_bias"),
            ("config.json", b"\xff\xfe{\0}\0", "UTF-8"),
            ("tokenizer.json", pointer.as_bytes(), "git lfs pull"),
            (
                "tokenizer_config.json",
                br#"{ "split_special_tokens": true }"#,
                "split_special_tokens",
            ),
        ] {
            let directory = directory("qwen2");
            std::fs::write(directory.path().join(file), content).unwrap();
            assert_fails(
                Model::open(directory.path()).and_then(|it| it.encode("a")),
                &[file, cause],
            );
        }
    });
}

#[test]
fn each_way_to_save_one_model_gives_its_scores() {
    type Rename = fn(&str) -> String;
    let (same, bare, as_output): (Rename, Rename, Rename) = (
        str::to_owned,
        |name| name.replace("model.", ""),
        |name| name.replace("model.embed_tokens", "lm_head"),
    );
    let scaling = &FIXTURES["families"]["llama"]["config"]["rope_parameters"];
    let noted = json!({ "num_hidden_layers": 2.0, "unsloth_version": "1", "num_beams": 1, "anything": null });
    alone(|| {
        for (family, rename, changes) in [
            ("qwen2", bare, noted),
            (
                "qwen2",
                as_output,
                json!({ "use_sliding_window": true, "sliding_window": 4, "layer_types": null }),
            ),
            (
                "llama",
                same,
                json!({ "rope_scaling": scaling, "rope_parameters": { "rope_type": "default" } }),
            ),
        ] {
            let (directory, config) = (directory(family), &FIXTURES["families"][family]["config"]);
            let mut all: Vec<_> =
                weights(family).into_iter().map(|(name, it)| (rename(&name), it)).collect();
            all.push((rename("model.layers.0.self_attn.rotary_emb.inv_freq"), torch::ones([4])));
            write_weights(directory.path(), &all);
            write_json(directory.path(), "config.json", &merged(config, &changes));
            let model =
                Options::default().precision(Precision::F32).open(directory.path()).unwrap();
            assert!(error(&model, family) < 1e-5, "{changes}");
        }
    });
}

#[test]
fn a_suppressed_token_gives_way_to_the_next_best() {
    alone(|| {
        let (directory, scores) =
            (directory("llama"), fixture::<Vec<f64>>("/families/llama/logits"));
        let mut best: Vec<u32> = (0..scores.len() as u32).collect();
        best.sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
        let settings =
            json!({ "suppress_tokens": [best[0], 999], "bad_words_ids": [[best[1]]], "top_k": 20 });
        write_json(directory.path(), "generation_config.json", &settings);
        let model = Options::default().precision(Precision::F32).open(directory.path()).unwrap();
        assert_eq!(greedy(&model, &fixture::<Vec<u32>>("/prompts/1"), 1), [best[2]]);
    });
}
