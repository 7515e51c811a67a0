//! An innkeeper who hears a recording, answers with words and an action, and speaks the words into a file. Silero finds
//! the speech, Whisper writes it down, a language model answers in JSON, and Piper speaks each sentence as it comes. All
//! four run inside the frames of a game at 60 Hz, under one budget of GPU time. docs/voices.md describes it.

mod arguments;
mod character;
mod game;
mod listener;
mod phonemes;
mod script;
#[cfg(test)]
mod tests;
#[path = "../common/timed.rs"]
mod timed;
mod transcriber;
mod voice;
mod wav;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use self::arguments::Arguments;
use self::character::{Character, Event};
use self::game::{FRAMES_A_SECOND, Game};
use self::listener::{Listener, SAMPLE_RATE};
use self::transcriber::Transcriber;
use self::voice::Voice;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// `given`, or else the first of these files of a model on the Hub.
fn file(given: &Option<PathBuf>, repository: &str, files: &[&str]) -> Result<PathBuf> {
    Ok(given
        .clone()
        .map_or_else(|| torch_hub::fetch(repository, files).map(|it| it.join(files[0])), Ok)?)
}

fn read_json(path: &Path) -> Result<serde_json::Value> {
    let bytes = std::fs::read(path).map_err(|error| torch::Error::file(path, error))?;
    Ok(serde_json::from_slice(&bytes).map_err(|error| torch::Error::file(path, error))?)
}

fn load(arguments: &Arguments) -> Result<Character> {
    const VOICE: [&str; 2] = [
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json",
    ];
    let fetch_whisper = || torch_hub::fetch("Xenova/whisper-tiny.en", &transcriber::FILES);
    let voice = Voice::open(&file(&arguments.voice, "rhasspy/piper-voices", &VOICE)?)?;
    let listener = Listener::open(&file(
        &arguments.silero,
        "onnx-community/silero-vad",
        &["onnx/model.onnx"],
    )?)?;
    let transcriber =
        Transcriber::open(&arguments.whisper.clone().map_or_else(fetch_whisper, Ok)?)?;
    if !arguments.is_cold {
        listener.warm_up()?;
        transcriber.warm_up()?;
        voice.warm_up()?;
    }
    Character::new(listener, transcriber, &torch_llm::Model::open(&arguments.model)?, voice)
}

/// Gives all that happened.
fn run(arguments: &Arguments) -> Result<Vec<Event>> {
    let (start, mut game) = (Instant::now(), Game::open(arguments.budget, arguments.scene)?);
    let recording = wav::read(&arguments.question, SAMPLE_RATE)?;
    let mut character = load(arguments)?;
    // These frames stand for a loading screen. Until it has timed a kernel, the device takes it to be slow.
    if !arguments.is_cold {
        character.rehearse();
        game.play(&mut character, &[], |_, _| {})?;
    }
    character.meet_a_guest()?;
    game.play(&mut character, &[], |_, _| {})?;
    println!("Loaded on {} in {:.1?}", game.device.name(), start.elapsed());
    game.start_measuring();

    let (mut sound, mut events, sample_rate) = (Vec::new(), Vec::new(), character.sample_rate());
    for _ in 0..arguments.rounds {
        let (first_sample, mut end_of_speech) = (character.samples_heard(), None);
        game.play(&mut character, &recording, |frame, event| {
            print!("{frame:>5}  ");
            match &event {
                Event::Heard { text, end } => {
                    let end = end.saturating_sub(first_sample) * FRAMES_A_SECOND / SAMPLE_RATE;
                    println!("Heard {text:?}, which ended in frame {end}");
                    end_of_speech = Some(end);
                }
                Event::Sentence(text) => println!("Says {text:?}"),
                Event::Action(action) => println!("Does {action:?}"),
                Event::Sound(samples) => {
                    print!("Has {:.2} s of sound", samples.len() as f64 / f64::from(sample_rate));
                    match end_of_speech.take() {
                        Some(end) => println!(", {} frames after the end of speech", frame - end),
                        None => println!(),
                    }
                    sound.extend(samples);
                }
            }
            events.push(event);
        })?;
    }
    if sound.is_empty() {
        return Err(format!(
            "{} has no speech that could be answered",
            arguments.question.display()
        )
        .into());
    }
    wav::write(&arguments.answer, &sound, sample_rate)?;
    game.report();
    Ok(events)
}

fn main() -> ExitCode {
    let Err(error) = Arguments::parse(lexopt::Parser::from_env()).and_then(|it| run(&it)) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
