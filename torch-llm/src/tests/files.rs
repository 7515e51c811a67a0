//! Precisions, GGUF files, and files that are wrong.

use torch::Quantization;

use super::*;

/// The largest error of the scores after the second prompt, as a share of the largest score.
fn error(model: &Model, family: &str) -> f64 {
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

/// The Llama as llama.cpp's converter writes it, with no tokenizer.
fn gguf() -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let parts = [
        "token_embd",
        "output_norm",
        "output",
        "attn_norm",
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_output",
        "ffn_norm",
        "ffn_gate",
        "ffn_up",
        "ffn_down",
    ];
    let renamed = |(name, weight): (String, Tensor)| {
        let part = parts
            .into_iter()
            .find(|part| name.contains(crate::source::hugging_face::name(part)))
            .unwrap();
        let layer = name
            .strip_prefix("model.layers.")
            .map_or(String::new(), |rest| format!("blk.{}", &rest[..2]));
        let paired = || weight.reshape([-1, 2, 4, 32]).transpose(1, 2).reshape(weight.shape());
        (
            format!("{layer}{part}.weight"),
            if ["attn_q", "attn_k"].contains(&part) { paired() } else { weight },
        )
    };
    let mut tensors: Vec<_> = weights("llama").into_iter().map(renamed).collect();
    // What Llama 3's scaling divides the four frequencies by: the second turns 2.154 times in 64 positions.
    let kept = (64.0 * 500f64.powf(-0.25) / std::f64::consts::TAU - 1.0) / 3.0;
    tensors.push((
        "rope_freqs.weight".into(),
        torch::tensor(&[1.0, 1.0 / (kept + (1.0 - kept) / 8.0), 8.0, 8.0], [4]),
    ));

    let numbers = [
        ("block_count", 2_u32),
        ("attention.head_count", 4),
        ("attention.head_count_kv", 2),
        ("context_length", 99),
        ("rope.freq_base", 500),
    ];
    let mut file =
        [&b"GGUF\x03\0\0\0"[..], &(tensors.len() as u64).to_le_bytes(), &6_u64.to_le_bytes()]
            .concat();
    file.extend([text("general.architecture"), 8_u32.to_le_bytes().into(), text("llama")].concat());
    for (key, number) in numbers {
        file.extend(
            [text(&format!("llama.{key}")), [4, number].map(u32::to_le_bytes).concat()].concat(),
        );
    }
    let mut data = Vec::new();
    for (name, weight) in tensors {
        file.extend(text(&name).into_iter().chain((weight.dim() as u32).to_le_bytes()));
        file.extend(weight.shape().iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        file.extend([0; 4].into_iter().chain((data.len() as u64).to_le_bytes()));
        data.extend(weight.to_vec().into_iter().flat_map(f32::to_le_bytes));
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

#[test]
fn a_gguf_file_gives_the_same_scores_and_needs_no_tokenizer_for_ids() {
    alone(|| {
        let options = Options::default().precision(Precision::F32);
        let model = options.start_from_bytes("tiny.gguf", gguf()).unwrap().finish().unwrap();
        assert!(error(&model, "llama") < 1e-5);
        assert_fails(model.encode("hello"), &["tiny.gguf", "no tokenizer"]);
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
            ("rope_parameters", json!({ "rope_type": "yarn" }), &["\"yarn\""]),
            ("hidden_act", json!("gelu"), &["hidden_act", "gelu"]),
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

/// As in a file that has its matrices in several formats. A bias of zeros changes no score.
#[test]
fn neighbouring_matrices_that_cannot_be_one_product_give_the_same_tokens() {
    alone(|| {
        for family in ["llama", "qwen3"] {
            let (directory, mut all) = (directory(family), weights(family));
            let biases = all.iter().filter_map(|(name, matrix)| {
                let part = name
                    .strip_suffix(".weight")
                    .filter(|it| it.ends_with("k_proj") || it.ends_with("up_proj"))?;
                Some((format!("{part}.bias"), torch::zeros([matrix.size(0)])))
            });
            all.extend(biases.collect::<Vec<_>>());
            let path = directory.path().join("model.safetensors");
            torch::safetensors::save(path, all.iter().map(|(a, b)| (a, b))).unwrap();

            let model =
                Options::default().precision(Precision::F32).open(directory.path()).unwrap();
            let mut dialogue = Dialogue::new(&model, limits(1)).unwrap();
            let conversation =
                completing(&dialogue, &fixture::<Vec<u32>>("/prompts/0"), &exactly(32));
            run(&mut dialogue);
            assert_eq!(
                conversation.tokens(),
                fixture::<Vec<u32>>(&format!("/families/{family}/replies/0"))
            );
        }
    });
}
