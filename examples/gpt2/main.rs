//! Streams text from GPT-2, then prints its speed, its time per layer and its memory.

mod arguments;
mod matrix;
mod model;
#[cfg(test)]
mod tests;
mod weights;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use tokenizers::Tokenizer;
use torch::profiler::{Column, GroupBy};

use crate::arguments::{Arguments, USAGE};
use crate::model::{Cache, Config, Gpt2};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const REPOSITORY: &str = "openai-community/gpt2";
const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];
const END_OF_TEXT: &str = "<|endoftext|>";

fn main() -> ExitCode {
    let outcome = match arguments::parse() {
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
        return Ok((weights::seeded(Config::SMALL, arguments.precision)?, None));
    }
    let directory =
        arguments.model.clone().map_or_else(|| torch_hub::fetch(REPOSITORY, &FILES), Ok)?;
    let path = directory.join("tokenizer.json");
    let tokenizer = weights::read_text(&path)?.parse::<Tokenizer>();
    let tokenizer = tokenizer.map_err(|error| torch::Error::file(path, error))?;
    Ok((weights::from_directory(&directory, arguments.precision)?, Some(tokenizer)))
}

fn run(arguments: &Arguments) -> Result<()> {
    let device = torch::Device::current()?;
    device.manual_seed(arguments.seed);
    let (model, tokenizer) = load(arguments)?;
    let weights = device.memory_stats().num_bytes as f64 / f64::from(1 << 20);
    let end_of_text = tokenizer.as_ref().and_then(|tokenizer| tokenizer.token_to_id(END_OF_TEXT));
    let mut prompt = match &tokenizer {
        Some(tokenizer) => tokenizer
            .encode(&*arguments.prompt, false)
            .map_err(|error| error.to_string())?
            .get_ids()
            .to_vec(),
        None => arguments.prompt.bytes().map(u32::from).collect(),
    };
    let mut out = std::io::stdout().lock();
    if arguments.perplexity {
        let (tokens, limit) = (prompt.len(), model.config.positions);
        if !(2..=limit).contains(&tokens) {
            return Err(format!(
                "--perplexity takes 2 to {limit} tokens, and the prompt has {tokens}"
            )
            .into());
        }
        let perplexity = model.perplexity(&prompt)?.try_item::<f32>()?;
        return Ok(writeln!(
            out,
            "Weights: {weights:.0} MiB\nPerplexity of {tokens} tokens: {perplexity:.2}"
        )?);
    }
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

    writeln!(
        out,
        "\n\n{}\nWeights: {weights:.0} MiB\n{}",
        device.name(),
        speed(&marks, prompt.len())
    )?;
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
