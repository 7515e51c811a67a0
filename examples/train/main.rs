//! Trains a small character transformer on any text file. It saves as it goes, and resumes.

mod model;
#[cfg(test)]
mod tests;
mod text;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};
use torch::checkpoint::Checkpoint;
use torch::prelude::*;

use crate::model::{Config, Model};
use crate::text::Text;

const CONFIG: Config = Config { context: 32, width: 64, layers: 2, dropout: 0.1 };
const BATCH: usize = 16;
const LEARNING_RATE: f64 = 3e-3;
const STEPS_PER_REPORT: u64 = 10;
const STEPS_PER_SAVE: u64 = 100;

const USAGE: &str = "\
Usage: train [OPTIONS] TEXT_FILE

  --steps N          train until step N (default: 1000)
  --checkpoint FILE  where to save, and to resume from if it exists (default: train.safetensors)
  --sample N         how many characters to write at the end (default: 200)";

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<(), Box<dyn Error>> {
    use lexopt::prelude::*;
    let (mut path, mut steps, mut checkpoint, mut sample) =
        (None, 1000, PathBuf::from("train.safetensors"), 200usize);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("steps") => steps = parser.value()?.parse()?,
            Long("checkpoint") => checkpoint = parser.value()?.into(),
            Long("sample") => sample = parser.value()?.parse()?,
            Value(file) if path.is_none() => path = Some(PathBuf::from(file)),
            other => return Err(format!("{}\n\n{USAGE}", other.unexpected()).into()),
        }
    }
    let path = path.ok_or(USAGE)?;
    let text = Text::read(&path)?;
    if text.ids.len() <= CONFIG.context {
        return Err(torch::Error::file(
            path,
            format!(
                "it has {} characters, and training needs more than {}",
                text.ids.len(),
                CONFIG.context
            ),
        )
        .into());
    }

    let mut model = train(&text, CONFIG, steps, &checkpoint)?;
    model.eval();
    let mut written = text.ids[..CONFIG.context].to_vec();
    for _ in 0..sample {
        written.push(model.sample(&written)?);
    }
    println!("{}", written.iter().map(|&id| text.alphabet[id as usize]).collect::<String>());
    Ok(())
}

fn train(text: &Text, config: Config, steps: u64, path: &Path) -> Result<Model, Box<dyn Error>> {
    torch::Device::current()?.manual_seed(0);
    let model = Model::new(text.alphabet.len(), config);
    let mut optimizer = optim::Adam::adamw(&model, LEARNING_RATE);
    let alphabet = String::from_iter(&text.alphabet);
    let mut done = 0;
    if path.exists() {
        let hint = |cause: &dyn std::fmt::Display| {
            format!("{cause}\nTo start afresh, name another file with --checkpoint")
        };
        let notes = Checkpoint::new(&model)
            .optimizer(&optimizer)
            .load(path)
            .map_err(|error| hint(&error))?;
        match (notes.get("step").and_then(|step| step.parse().ok()), notes.get("alphabet")) {
            (Some(step), Some(saved)) if *saved == alphabet => done = step,
            _ => {
                return Err(hint(&torch::Error::file(
                    path,
                    "it was trained on other characters than this text's",
                ))
                .into());
            }
        }
        eprintln!("Resuming from step {done}");
    }

    let bar = ProgressBar::new(steps)
        .with_position(done)
        .with_style(ProgressStyle::with_template("{wide_bar} step {pos}/{len} {msg}, {eta} left")?);
    for step in done + 1..=steps {
        let loss = model.train_step(
            &mut optimizer,
            &text.windows(step, BATCH, config.context + 1),
            BATCH,
        )?;
        bar.set_position(step);
        // Only a report waits for the GPU.
        if step % STEPS_PER_REPORT == 0 || step == steps {
            bar.set_message(format!("loss {:.3}", loss.try_item::<f32>()?));
            if bar.is_hidden() {
                eprintln!("step {step}/{steps} {}", bar.message());
            }
        }
        if step % STEPS_PER_SAVE == 0 || step == steps {
            Checkpoint::new(&model)
                .optimizer(&optimizer)
                .note("step", step)
                .note("alphabet", &alphabet)
                .save(path)?;
        }
    }
    bar.finish();
    Ok(model)
}
