//! Seats, frames, forks and the ways that a reply ends.

use std::time::Duration;

use torch::wgpu;

use super::*;
use crate::{Finish, Forgetting};

#[test]
fn characters_join_and_leave_between_frames_and_nothing_is_compiled_or_left() {
    alone(|| {
        let model = model("llama");
        let (weights, prompts) =
            (torch::memory_stats().active_bytes, fixture::<Vec<Vec<u32>>>("/prompts"));
        let replies: Vec<Vec<u32>> = fixture("/families/llama/replies");
        let mut dialogue = Dialogue::new(&model, limits(3)).unwrap();
        let before = torch::counters();
        torch::reset_peak_memory_stats();

        let sampled =
            Reply::default().seed(7).repetition_penalty(1.2, 8).max_tokens(9).ignore_end_tokens();
        let (mut talking, mut heard) = (Vec::<(usize, Conversation)>::new(), Vec::new());
        for frame in 0.. {
            if frame % 7 == 0 && talking.len() < 3 && heard.len() + talking.len() < 8 {
                let who = heard.len() + talking.len();
                talking.push((
                    who,
                    completing(
                        &dialogue,
                        &prompts[who % 3],
                        &if who % 3 == 1 { sampled.clone() } else { exactly(5 + who) },
                    ),
                ));
            }
            dialogue.advance(Duration::from_micros(300)).unwrap();
            torch::synchronize();
            heard.extend(
                talking
                    .extract_if(.., |(_, it)| it.finish().is_some())
                    .map(|(who, it)| (who, it.tokens())),
            );
            if heard.len() == 8 {
                break;
            }
        }
        heard.sort();
        for (who, tokens) in &heard {
            assert_eq!(
                tokens,
                if who % 3 == 1 { &heard[1].1[..] } else { &replies[who % 3][..5 + who] },
                "{who}"
            );
        }
        let after = torch::counters();
        assert_eq!(
            (after.pipelines_compiled, after.writes_not_in_place),
            (before.pipelines_compiled, before.writes_not_in_place)
        );
        assert!(
            torch::memory_stats().peak_active_bytes - weights <= dialogue.gpu_bytes() + (1 << 14)
        );
        drop(dialogue);
        assert_eq!(torch::memory_stats().active_bytes, weights);
    });
}

#[test]
fn a_layer_is_five_dispatches_and_a_first_token_needs_only_the_last() {
    alone(|| {
        let mut dialogue = Dialogue::new(&model("qwen2"), limits(1)).unwrap();
        let mut dispatches = |prompt: &[u32], tokens| {
            let before = torch::counters().dispatches;
            let _conversation = completing(&dialogue, prompt, &exactly(tokens));
            run(&mut dialogue);
            torch::counters().dispatches - before
        };
        let layers: u64 = fixture("/families/qwen2/config/num_hidden_layers");
        let [one, two] = [1, 2].map(|tokens| dispatches(&[tokens as u32; 3], tokens));
        assert!(two - one <= 5 * layers + 7, "a step takes {}", two - one);
        // The chunk has no room for this prompt's last token.
        assert!(dispatches(&[3; 17], 1) >= one + 5 * (layers - 1));
    });
}

#[test]
fn a_long_conversation_draws_what_the_model_scores_highest_without_a_cache() {
    alone(|| {
        let model = model("llama");
        let mut dialogue = Dialogue::new(&model, Limits::default().context(1100)).unwrap();
        for length in [505, 900] {
            let prompt: Vec<_> =
                (0..length as u32).map(|at| at * at % 23 + at / 512 * 100).collect();
            let conversation = completing(&dialogue, &prompt, &exactly(16));
            run(&mut dialogue);
            let said = conversation.tokens();
            let scores = model.logits(&[&prompt[..], &said].concat()).unwrap();
            let best = scores.narrow(0, length - 1, 16).argmax(1, false);
            assert_eq!(said, best.to_dtype(torch::DType::U32).to_vec::<u32>(), "after {length}");
        }
    });
}

