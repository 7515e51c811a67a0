//! GGUF files: their settings and tensors against llama.cpp, and those that are refused.

use std::collections::BTreeMap;

use super::gguf_writer::write;
use super::*;

fn open(metadata: &Value, tensors: &[(String, Tensor)]) -> crate::Result<Model> {
    let options = Options::default().precision(Precision::F32);
    options.start_from_bytes("tiny.gguf", write(metadata, tensors))?.finish()
}

fn tensors(shapes: &Value) -> Vec<(String, Tensor)> {
    let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_value(shapes.clone()).unwrap();
    shapes.into_iter().map(|(name, shape)| (name.clone(), by_formula(&name, &shape))).collect()
}

/// Those with a bias for the keys alone have neighbouring matrices that cannot be one product.
#[test]
fn each_setting_and_bias_gives_llama_cpps_tokens() {
    alone(|| {
        for case in TEXT_FIXTURES["networks"].as_array().unwrap() {
            let model = open(&case["keys"], &tensors(&case["shapes"])).unwrap();
            let said = greedy(&model, &(100..140).collect::<Vec<_>>(), 12);
            assert_eq!(json!(said), case["reply"], "{}", case["keys"]);
        }
    });
}

#[test]
fn what_would_be_ignored_is_refused_by_name() {
    alone(|| {
        let case = &TEXT_FIXTURES["networks"][0];
        let plain = tensors(&case["shapes"]);
        for (key, value) in [
            ("llama.rope.dimension_count", json!(4)),
            ("llama.attention.value_length", json!(16)),
            ("llama.attention.causal", json!(false)),
            ("llama.attention.head_count_kv", json!([2, 4])),
            ("llama.attention.layer_norm_rms_epsilon", json!(null)),
            ("llama.rope.freq_base", json!("500000")),
            ("llama.final_logit_softcapping", json!(30.0)),
        ] {
            assert_fails(open(&merged(&case["keys"], &json!({ key: value })), &plain), &[key]);
        }
        for (name, shape) in
            [("blk.0.ffn_up.scale", 1), ("output.bias", 200), ("blk.0.attn_q_norm.weight", 8)]
        {
            assert_fails(
                open(&case["keys"], &tensors(&merged(&case["shapes"], &json!({ name: [shape] })))),
                &[name],
            );
        }
        open(
            &merged(&case["keys"], &json!({ "general.name": "a", "quantize.imatrix.file": "b" })),
            &plain,
        )
        .unwrap();
    });
}

/// The Llama as llama.cpp's converter writes it, with no tokenizer.
pub(super) fn converted_llama() -> Model {
    const PARTS: &str = "token_embd output_norm attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up ffn_down";
    let renamed = |(name, weight): (String, Tensor)| {
        let is_it =
            |part: &&str| name.contains(&format!(".{}.", crate::source::hugging_face::name(part)));
        let part = PARTS.split(' ').find(is_it).unwrap_or("output");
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
    let divisors = torch::tensor(&[1.0, 1.0 / (kept + (1.0 - kept) / 8.0), 8.0, 8.0], [4]);
    tensors.push(("rope_freqs.weight".into(), divisors));
    let own = json!({
        "llama.block_count": 2, "llama.rope.freq_base": 500, "llama.attention.layer_norm_rms_epsilon": 1e-6,
    });
    open(&merged(&TEXT_FIXTURES["networks"][0]["keys"], &own), &tensors).unwrap()
}

#[test]
fn a_converted_file_gives_transformers_scores_and_needs_no_tokenizer_for_ids() {
    alone(|| {
        let model = converted_llama();
        assert!(files::error(&model, "llama") < 1e-5);
        assert_fails(model.encode("hello"), &["tiny.gguf", "no tokenizer"]);
    });
}
