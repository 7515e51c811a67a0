//! More conversations than seats, priorities, and how much a frame does.

use std::collections::BTreeSet;
use std::time::Duration;

use super::*;
use crate::{Error, Finish};

/// A budget that only has room for the one dispatch that a frame always makes.
pub(super) const MOMENT: Duration = Duration::from_nanos(1);

pub(super) fn frame(dialogue: &mut Dialogue, budget: Duration) {
    let device = Device::current().unwrap();
    let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
    device.record(&mut encoder, || dialogue.advance(budget)).unwrap();
    device.wgpu_queue().submit([encoder.finish()]);
    torch::synchronize();
}

/// Gives the number of frames, each of which has no limit to its time.
pub(super) fn run_in_frames(dialogue: &mut Dialogue) -> usize {
    std::iter::from_fn(|| dialogue.is_busy().then(|| frame(dialogue, Duration::MAX))).count()
}

/// Says how often a span with this name was opened.
pub(super) fn calls(name: &str, work: impl FnOnce()) -> usize {
    torch::profiler::profile(work).1.key_averages().get(name).map_or(0, |row| row.calls as usize)
}

/// A prompt that starts as no other does.
fn prompt(who: usize, length: usize) -> Vec<u32> {
    (0..length).map(|at| (who + at * at) as u32 % 280).collect()
}

#[test]
fn forty_conversations_share_three_seats_whatever_their_priorities() {
    alone(|| {
        let model = model("qwen3");
        let mut dialogue = Dialogue::new(&model, limits(3)).unwrap();
        let before = torch::counters();
        let mut all = Vec::new();
        for who in 0..40 {
            let mut conversation = dialogue.conversation("").unwrap();
            conversation.set_priority(who as i32 % 5 - 2);
            conversation.complete(&prompt(who % 13, 3 + who % 20), &exactly(4)).unwrap();
            all.push(conversation);
            // Each comes at another point of the others' work.
            (0..who % 7 * 5).for_each(|_| frame(&mut dialogue, MOMENT));
        }
        run_in_frames(&mut dialogue);
        let after = torch::counters();
        let extra = |it: torch::Counters| (it.pipelines_compiled, it.writes_not_in_place);
        assert_eq!(extra(after), extra(before));
        let mut calm = Dialogue::new(&model, limits(1)).unwrap();
        for (who, conversation) in all.iter().enumerate() {
            let alone = completing(&calm, &prompt(who % 13, 3 + who % 20), &exactly(4));
            run(&mut calm);
            assert_eq!(conversation.tokens(), alone.tokens(), "{who}");
        }
    });
}

#[test]
fn a_heros_first_token_comes_nearly_as_soon_among_villagers_as_alone() {
    alone(|| {
        let mut dialogue = Dialogue::new(&model("llama"), limits(4)).unwrap();
        let mut hero = dialogue.conversation("").unwrap();
        let mut asked = 0;
        let mut first_token = |dialogue: &mut Dialogue, priority: i32| {
            asked += 1;
            hero.set_priority(priority);
            hero.complete(&prompt(100 + asked, 24), &exactly(1)).unwrap();
            std::iter::from_fn(|| hero.finish().is_none().then(|| frame(dialogue, MOMENT))).count()
        };
        let alone = first_token(&mut dialogue, 0);
        // There are more villagers than seats. Some are in long prompts, and the rest in their replies.
        let villagers = |dialogue: &Dialogue, first: usize| -> Vec<_> {
            let talk =
                |who| completing(dialogue, &prompt(first + who, [2, 60][who % 2]), &exactly(30));
            (0..7).map(talk).collect()
        };
        for (round, frames) in [3, 20, 47, 90].into_iter().enumerate() {
            let _villagers = villagers(&dialogue, 7 * round);
            (0..frames).for_each(|_| frame(&mut dialogue, MOMENT));
            let among = first_token(&mut dialogue, 1);
            assert!(4 * among <= 5 * alone, "{among} frames after {frames}, and {alone} alone");
        }
        let _villagers: Vec<_> =
            (0..2).map(|who| completing(&dialogue, &prompt(50 + who, 40), &exactly(1))).collect();
        assert!(first_token(&mut dialogue, 0) > 2 * alone, "it is the priority that does it");
    });
}

