use std::process::Command;

use super::listener::{Turns, WINDOW};
use super::script::Script;
use super::*;

#[test]
fn sentences_come_as_soon_as_they_are_whole_however_the_reply_is_cut() {
    let json =
        r#"{"say": "It is 2.5 \"crowns\". Caf\u00e9 \ud83c\udf7a! ... Näher", "action": "none"}"#;
    let (mut script, mut found) = (Script::default(), Vec::new());
    for (end, _) in json.char_indices() {
        let sentences = script.new_sentences(&json[..end], false);
        found.extend(sentences.into_iter().map(|it| (it, json[..end].chars().last().unwrap())));
    }
    let expected = [(r#"It is 2.5 "crowns"."#, ' '), ("Café 🍺!", ' '), ("Näher", '"')];
    assert_eq!(found, expected.map(|(text, last)| (text.to_owned(), last)));
    assert_eq!(script::action(json).as_deref(), Some("none"));
    assert_eq!(Script::default().new_sentences(r#"{"say": "Yes. And \u00"#, true), ["Yes.", "And"]);
}

#[test]
fn a_pause_offers_the_utterance_and_only_a_long_one_ends_it() {
    let mut turns = Turns::default();
    let mut after = |windows, probability| {
        (0..windows).for_each(|_| turns.judge(probability));
        turns
            .utterance()
            .map(|(samples, is_over)| (samples.start / WINDOW, samples.end / WINDOW, is_over))
    };
    assert_eq!([after(10, 0.4), after(5, 0.9), after(4, 0.1)], [None, None, Some((4, 15, false))]);
    assert_eq!(
        [after(2, 0.4), after(9, 0.1), after(1, 0.1)],
        [None, Some((4, 21, false)), Some((4, 21, true))]
    );
}

#[test]
fn a_long_sentence_is_cut_between_words_and_keeps_its_marks() {
    let text = phonemes::punctuated("ab b\n\n a?\n", "One two, three.");
    assert_eq!(text, "ab b, a?.");
    let table = "_^$ ab,.".chars().zip(0..).collect();
    let pieces = phonemes::pieces(&text, &table, 13);
    assert_eq!(
        pieces,
        [&[1, 0, 4, 0, 5, 0, 3, 0, 2][..], &[1, 0, 5, 0, 6, 0, 3, 0, 4, 0, 7, 0, 2]]
    );
}

/// `INNKEEPER` may have more arguments, such as the models' paths.
#[test]
#[ignore = "fetches 490 MB of models, needs espeak-ng, and takes a software adapter minutes"]
fn it_understands_a_spoken_question_and_answers_aloud() {
    const QUESTION: &str = "Good morning, do you have anything to drink?";
    let folder = tempfile::tempdir().unwrap();
    let [question, answer] = ["question.wav", "answer.wav"].map(|name| folder.path().join(name));
    let spoken =
        Command::new("espeak-ng").args(["-v", "en-us", QUESTION, "-w"]).arg(&question).status();
    assert!(spoken.unwrap().success());
    let more = std::env::var("INNKEEPER").unwrap_or_default();
    let words =
        ["question.wav", "--cold", "--millis", "2000"].into_iter().chain(more.split_whitespace());
    let arguments = Arguments {
        question,
        answer,
        ..Arguments::parse(lexopt::Parser::from_args(words)).unwrap()
    };

    let events = run(&arguments).unwrap();
    let letters = |text: &str| text.to_lowercase().replace(|it: char| !it.is_alphabetic(), "");
    assert!(matches!(&events[0], Event::Heard { text, .. } if letters(text) == letters(QUESTION)));
    assert!(events.iter().any(|it| matches!(it, Event::Action(_))));
    let sound = wav::read(&arguments.answer, SAMPLE_RATE).unwrap();
    assert!(sound.iter().any(|it| it.abs() > 0.05));
}
