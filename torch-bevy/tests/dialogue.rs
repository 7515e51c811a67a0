//! Speakers in an app with no renderer, on a small model of random weights.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use bevy::prelude::*;
use serde_json::{Value, json};
use torch_bevy::torch_llm::{Dialogue, Finish, Limits, Model, Reply};
use torch_bevy::{DialoguePlugin, Joined, Refused, Replied, Said, Say, Speaker, TorchDialogue};

fn model() -> Model {
    let fixtures: Value =
        serde_json::from_str(include_str!("../../torch-llm/fixtures.json")).unwrap();
    let (llama, folder) = (&fixtures["families"]["llama"], tempfile::tempdir().unwrap());
    for (file, content) in [
        ("config.json", &llama["config"]),
        ("tokenizer.json", &fixtures["tokenizer"]),
        ("tokenizer_config.json", &json!({ "chat_template": fixtures["template"] })),
    ] {
        fs::write(folder.path().join(file), content.to_string()).unwrap();
    }
    let shapes: BTreeMap<String, Vec<usize>> =
        serde_json::from_value(llama["shapes"].clone()).unwrap();
    let weights: Vec<_> =
        shapes.iter().map(|(name, it)| (name, torch::randn(&it[..]) / 2)).collect();
    let path = folder.path().join("model.safetensors");
    torch::safetensors::save(path, weights.iter().map(|(name, it)| (*name, it))).unwrap();
    Model::open(folder.path()).unwrap()
}

/// What each entity's events have told.
#[derive(Resource, Default)]
struct Heard {
    streamed: BTreeMap<Entity, String>,
    replies: Vec<(Entity, String, Finish)>,
    refusals: Vec<String>,
}

#[track_caller]
fn until_replies(app: &mut App, count: usize) -> Vec<(Entity, String, Finish)> {
    let start = Instant::now();
    while app.world().resource::<Heard>().replies.len() < count {
        assert!(start.elapsed() < Duration::from_secs(120), "they do not reply");
        app.update();
    }
    std::mem::take(&mut app.world_mut().resource_mut::<Heard>().replies)
}

#[test]
fn speakers_share_a_seat_and_keep_their_messages_in_a_new_dialogue() {
    let model = model();
    let dialogue = || Dialogue::new(&model, Limits::default().context(200)).unwrap();
    let resource = || TorchDialogue::new(dialogue(), Duration::from_millis(5));
    let reply = Reply::greedy().regex("[a-z]{6}");
    let say = |entity, text: &str| Say { entity, text: text.to_owned(), reply: reply.clone() };

    let mut app = App::new();
    app.add_plugins(DialoguePlugin).init_resource::<Heard>();
    app.add_observer(|it: On<Said>, mut heard: ResMut<Heard>| {
        *heard.streamed.entry(it.entity).or_default() += &it.text;
    });
    app.add_observer(|it: On<Replied>, mut heard: ResMut<Heard>| {
        heard.replies.push((it.entity, it.text.clone(), it.finish));
    });
    app.add_observer(|it: On<Refused>, mut heard: ResMut<Heard>| {
        heard.refusals.push(it.error.to_string())
    });
    let [smith, hero] =
        ["Forge.", "Fight."].map(|system| app.world_mut().spawn(Speaker::new(system)).id());
    app.world_mut().entity_mut(hero).observe(|it: On<Joined>, mut all: Query<&mut Speaker>| {
        all.get_mut(it.entity).unwrap().conversation_mut().unwrap().set_priority(1);
    });

    // What the library alone says to the same lines.
    let mut alone = dialogue();
    let mut expected = |system: &str, lines: &[&str]| {
        let mut conversation = alone.conversation(system).unwrap();
        for line in lines {
            conversation.say(line, &reply).unwrap();
            while alone.is_busy() {
                alone.wait().unwrap();
            }
        }
        conversation.text()
    };

    // They are spoken to before there is a dialogue.
    [smith, hero].into_iter().for_each(|entity| app.world_mut().trigger(say(entity, "Hail")));
    app.update();
    app.insert_resource(resource());
    let first = [(hero, "Fight."), (smith, "Forge.")]
        .map(|(it, system)| (it, expected(system, &["Hail"]), Finish::Match));
    assert_eq!(until_replies(&mut app, 2), first);
    assert_eq!(app.world().resource::<Heard>().streamed[&smith], first[1].1);

    let saved = app.world().get::<Speaker>(smith).unwrap().save().unwrap();
    let twin = app.world_mut().spawn(Speaker::restored(saved)).id();
    app.world_mut().trigger(say(hero, "Wait"));
    app.update();
    app.insert_resource(resource());
    assert_eq!(until_replies(&mut app, 1), [(hero, String::new(), Finish::Cancelled)]);

    app.world_mut().trigger(say(smith, &"x".repeat(300)));
    app.update();
    assert!(app.world().resource::<Heard>().refusals[0].contains("context is full"));
    [smith, twin].into_iter().for_each(|entity| app.world_mut().trigger(say(entity, "More")));
    let second = expected("Forge.", &["Hail", "More"]);
    assert_eq!(
        until_replies(&mut app, 2),
        [smith, twin].map(|it| (it, second.clone(), Finish::Match))
    );
}