#[test]
fn nobody_starves_behind_a_hero_who_never_stops() {
    alone(|| {
        let model = model("llama");
        // With one seat the villager waits for that, and with two for the GPU.
        for (seats, budget) in [(1, Duration::MAX), (2, MOMENT)] {
            let mut dialogue = Dialogue::new(&model, limits(seats)).unwrap();
            let villager = completing(&dialogue, &prompt(1, 20), &exactly(2));
            let mut hero = dialogue.conversation("").unwrap();
            hero.set_priority(9);
            let ended = (0..4000).find(|&at| {
                if at == 0 || hero.finish().is_some() || !hero.tokens().is_empty() {
                    hero.complete(&prompt(2 + at, 4), &exactly(50)).unwrap();
                }
                frame(&mut dialogue, budget);
                villager.finish().is_some()
            });
            assert!(ended.is_some(), "with {seats} seats");
            assert_eq!(villager.tokens(), greedy(&model, &prompt(1, 20), 2));
        }
    });
}

#[test]
fn a_frame_has_as_many_tokens_as_its_budget_allows() {
    alone(|| {
        let mut dialogue = Dialogue::new(&model("llama"), limits(1)).unwrap();
        let conversation = completing(&dialogue, &fixture::<Vec<u32>>("/prompts/1"), &exactly(32));
        let (before, mut left) = (torch::counters().dispatches, Duration::ZERO);
        dialogue.advance_within(&mut left).unwrap();
        assert_eq!(torch::counters().dispatches, before);
        left = Duration::from_secs(1000);
        dialogue.advance_within(&mut left).unwrap();
        assert!(Duration::from_secs(900) < left && left < Duration::from_secs(1000));
        torch::synchronize();
        dialogue.advance(Duration::ZERO).unwrap();
        assert_eq!(conversation.tokens(), fixture::<Vec<u32>>("/families/llama/replies/1"));
    });
}

#[test]
fn a_kept_seat_and_a_prefill_spare_a_reply_its_prompt() {
    alone(|| {
        let mut dialogue = Dialogue::new(&model("llama"), limits(2)).unwrap();
        let mut hero = dialogue.conversation(&"xy".repeat(24)).unwrap();
        hero.keep_seat(true).unwrap();
        assert!(matches!(hero.fork().unwrap().keep_seat(true), Err(Error::NoSeat { seats: 2 })));
        hero.prefill().unwrap();
        assert!(calls("prefill", || run(&mut dialogue)) >= 4);
        assert_eq!((hero.finish(), hero.messages().len()), (None, 1));

        let mut after_others = |hero: &mut Conversation| {
            let _others: Vec<_> =
                (0..3).map(|who| completing(&dialogue, &[10 + who], &exactly(1))).collect();
            run(&mut dialogue);
            hero.truncate(1);
            hero.say("yes", &exactly(2)).unwrap();
            (calls("prefill", || run(&mut dialogue)), hero.tokens())
        };
        let (kept, said) = after_others(&mut hero);
        hero.keep_seat(false).unwrap();
        let (shared, again) = after_others(&mut hero);
        assert!(kept == 1 && shared >= 4 && said == again, "{kept} and {shared} chunks");
        drop(dialogue);
        hero.say("yes", &exactly(2)).unwrap();
        assert_eq!(hero.finish(), Some(Finish::Cancelled));
    });
}

