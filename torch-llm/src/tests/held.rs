//! Replies that are held to a pattern, start with given words, or have tokens banned or favoured.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::village::{MOMENT, frame, run_in_frames};
use super::*;
use crate::Finish;
use crate::guide::{Guide, Pattern, Rule};
use crate::sampler::context;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Act {
    say: String,
    act: Action,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
enum Action {
    Stay,
    Sell,
    Flee,
}

fn act(longest: usize) -> Value {
    json!({
        "type": "object", "required": ["say", "act"], "additionalProperties": false,
        "properties": { "say": { "type": "string", "maxLength": longest }, "act": { "enum": ["stay", "sell", "flee"] } },
    })
}

#[test]
fn a_thousand_sampled_replies_fit_their_schemas() {
    let gold = json!({ "type": "integer", "minimum": -5, "maximum": 120 });
    let schemas = [
        act(3),
        json!({ "type": "array", "items": { "$ref": "#/$defs/gold" }, "minItems": 1, "maxItems": 3, "$defs": { "gold": gold } }),
        json!({ "anyOf": [{ "type": "boolean" }, { "type": "null" }, { "type": "string", "pattern": "^[A-C]{2}é$" }] }),
        json!({ "type": "string", "minLength": 2, "maxLength": 4 }),
    ];
    let fits = |schema: usize, text: &str| match schema {
        0 => serde_json::from_str(text).is_ok_and(|it: Act| it.say.chars().count() <= 3),
        1 => serde_json::from_str(text).is_ok_and(|all: Vec<i32>| {
            (1..=3).contains(&all.len()) && all.iter().all(|it| (-5..=120).contains(it))
        }),
        2 => match serde_json::from_str(text) {
            Ok(Value::String(own)) => {
                matches!(own.chars().collect::<Vec<_>>()[..], ['A'..='C', 'A'..='C', 'é'])
            }
            other => matches!(other, Ok(Value::Bool(_) | Value::Null)),
        },
        _ => {
            serde_json::from_str(text).is_ok_and(|it: String| (2..=4).contains(&it.chars().count()))
        }
    };
    alone(|| {
        let mut dialogue = Dialogue::new(&model("llama"), limits(50).context(64)).unwrap();
        let reply = |at: usize| {
            let (temperature, top_k) = [(2.0, 40), (9.0, 0), (5.0, 100)][at % 3];
            Reply::greedy().temperature(temperature).top_k(top_k).json_schema(&schemas[at % 4])
        };
        let all: Vec<_> =
            (0..1000).map(|at| completing(&dialogue, &[at as u32 % 280], &reply(at))).collect();
        run(&mut dialogue);
        for (at, it) in all.iter().enumerate() {
            assert!(
                it.finish() == Some(Finish::Match) && fits(at % 4, &it.text()),
                "{at}: {}",
                it.text()
            );
        }
        let actions =
            all.iter().step_by(4).map(|it| serde_json::from_str::<Act>(&it.text()).unwrap().act);
        assert_eq!(actions.collect::<BTreeSet<_>>().len(), 3);
        assert!(all.iter().map(Conversation::text).collect::<BTreeSet<_>>().len() > 500);
    });
}

/// The scores of every token after each of a reply's, and before its first, with no cache.
fn scores(model: &Model, prompt: &[u32], said: &[u32]) -> Vec<Vec<f32>> {
    let all = model.logits(&[prompt, said].concat()).unwrap().to_vec::<f32>();
    all.chunks(model.vocabulary()).skip(prompt.len() - 1).map(<[f32]>::to_vec).collect()
}

fn best(scores: &[f32], among: impl Iterator<Item = u32>) -> u32 {
    among.max_by(|&a, &b| scores[a as usize].total_cmp(&scores[b as usize])).unwrap()
}

#[test]
fn each_token_is_the_likeliest_of_those_that_fit() {
    alone(|| {
        let (model, prompt) = (model("qwen2"), [9, 8, 7]);
        let mut dialogue = Dialogue::new(&model, limits(2)).unwrap();
        // Two letters and a digit, eight times.
        let fits = |text: &str| {
            let is_right = |(at, own): (usize, char)| {
                if at % 3 == 2 { own.is_ascii_digit() } else { own.is_ascii_lowercase() }
            };
            text.char_indices().all(is_right)
        };
        for _ in 0..3 {
            let held = completing(&dialogue, &prompt, &Reply::greedy().regex(r"^([a-z]{2}\d){8}$"));
            run_in_frames(&mut dialogue);
            assert_eq!((held.finish(), held.text().len()), (Some(Finish::Match), 24));
            let said = held.tokens();
            for (at, scores) in scores(&model, &prompt, &said)[..said.len()].iter().enumerate() {
                let before = model.decode(&said[..at]).unwrap();
                let allowed = model.tokens_where(|own| fits(&(before.clone() + own))).unwrap();
                assert_eq!(said[at], best(scores, allowed.into_iter()), "after {before:?}");
            }
        }
    });
}

#[test]
fn guessed_masks_save_frames_and_change_no_reply() {
    alone(|| {
        let model = model("llama");
        let mut dialogue = Dialogue::new(&model, limits(1)).unwrap();
        // Each of these changes the next mask, and they are far more common here than in a real vocabulary.
        let rare = model.tokens_where(|text| !text.is_ascii() || text.contains('\\')).unwrap();
        let (mut frames, mut tokens) = (0, 0);
        for seed in 0..8 {
            let reply = Reply::default().temperature(3.0).top_k([20, 20, 20, 0][seed % 4]);
            let reply = reply.seed(seed as u64).json_schema(act(30)).ban(rare.clone());
            let guessed = completing(&dialogue, &[5, 6], &reply);
            let count = run_in_frames(&mut dialogue);
            // With so little time, a step is read before the next is sent, and so has its true mask.
            if seed > 5 {
                let known = completing(&dialogue, &[5, 6], &reply);
                while dialogue.is_busy() {
                    frame(&mut dialogue, MOMENT);
                }
                assert_eq!(guessed.tokens(), known.tokens());
            }
            assert_eq!(guessed.finish(), Some(Finish::Match));
            if seed > 1 {
                (frames, tokens) = (frames + count, tokens + guessed.tokens().len());
            }
        }
        // With no guesses, each token would take a frame.
        assert!(2 * frames < tokens, "{tokens} tokens took {frames} frames");
    });
}

#[test]
fn a_start_bans_and_biases_steer_a_reply() {
    alone(|| {
        let (model, prompt) = (model("llama"), fixture::<Vec<u32>>("/prompts/1"));
        let mut dialogue = Dialogue::new(&model, limits(1)).unwrap();
        let mut reply = |reply: Reply| {
            let conversation = completing(&dialogue, &prompt, &reply);
            run_in_frames(&mut dialogue);
            conversation
        };
        let start = model.encode("yes sir").unwrap();
        let started = reply(exactly(4).start_with("yes sir"));
        assert_eq!(
            started.tokens(),
            [start.clone(), greedy(&model, &[&prompt[..], &start].concat(), 4)].concat()
        );
        assert!(started.text().starts_with("yes sir"));
        let held = reply(Reply::greedy().regex("(yes|no) [0-9]").start_with("no"));
        assert!(held.text().starts_with("no ") && held.finish() == Some(Finish::Match));
        assert_eq!(
            reply(Reply::greedy().regex("no").start_with("no")).finish(),
            Some(Finish::Match)
        );

        let banned = || (0..280).filter(|id| id % 3 != 0);
        let said =
            reply(exactly(12).ban(banned()).bias([30, 60], 1.5).bias([9], f32::NEG_INFINITY))
                .tokens();
        for (token, mut scores) in said.iter().zip(scores(&model, &prompt, &said)) {
            (scores[30], scores[60]) = (scores[30] + 1.5, scores[60] + 1.5);
            assert_eq!(*token, best(&scores, (0..280).step_by(3).filter(|&id| id != 9)));
        }
        assert_eq!(reply(exactly(3).bias([77], 100.0)).tokens(), [77; 3]);
    });
}

#[test]
fn what_cannot_be_held_to_is_refused_by_its_cause() {
    alone(|| {
        let model = model("llama");
        let mut dialogue = Dialogue::new(&model, limits(2)).unwrap();
        let plain = Reply::default;
        for (reply, cause) in [
            (plain().regex("a(b"), "regular expression"),
            (plain().regex(r"a\"), "backslash"),
            (plain().json_schema("{"), "no JSON object"),
            (plain().json_schema(json!({ "type": "array", "uniqueItems": true })), "uniqueItems"),
            (plain().json_schema(json!({ "$ref": "other.json" })), "other.json"),
            (
                plain().json_schema(json!({ "type": "integer", "minimum": 2, "maximum": 1 })),
                "minimum",
            ),
            (plain().regex("yes").start_with("no"), "start does not fit"),
            (plain().choices(["yes"]).start_with("y"), "both choices and a start"),
            (plain().call_tool(), "there is none"),
            (plain().ban([280]), "no token 280"),
            (plain().ban(0..280), "banned"),
            (plain().bias(0..65, 1.0), "limit is 64"),
            (plain().bias([1], f32::NAN), "bias of NaN"),
        ] {
            assert_fails(dialogue.prepare(&reply, &[]), &[cause]);
        }

        // A dead end that only shows later fails that reply alone.
        let sevens = model.tokens_where(|text| text.contains('7')).unwrap();
        let stuck = completing(&dialogue, &[1], &plain().regex("[a-c]7").ban(sevens));
        let other = completing(&dialogue, &[1], &exactly(4));
        assert_fails(dialogue.wait(), &["banned"]);
        run(&mut dialogue);
        assert_eq!(
            (stuck.finish(), other.tokens()),
            (Some(Finish::Failed), greedy(&model, &[1], 4))
        );
    });
}

#[test]
fn after_a_few_replies_to_a_pattern_no_guess_is_wrong() {
    alone(|| {
        let (model, pattern) =
            (model("llama"), Pattern::Regex(r#"A:"[^"]*","B:"(1X|2Y)""#.to_owned()));
        let misses = ["one", "two and", "three", "four", "five more", "six"].map(|words| {
            let rule = Rule::grammar(&model, &[], &pattern, &[]).unwrap();
            let (mut guide, mut misses) = (Guide::new(rule).unwrap().unwrap(), 0);
            // A quote comes before a string, a key, a choice and the end.
            let tokens = model.encode(&format!(r#"..A:"{words}","B:"1X""#)).unwrap();
            for end in 3..tokens.len() {
                let (guess, context) = (guide.guess(1), context(&tokens[..end]));
                assert!(!guide.push(context).unwrap());
                misses += usize::from(!guide.confirms(&guess, context, None));
            }
            misses
        });
        assert!(misses[0] > 5 && misses[4..] == [0, 0], "{misses:?}");
    });
}
