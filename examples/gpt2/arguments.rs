//! The command line.

use std::path::PathBuf;

use lexopt::prelude::*;
use torch::DType;

use crate::matrix::Precision;

pub(crate) const USAGE: &str = "\
Usage: gpt2 [OPTIONS] PROMPT

  --model DIR       a local copy, with config.json, tokenizer.json and model.safetensors
                    (default: fetch openai-community/gpt2)
  --dtype TYPE      that of the weights: f32, f16, int8 or int4 (default: f32)
  --tokens N        how many tokens to add (default: 32)
  --temperature T   sample, more freely as T grows (default: 0, which is greedy)
  --seed N          the seed for sampling and for --random-weights (default: 0)
  --perplexity      give the perplexity of PROMPT, and add nothing to it
  --random-weights  measure speed with no download; each byte of PROMPT is a token";

pub(crate) struct Arguments {
    pub(crate) prompt: String,
    pub(crate) model: Option<PathBuf>,
    pub(crate) precision: Precision,
    pub(crate) tokens: usize,
    pub(crate) temperature: f32,
    pub(crate) seed: u64,
    pub(crate) perplexity: bool,
    pub(crate) random_weights: bool,
}

/// `None` if help was asked for.
pub(crate) fn parse() -> Result<Option<Arguments>, lexopt::Error> {
    let mut arguments = Arguments {
        prompt: String::new(),
        model: None,
        precision: Precision::Float(DType::F32),
        tokens: 32,
        temperature: 0.0,
        seed: 0,
        perplexity: false,
        random_weights: false,
    };
    let (mut parser, mut prompt) = (lexopt::Parser::from_env(), None);
    while let Some(argument) = parser.next()? {
        match argument {
            Long("model") => arguments.model = Some(parser.value()?.into()),
            Long("dtype") => arguments.precision = parser.value()?.parse()?,
            Long("tokens") => arguments.tokens = parser.value()?.parse()?,
            Long("temperature") => arguments.temperature = parser.value()?.parse()?,
            Long("seed") => arguments.seed = parser.value()?.parse()?,
            Long("perplexity") => arguments.perplexity = true,
            Long("random-weights") => arguments.random_weights = true,
            Long("help") | Short('h') => return Ok(None),
            Value(text) if prompt.is_none() => prompt = Some(text.string()?),
            other => return Err(other.unexpected()),
        }
    }
    if arguments.tokens == 0 || !(0.0..f32::INFINITY).contains(&arguments.temperature) {
        return Err("--tokens must be at least 1, and --temperature at least 0".into());
    }
    Ok(Some(Arguments { prompt: prompt.ok_or("a prompt is needed")?, ..arguments }))
}