#[test]
fn each_conversation_has_its_own_adapter_and_shares_no_cache_with_another() {
    alone(|| {
        let mut dialogue = Dialogue::new(&adapters::adapted_llama(), limits(2)).unwrap();
        let compiled = torch::counters().pipelines_compiled;
        let prompt = adapters::adapted_reply("wide").0;
        let names = [None, Some("wide"), Some("narrow"), Some("wide"), None];
        let all = names.map(|name| {
            let mut first = dialogue.conversation("").unwrap();
            first.set_adapter(name).unwrap();
            let mut restored = dialogue.restore(&first.save()).unwrap();
            restored.complete(&prompt, &exactly(20)).unwrap();
            restored
        });
        run(&mut dialogue);
        let plain = fixture::<Vec<u32>>("/families/llama/replies/2");
        for (name, conversation) in names.into_iter().zip(&all) {
            let expected =
                name.map_or(plain[..20].to_vec(), |name| adapters::adapted_reply(name).1);
            assert_eq!(conversation.tokens(), expected, "{name:?}");
        }
        assert_eq!(torch::counters().pipelines_compiled, compiled);
        assert_fails(all[0].fork().unwrap().set_adapter(Some("tall")), &["no adapter \"tall\""]);
    });
}

#[test]
fn guards_with_no_seed_differ_and_follow_the_generator() {
    alone(|| {
        let mut dialogue = Dialogue::new(&model("llama"), limits(3)).unwrap();
        let mut guards = || {
            let reply = Reply::default().temperature(3.0).max_tokens(8).ignore_end_tokens();
            let all = [(); 3].map(|()| completing(&dialogue, &[4, 5], &reply));
            run(&mut dialogue);
            all.map(|it| it.tokens())
        };
        torch::manual_seed(1);
        let (first, second) = (guards(), guards());
        assert_eq!(first.iter().chain(&second).collect::<BTreeSet<_>>().len(), 6);
        assert_eq!(torch::Generator::new(1).with(&mut guards), first);
        torch::manual_seed(1);
        assert_eq!(guards(), first);
    });
}

#[test]
fn a_default_reply_is_drawn_as_the_models_files_say() {
    alone(|| {
        let directory = directory("llama");
        let own = |model: Model, reply: &Reply| {
            let it = reply.draw(&model.0.sampling);
            (it.temperature, it.top_k, it.top_p, it.min_p, it.penalty, it.window)
        };
        let qwen = json!({ "do_sample": true, "temperature": 0.6, "top_p": 0.8, "repetition_penalty": 1.1 });
        for (file, reply, expected) in [
            (json!({}), Reply::default(), (0.7, 40, 0.95, 0.05, 1.0, 0)),
            (
                json!({ "temperature": -1, "top_k": "many" }),
                Reply::default(),
                (0.7, 40, 0.95, 0.05, 1.0, 0),
            ),
            (json!({ "do_sample": false }), Reply::default(), (0.0, 50, 1.0, 0.0, 1.0, 0)),
            (qwen.clone(), Reply::default(), (0.6, 50, 0.8, 0.0, 1.1, usize::MAX)),
            (qwen.clone(), Reply::default().top_p(0.5), (0.6, 50, 0.5, 0.0, 1.1, usize::MAX)),
            (qwen, Reply::greedy(), (0.0, 0, 1.0, 0.0, 1.0, 0)),
        ] {
            write_json(directory.path(), "generation_config.json", &file);
            assert_eq!(own(Model::open(directory.path()).unwrap(), &reply), expected, "{file}");
        }

        write_json(directory.path(), "generation_config.json", &json!({ "top_k": 1 }));
        let model = Options::default().precision(Precision::F32).open(directory.path()).unwrap();
        let mut dialogue = Dialogue::new(&model, limits(1)).unwrap();
        let reply = Reply::default().temperature(9.0).max_tokens(32).ignore_end_tokens();
        let conversation = completing(&dialogue, &fixture::<Vec<u32>>("/prompts/1"), &reply);
        run(&mut dialogue);
        assert_eq!(conversation.tokens(), fixture::<Vec<u32>>("/families/llama/replies/1"));
    });
}

#[test]
fn a_gguf_file_has_its_own_sampling_too() {
    let keys = json!({ "general.sampling.temp": 0.5, "general.sampling.top_k": 64 });
    let file = torch::gguf::Gguf::from_bytes("tiny.gguf", gguf_writer::write(&keys, &[])).unwrap();
    let it = crate::source::sampling::of_gguf(&file);
    assert_eq!((it.temperature, it.top_k, it.top_p, it.min_p), (0.5, 64, 0.95, 0.05));
}
