//! Streams text from GPT-2, then prints its speed, its time per layer and its memory.

#[path = "../common/hub.rs"]
mod hub;
mod model;
#[cfg(test)]
mod tests;
mod weights;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use tokenizers::Tokenizer;
use torch::profiler::{Column, GroupBy};

use crate::model::{Cache, Config, Gpt2};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const REPOSITORY: &str = "openai-community/gpt2";
const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];
const END_OF_TEXT: &str = "<|endoftext|>";

const USAGE: &str = "\
Usage: gpt2 [OPTIONS] PROMPT

  --model DIR       a local copy, with config.json, tokenizer.json and model.safetensors
                    (default: fetch openai-community/gpt2)
  --tokens N        how many tokens to add (default: 32)
  --temperature T   sample, more freely as T grows (default: 0, which is greedy)
  --seed N          the seed for sampling and for --random-weights (default: 0)
  --random-weights  measure speed with no download; each byte of PROMPT is a token";

struct Arguments {
    prompt: String,
    model: Option<PathBuf>,
    tokens: usize,
    temperature: f32,
    seed: u64,
    random_weights: bool,
}

fn parse_arguments() -> std::result::Result<Option<Arguments>, lexopt::Error> {
    use lexopt::prelude::*;
    let (mut prompt, mut model, mut tokens, mut temperature, mut seed, mut random_weights) =
        (None, None, 32, 0.0f32, 0, false);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("model") => model = Some(parser.value()?.into()),
            Long("tokens") => tokens = parser.value()?.parse()?,
            Long("temperature") => temperature = parser.value()?.parse()?,
            Long("seed") => seed = parser.value()?.parse()?,
            Long("random-weights") => random_weights = true,
            Long("help") | Short('h') => return Ok(None),
            Value(text) if prompt.is_none() => prompt = Some(text.string()?),
            other => return Err(other.unexpected()),
        }
    }
    if tokens == 0 || !(temperature >= 0.0 && temperature.is_finite()) {
        return Err("--tokens must be at least 1, and --temperature at least 0".into());
    }
    Ok(Some(Arguments {
        prompt: prompt.ok_or("a prompt is needed")?,
        model,
        tokens,
        temperature,
        seed,
        random_weights,
    }))
}

fn main() -> ExitCode {
    let outcome = match parse_arguments() {
        Ok(Some(arguments)) => run(&arguments),
        Ok(None) => writeln!(std::io::stdout(), "{USAGE}").map_err(Into::into),
        Err(error) => Err(format!("{error}\n\n{USAGE}").into()),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn load(arguments: &Arguments) -> Result<(Gpt2, Option<Tokenizer>)> {
    if arguments.random_weights {
        return Ok((weights::seeded(Config::SMALL)?, None));
    }
    let directory = arguments.model.clone().map_or_else(|| hub::fetch(REPOSITORY, &FILES), Ok)?;
    let path = directory.join("tokenizer.json");
    let tokenizer = Tokenizer::from_file(&path).map_err(|error| torch::Error::file(path, error))?;
    Ok((weights::from_directory(&directory)?, Some(tokenizer)))
}

fn run(arguments: &Arguments) -> Result<()> {
    let device = torch::Device::current()?;
    device.manual_seed(arguments.seed);
    let (model, tokenizer) = load(arguments)?;
    let end_of_text = tokenizer.as_ref().and_then(|tokenizer| tokenizer.token_to_id(END_OF_TEXT));
    let mut prompt = match &tokenizer {
        Some(tokenizer) => tokenizer
            .encode(&*arguments.prompt, false)
            .map_err(|error| error.to_string())?
            .get_ids()
            .to_vec(),
        None => arguments.prompt.bytes().map(u32::from).collect(),
    };
    if prompt.is_empty() {
        prompt.push(end_of_text.unwrap_or(0));
    }
    let (positions, limit) =
        (prompt.len().saturating_add(arguments.tokens), model.config.positions);
    if positions > limit {
        return Err(format!(
            "the prompt's {} tokens and --tokens {} are more than the model's {limit}",
            prompt.len(),
            arguments.tokens
        )
        .into());
    }

    let mut out = std::io::stdout().lock();
    write!(out, "{}", arguments.prompt)?;
    let mut text = tokenizer.as_ref().map(|tokenizer| tokenizer.decode_stream(true));
    let mut cache = model.cache(positions);
    let mut marks = vec![Mark::now()];
    for token in generate(&model, &mut cache, &prompt, arguments.temperature).take(arguments.tokens)
    {
        let token = token?;
        marks.push(Mark::now());
        if Some(token) == end_of_text {
            break;
        }
        match &mut text {
            // A character may take several tokens.
            Some(text) => write!(
                out,
                "{}",
                text.step(token).map_err(|error| error.to_string())?.unwrap_or_default()
            )?,
            None => write!(out, " {token}")?,
        }
        out.flush()?;
    }

    writeln!(out, "\n\n{}\n{}", device.name(), speed(&marks, prompt.len()))?;
    // One more step, so that profiling does not touch the figures above.
    let (step, profile) = torch::profiler::profile(|| {
        model.next_token(&prompt[..1], &mut cache, arguments.temperature)
    });
    step?;
    writeln!(
        out,
        "\nOne more token, profiled:\n{}\n\n{}",
        profile.key_averages_by(GroupBy::Span).sort_by(Column::Name),
        torch::memory_summary()
    )?;
    Ok(())
}

/// The tokens that follow `prompt`, for as long as the cache has room.
fn generate(
    model: &Gpt2,
    cache: &mut Cache,
    prompt: &[u32],
    temperature: f32,
) -> impl Iterator<Item = torch::Result<u32>> {
    let mut input = prompt.to_vec();
    std::iter::repeat_with(move || {
        let token = model.next_token(&input, cache, temperature)?.try_item::<i32>()? as u32;
        input = vec![token];
        Ok(token)
    })
}

/// The clock and the counts, as a token arrives.
struct Mark {
    time: Instant,
    counters: torch::Counters,
    memory: torch::MemoryStats,
}

impl Mark {
    fn now() -> Self {
        Self { time: Instant::now(), counters: torch::counters(), memory: torch::memory_stats() }
    }
}

/// The first token compiles the prompt's kernels and the second those of decoding.
fn speed(marks: &[Mark], prompt_tokens: usize) -> String {
    let first = format!(
        "First token: {:.2?} for a prompt of {prompt_tokens}, with compilation",
        marks[1].time - marks[0].time
    );
    let [_, _, warm, .., last] = marks else {
        return format!("{first}\nTokens a second are measured from the third token on");
    };
    let tokens = marks.len() as u64 - 3;
    format!(
        "{first}\nFrom the third token on: {:.1} tokens/s, {} dispatches a token, {} pipelines compiled, {} buffers created, active memory {:+} bytes",
        tokens as f64 / (last.time - warm.time).as_secs_f64(),
        (last.counters.dispatches - warm.counters.dispatches) / tokens,
        last.counters.pipelines_compiled - warm.counters.pipelines_compiled,
        last.memory.device_allocs - warm.memory.device_allocs,
        last.memory.active_bytes as i64 - warm.memory.active_bytes as i64,
    )
}