#[test]
fn a_fork_does_not_compute_the_shared_prompt_again() {
    alone(|| {
        let mut dialogue = Dialogue::new(&model("qwen3"), limits(3)).unwrap();
        let mut first = dialogue.conversation(&"xy".repeat(24)).unwrap();
        let (mut second, before) = (first.fork().unwrap(), torch::counters());
        let mut prefills = |conversation: &mut Conversation| {
            conversation.say("yes", &exactly(6)).unwrap();
            let (_, profile) = torch::profiler::profile(|| {
                while dialogue.is_busy() {
                    dialogue.advance(Duration::MAX).unwrap();
                    torch::synchronize();
                }
            });
            profile.key_averages().get("prefill").map_or(0, |row| row.calls)
        };
        assert!(prefills(&mut first) >= 4);
        assert_eq!(prefills(&mut second), 0);
        assert_eq!(first.tokens(), second.tokens());
        let after = torch::counters();
        assert_eq!(
            (after.pipelines_compiled, after.writes_not_in_place),
            (before.pipelines_compiled, before.writes_not_in_place)
        );
    });
}

#[test]
fn each_way_that_a_reply_ends() {
    alone(|| {
        let (directory, prompt) = (directory("llama"), fixture::<Vec<u32>>("/prompts/1"));
        let expected: Vec<u32> = fixture("/families/llama/replies/1");
        let end = (3..32).find(|&at| !expected[..at].contains(&expected[at])).unwrap();
        write_json(
            directory.path(),
            "generation_config.json",
            &json!({ "eos_token_id": [expected[end]] }),
        );
        let model = Options::default().precision(Precision::F32).open(directory.path()).unwrap();
        let mut dialogue = Dialogue::new(&model, limits(1).context(24)).unwrap();
        let mut conversation = dialogue.conversation("").unwrap();
        let mut reply = |reply: Reply| {
            conversation.complete(&prompt, &reply).unwrap();
            let mut streamed = String::new();
            while conversation.finish().is_none() {
                dialogue.wait().unwrap();
                streamed += &conversation.take_text();
            }
            assert_eq!(streamed, conversation.text());
            (conversation.finish().unwrap(), conversation.tokens(), streamed)
        };
        let (finish, tokens, _) = reply(Reply::greedy());
        assert_eq!((finish, &tokens[..]), (Finish::EndToken, &expected[..end]));
        assert_eq!(reply(exactly(2)).0, Finish::Length);
        let (finish, tokens, whole) = reply(exactly(99));
        assert_eq!((finish, &tokens[..]), (Finish::ContextFull, &expected[..20]));
        let stop: String = whole.chars().skip(4).take(3).collect();
        let (finish, _, text) = reply(exactly(99).stop_at(&stop));
        assert_eq!((finish, &*text), (Finish::Stop, &whole[..whole.find(&stop).unwrap()]));

        let choices = ["yes", "yes sir", "no, never", "é"];
        let chosen = (0..12).map(|seed| {
            match reply(Reply::default().temperature(50.0).seed(seed).choices(choices)) {
                (Finish::Choice(at), _, text) if text == choices[at] => at,
                other => panic!("{other:?}"),
            }
        });
        assert!(chosen.collect::<std::collections::BTreeSet<_>>().len() >= 3);

        conversation.complete(&prompt, &exactly(15)).unwrap();
        dialogue.wait().unwrap();
        conversation.cancel();
        dialogue.wait().unwrap();
        assert_eq!(
            (conversation.finish(), &conversation.tokens()[..]),
            (Some(Finish::Cancelled), &expected[..1])
        );
    });
}

#[test]
fn a_request_that_is_refused_changes_nothing() {
    alone(|| {
        let mut dialogue = Dialogue::new(&model("llama"), limits(1)).unwrap();
        let mut conversation = dialogue.conversation("").unwrap();
        conversation.set_forgetting(Forgetting::Never);
        conversation.say(&"x".repeat(50), &exactly(3)).unwrap();
        run(&mut dialogue);
        let said = conversation.tokens();
        assert_fails(
            conversation.say(&"z".repeat(50), &exactly(3)),
            &["context is full", "limit is 96"],
        );
        assert_fails(
            conversation.say("", &Reply::default().temperature(f32::NAN)),
            &["temperature"],
        );
        assert_fails(conversation.complete(&[280], &exactly(1)), &["no token 280"]);
        assert_fails(conversation.complete(&[], &exactly(1)), &["at least one token"]);
        assert_eq!(conversation.tokens(), said);
        assert!(conversation.forget_oldest_turn());
        conversation.say(&"z".repeat(50), &exactly(3)).unwrap();
    });
}

