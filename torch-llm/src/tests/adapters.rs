//! LoRA adapters against PEFT, from `scripts/fixtures/llm_families.py`.

use torch::{DType, escape, try_scope};

use super::families::{CASES, assert_near, open, prompts, replies, tensors};
use super::*;
use crate::Adapter;
use crate::arithmetic::InF32;
use crate::caches::Caches;

fn saved(config: &Value, tensors: &[(String, Tensor)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    write_json(directory.path(), "adapter_config.json", config);
    let path = directory.path().join("adapter_model.safetensors");
    torch::safetensors::save(path, tensors.iter().map(|(a, b)| (a, b))).unwrap();
    directory
}

fn adapter(name: &str) -> (&str, Adapter) {
    let case = &CASES["adapters"][name];
    let directory = saved(&case["config"], &tensors(case));
    let weights = std::fs::read(directory.path().join("adapter_model.safetensors")).unwrap();
    (name, Adapter::from_bytes(name, &case["config"].to_string(), weights).unwrap())
}

/// The Llama, with the adapters `narrow` and `wide`.
pub(super) fn adapted_llama() -> Model {
    model("llama").with_adapters(["narrow", "wide"].map(adapter)).unwrap()
}

/// The long prompt, and PEFT's greedy tokens after it with one of the Llama's adapters.
pub(super) fn adapted_reply(name: &str) -> (Vec<u32>, Vec<u32>) {
    replies(&CASES["adapters"][name]).remove(0)
}

#[test]
fn scores_are_pefts_whatever_order_the_models_rows_are_in() {
    alone(|| {
        let with = |model: Model, name| model.with_adapters([adapter(name)]).unwrap();
        let (llama, long) = (adapted_llama(), prompts().remove(1));
        for (model, name) in [
            (llama.clone(), "narrow"),
            (llama.clone(), "wide"),
            (with(gguf::converted_llama(), "wide"), "wide"),
            (with(open("phi3", 0, Precision::F32), "joined"), "joined"),
            (with(open("lfm2", 0, Precision::F32), "convolved"), "convolved"),
        ] {
            let expected = &CASES["adapters"][name]["logits"][1];
            assert_near(name, model.adapted_logits(name, &long), expected, 1e-4);
        }
        assert!(files::error(&llama, "llama") < 1e-5);
    });
}

#[test]
fn each_seat_of_a_step_has_its_own_adapter_or_none() {
    alone(|| {
        let model = adapted_llama();
        let caches = Caches::new(&model, 3, 64, InF32::Everything).unwrap();
        let ((prompt, wide), (_, narrow)) = (adapted_reply("wide"), adapted_reply("narrow"));
        let (last, mut compiled) = (prompt.len() - 1, Vec::new());
        let adapters = [Some("wide"), None, Some("narrow")].map(|it| model.adapter(it?).ok());
        for (seat, adapter) in adapters.into_iter().enumerate() {
            let prefill = try_scope!({
                let tokens = torch::tensor(&prompt[..last], [last]).to_dtype(DType::I32);
                let forward = caches.chunk(tokens.scope(), seat, &(0..last), last).adapted(adapter);
                let _ = forward.through(0..2, forward.embedded(tokens));
            });
            prefill.unwrap();
            compiled.push(torch::counters().pipelines_compiled);
        }
        assert_eq!(compiled[1], compiled[2], "all adapters share their kernels");

        let (mut tokens, numbers) =
            (vec![prompt[last]; 3], adapters.map(|it| it.map_or(-1, |it| it as i32)));
        let plain: Vec<u32> = fixture("/families/llama/replies/2");
        for at in 0..10 {
            let step = try_scope!({
                let forward = caches.step(torch::tensor(&[(last + at) as i32; 3], [3]), 64);
                let forward = forward.adapted_each(torch::tensor(&numbers, [3]));
                let x = forward.embedded(torch::tensor(&tokens, [3]).to_dtype(DType::I32));
                escape!(forward.logits(forward.through(0..2, x)).argmax(1, false))
            });
            tokens = step.unwrap().to_dtype(DType::U32).to_vec();
            assert_eq!(tokens, [wide[at], plain[at], narrow[at]], "token {at}");
        }
    });
}

#[test]
fn an_adapter_that_cannot_be_honoured_is_refused_by_name_and_uploads_nothing() {
    const QUERIES: &str = "base_model.model.model.layers.0.self_attn.q_proj";
    alone(|| {
        let (model, case) = (model("llama"), &CASES["adapters"]["narrow"]);
        let attempt = |config: &Value, tensors: &[(String, Tensor)]| {
            let directory = saved(config, tensors);
            let before = torch::memory_stats().active_bytes;
            let outcome =
                Adapter::open(directory.path()).and_then(|it| model.with_adapters([("a", it)]));
            assert!(torch::memory_stats().active_bytes <= before);
            outcome
        };
        let all = tensors(case);
        for (key, value) in [
            ("peft_type", json!("IA3")),
            ("use_dora", json!(true)),
            ("bias", json!("all")),
            ("init_lora_weights", json!("pissa")),
            ("modules_to_save", json!(["lm_head"])),
            ("alpha_pattern", json!({ "^model.*": 4 })),
        ] {
            assert_fails(attempt(&merged(&case["config"], &json!({ key: value })), &all), &[key]);
        }
        let with = |name: String, shape: &[usize]| {
            let others = all.iter().filter(|it| it.0 != name).cloned();
            let own = (!shape.is_empty()).then(|| (name.clone(), torch::zeros(shape)));
            attempt(&case["config"], &others.chain(own).collect::<Vec<_>>())
        };
        assert_fails(with(format!("{QUERIES}.lora_A.weight"), &[2, 64]), &["[2, 64]", "[2, 32]"]);
        assert_fails(with(format!("{QUERIES}.lora_B.weight"), &[]), &["lacks", "lora_B"]);
        assert_fails(with(format!("{QUERIES}.lora_magnitude_vector"), &[32]), &["no place"]);
        assert_fails(model.with_adapters(["wide"; 2].map(adapter)), &["two adapters", "wide"]);
        assert_fails(adapted_llama().adapted_logits("smith", &[1]), &["smith", "narrow"]);
    });
}
