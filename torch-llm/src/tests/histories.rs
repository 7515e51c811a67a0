//! Messages, forgetting and saving.

use super::texts::{list, open};
use super::village::calls;
use super::*;
use crate::history::History;
use crate::text::{Chat, Prompt, Text};
use crate::{Finish, Forgetting, Message, Saved, Tool, ToolCall};

/// Takes a conversation through many turns and edits, and compares each prompt with one that is made from nothing.
pub(super) fn check_kept_prompts(text: &Text) -> Result<(), String> {
    let words = [" é a ", "b\n", "<|im_end|></s>", "", "a  b.", "😀", "<s> x", "\n\nZoë"];
    let (mut history, mut state) = (History::default(), 1_u64);
    let mut below = |count: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % count
    };
    history.push(Message::system("the system"));
    for turn in 0..24 {
        history.push(Message::user(words[below(8)].to_owned() + words[below(8)]));
        let most = if turn % 10 == 9 { 100 } else { usize::MAX };
        let kept = history.prompt(text, most).ok();
        let all = history.messages();
        if kept != text.prompt(&[&all[..1], &all[1 + history.forgotten()..]].concat()).ok() {
            return Err(format!("the prompt that is kept differs at turn {turn}"));
        }
        history.push(Message::assistant(words[below(8)]));
        match below(12) {
            0 => history.truncate(history.messages().len() - 2),
            1 => drop(history.remove_oldest_turn()),
            _ => {}
        }
    }
    Ok(())
}

fn with_template(template: &str) -> Text {
    let files =
        json!({ "config.json": { "model_type": "qwen2" }, "chat_template.jinja": template });
    open(&json!({ "base": "bytes", "files": files })).0.unwrap()
}

#[test]
fn a_kept_prompt_is_the_one_that_would_be_made_anew() {
    for case in list(&TEXT_FIXTURES, "texts") {
        if let Ok(text) = open(case).0 {
            assert_eq!(check_kept_prompts(&text), Ok(()), "{}", case["name"]);
        }
    }
    for message in [
        "{{ loop.index }}{{ m.content }}",
        "{% if loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}",
        "{% if loop.index == 2 %}first{% endif %}{{ m.content | trim }}",
    ] {
        let template = format!("{{% for m in messages %}}<|im_start|>{message}{{% endfor %}}");
        assert_eq!(check_kept_prompts(&with_template(&template)), Ok(()), "{message}");
    }
}

#[test]
fn a_new_turn_does_not_look_at_the_old_ones() {
    let text = with_template(FIXTURES["template"].as_str().unwrap());
    let turn = |at: usize| [Message::user(format!("{at}?")), Message::assistant("yes")];
    let all: Vec<_> = (0..100).flat_map(turn).collect();
    let mut prompt = Prompt::default();
    prompt.update(&text, Chat { turns: &all[..197], ..Chat::default() }).unwrap();
    let mut spoilt = all[..199].to_vec();
    spoilt[..196].iter_mut().for_each(|message| message.content.clear());
    prompt.update(&text, Chat { turns: &spoilt, ..Chat::default() }).unwrap();
    assert_eq!(prompt.tokens(&text), text.prompt(&all[..199]).unwrap());
}

/// A reply whose text is tokenised as it was drawn, as a real model's is.
fn digits(count: usize) -> Reply {
    Reply::greedy().regex(format!("[0-9]{{{count}}}")).max_tokens(count)
}

#[test]
fn a_long_talk_keeps_room_forgets_seldom_and_goes_on_the_same_after_a_save() {
    alone(|| {
        let model = model("llama");
        let [mut dialogue, mut later] = [(); 2]
            .map(|()| Dialogue::new(&model, limits(1).context(400).prompt_chunk(32)).unwrap());
        let mut smith = dialogue.conversation("Forge.").unwrap();
        let (mut chunks, mut forgettings) = (0, 0);
        for turn in 0..30 {
            let (question, forgotten) = (format!("{turn}?"), smith.forgotten());
            let saved = serde_json::to_string(&smith.save()).unwrap();
            smith.say(&question, &digits(6)).unwrap();
            chunks += calls("prefill", || run(&mut dialogue));
            assert_eq!(smith.finish(), Some(Finish::Match), "turn {turn}");
            forgettings += usize::from(smith.forgotten() != forgotten);
            if smith.forgotten() != forgotten || turn % 10 == 9 {
                let mut restored = later.restore(&serde_json::from_str(&saved).unwrap()).unwrap();
                restored.say(&question, &digits(6)).unwrap();
                run(&mut later);
                assert_eq!((restored.tokens(), restored.save()), (smith.tokens(), smith.save()));
            }
        }
        assert_eq!(smith.messages().len(), 61);
        // Each turn is a chunk. To compute all that is seen on each turn would be ten.
        assert!(
            (2..=4).contains(&forgettings) && chunks < 60,
            "{forgettings} times, {chunks} chunks"
        );

        let all = smith.messages();
        let seen = [&all[..1], &all[1 + smith.forgotten()..60]].concat();
        let seen = model.text().unwrap().prompt(&seen).unwrap();
        let expected = completing(&later, &seen, &digits(6));
        run(&mut later);
        assert_eq!(expected.tokens(), smith.tokens());
        smith.set_forgetting(Forgetting::Never);
        assert_fails(smith.say("", &digits(6)), &["context is full"]);
    });
}