#[test]
fn a_reply_stops_at_a_special_token_that_its_text_leaves_out() {
    alone(|| {
        let (directory, prompt) = (directory("llama"), fixture::<Vec<u32>>("/prompts/1"));
        let expected: Vec<u32> = fixture("/families/llama/replies/1");
        let at = (3..32).find(|&at| !expected[..at].contains(&expected[at])).unwrap();
        let mut vocabulary = FIXTURES["tokenizer"]["model"]["vocab"].as_object().unwrap().iter();
        let (name, _) = vocabulary.find(|(_, id)| **id == expected[at]).unwrap();

        write_json(directory.path(), "tokenizer_config.json", &json!({ "pad_token": name }));
        let model = Options::default().precision(Precision::F32).open(directory.path()).unwrap();
        let mut dialogue = Dialogue::new(&model, limits(1)).unwrap();
        let conversation = completing(&dialogue, &prompt, &exactly(32).stop_at(name));
        run(&mut dialogue);
        assert_eq!(
            (conversation.finish(), &*conversation.tokens()),
            (Some(Finish::Stop), &expected[..=at])
        );
    });
}

#[test]
fn a_dialogue_needs_no_more_than_the_downlevel_limits() {
    let adapter =
        pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()));
    let required_limits = wgpu::Limits::downlevel_defaults();
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.unwrap().request_device(&descriptor)).unwrap();
    Device::from_wgpu(device, queue).unwrap().with(|| {
        let int4 = Precision::Quantized(torch::Quantization::Int4);
        for (family, precision, seats) in
            [("llama", Precision::F32, 1), ("qwen2", Precision::F16, 2), ("qwen3", int4, 2)]
        {
            let model =
                Options::default().precision(precision).open(directory(family).path()).unwrap();
            let (mut dialogue, prompt) =
                (Dialogue::new(&model, limits(seats)).unwrap(), fixture::<Vec<u32>>("/prompts/2"));
            let conversation = completing(&dialogue, &prompt, &exactly(6));
            run(&mut dialogue);
            assert!(behind(&model, &prompt, &conversation.tokens()) < 0.01, "{family}");
        }
    });
}

/// Only matrices of this size get the kernels that real models decode with.
#[test]
fn a_wider_model_draws_what_it_scores_highest_alone_and_in_a_batch() {
    let directory = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5, "max_position_embeddings": 96,
    });
    write_json(directory.path(), "config.json", &config);
    let options = DeviceOptions::default().poison(true).force_matrix_units(true);
    Device::with_options(options).unwrap().with(|| {
        torch::manual_seed(3);
        let widened = weights("llama").into_iter().map(|(name, narrow)| {
            let rows = if name.contains("k_proj") || name.contains("v_proj") { 128 } else { 256 };
            let wide = if narrow.dim() == 1 {
                torch::ones([rows])
            } else {
                torch::randn([rows, 256]) / 12
            };
            (name, wide)
        });
        let widened: Vec<_> = widened.collect();
        let path = directory.path().join("model.safetensors");
        torch::safetensors::save(path, widened.iter().map(|(a, b)| (a, b))).unwrap();
        let precision = Precision::Quantized(torch::Quantization::Int4);
        let model = Options::default().precision(precision).open(directory.path()).unwrap();

        for seats in [1, 3] {
            let mut dialogue = Dialogue::new(&model, limits(seats)).unwrap();
            let prompts: Vec<_> = (0..seats as u32).map(|seat| [seat, 9, 200 - seat, 31]).collect();
            let all: Vec<_> =
                prompts.iter().map(|it| completing(&dialogue, it, &exactly(8))).collect();
            run(&mut dialogue);
            for (prompt, said) in prompts.iter().zip(all.iter().map(Conversation::tokens)) {
                let scores = model.logits(&[&prompt[..], &said].concat()).unwrap().narrow(0, 3, 8);
                let drawn =
                    scores.gather(1, torch::tensor(&said, [8, 1]).to_dtype(torch::DType::I32));
                let behind = (scores.max_dim(1, true) - drawn).max().item::<f32>();
                assert!(behind < 0.02, "one of {said:?} is {behind} behind, with {seats} seats");
            }
        }
    });
}