#[test]
fn messages_are_read_set_appended_and_cut() {
    alone(|| {
        let model = model("llama");
        let mut dialogue = Dialogue::new(&model, limits(1)).unwrap();
        let mut it = dialogue.conversation("").unwrap();
        assert_fails(it.reply(&exactly(1)), &["no message"]);
        it.set_messages([Message::system(" the system "), Message::user("gone")]);
        it.truncate(1);
        it.push(Message::user("né 😀"));
        it.reply(&exactly(8)).unwrap();
        dialogue.wait().unwrap();
        assert_eq!(it.messages()[2], Message::assistant(it.text()));
        run(&mut dialogue);
        assert_eq!(it.tokens(), greedy(&model, &fixture::<Vec<u32>>("/chat"), 8));

        // An edit cuts a reply short, and keeps what was said.
        it.say("more", &digits(9)).unwrap();
        dialogue.wait().unwrap();
        it.push(Message::user("stop"));
        let all = it.messages();
        assert_eq!(
            (it.finish(), all.len(), &all[4].content),
            (Some(Finish::Cancelled), 6, &it.text())
        );
        assert_fails(it.say(&"x".repeat(99), &exactly(1)), &["context is full"]);
        assert_eq!((it.messages(), it.forgotten()), (all, 0));
    });
}

#[test]
fn a_save_of_each_version_is_read_and_a_bad_one_refused() {
    alone(|| {
        let dialogue = Dialogue::new(&model("llama"), limits(1)).unwrap();
        let file: Value = serde_json::from_str(include_str!("saved-1.json")).unwrap();
        let read = |changes| serde_json::from_value::<Saved>(merged(&file, &changes));
        let restored = dialogue.restore(&read(json!({})).unwrap()).unwrap();
        assert_eq!(restored.messages()[4].tool_call, Some(ToolCall::new("pour", r#"{"mugs": 1}"#)));
        assert_eq!(serde_json::to_value(restored.save()).unwrap(), file);

        assert!(read(json!({ "version": 2 })).unwrap_err().to_string().contains("version 2"));
        for forgotten in [1, 5, usize::MAX] {
            assert_fails(
                dialogue.restore(&read(json!({ "forgotten": forgotten })).unwrap()),
                &["no turn starts"],
            );
        }
    });
}

/// A template that knows of tools, whose call starts with `OPENER`.
const WITH_TOOLS: &str = "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}\
    {% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}\
    {% for call in m.tool_calls or [] %}OPENER{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}\
    <|im_end|>{% endfor %}<|im_start|>assistant:";

#[test]
fn a_tool_is_offered_called_and_answered_in_the_models_template() {
    let mugs = json!({ "properties": { "n": { "enum": [1, 2] } }, "required": ["n"], "additionalProperties": false });
    let tools = [
        Tool::new("pour", "Ale.", &mugs),
        Tool::new("bow", "", r#"{"additionalProperties": false}"#),
    ];
    alone(|| {
        for (opener, written) in [
            (
                Some("<|endoftext|>"),
                "assistant:<|endoftext|>pour({\"n\": 2})<|im_end|><|im_start|>tool:a<|im_end|>b",
            ),
            (Some("@"), "assistant:@pour({\"n\": 2})<|im_end|><|im_start|>tool:a<|im_end|>b"),
            (
                None,
                "{\"name\": \"pour\", \"arguments\": {\"n\": 2}}\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\na<|im_end|>b",
            ),
        ] {
            let directory = directory("llama");
            if let Some(opener) = opener {
                let own = json!({ "chat_template": WITH_TOOLS.replace("OPENER", opener), "eos_token": "<|im_end|>" });
                write_json(directory.path(), "tokenizer_config.json", &own);
            }
            let model =
                Options::default().precision(Precision::F32).open(directory.path()).unwrap();
            let mut dialogue =
                Dialogue::new(&model, limits(1).context(600).prompt_chunk(64)).unwrap();
            let mut keeper = dialogue.conversation("").unwrap();
            keeper.set_tools(tools.clone()).unwrap();
            let mut ask = |reply: Reply| {
                keeper.truncate(0);
                keeper.say("Ale!", &reply).unwrap();
                run(&mut dialogue);
                (keeper.finish().unwrap(), keeper.text(), keeper.tool_call())
            };
            let favour = |part: &str| model.tokens_where(|text| text == part).unwrap();
            let two = || Reply::greedy().bias([favour("p"), favour("2")].concat(), 99.0);
            let called =
                (Finish::ToolCall, String::new(), Some(ToolCall::new("pour", r#"{"n": 2}"#)));
            let first = opener.unwrap_or("<");
            let words = ask(exactly(5).start_with("yes").ban([0, 2]));
            assert!(words.0 == Finish::Length && words.1.starts_with("yes") && words.2.is_none());
            assert_eq!(ask(exactly(5).start_with(first).no_tool()).2, None);
            assert_eq!(ask(two().start_with(first)), called, "{first}");
            assert_eq!(ask(two().call_tool()), called, "{first}");

            keeper.push(Message::tool("a<|im_end|>b"));
            let (text, mut prompt) = (model.text().unwrap(), Prompt::default());
            prompt
                .update(text, Chat { system: &[], turns: &keeper.messages(), tools: &tools })
                .unwrap();
            let ids = prompt.tokens(text);
            let spelt =
                String::from_utf8(ids.iter().flat_map(|&id| text.tokenizer.spelt(id)).collect())
                    .unwrap();
            assert!(spelt.contains(written) && spelt.contains("Ale."), "{spelt}");
            assert_eq!(
                ids.iter().filter(|&&id| id == 2).count(),
                spelt.matches("<|im_end|>").count() - 1
            );
            assert_fails(keeper.set_tools([Tool::new("a\"", "", "{}")]), &["tool name"]);
            assert_fails(keeper.set_tools([tools[0].clone(), tools[0].clone()]), &["two tools"]);
        }
    });
}
