//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use lexopt::prelude::*;

use crate::Result;

const USAGE: &str = "usage: innkeeper QUESTION.wav [--out ANSWER.wav] [--millis BUDGET] [--rounds N] [--scene N] [--cold]
                 [--model M] [--silero FILE] [--whisper FOLDER] [--voice FILE]";

pub(crate) struct Arguments {
    pub(crate) question: PathBuf,
    pub(crate) answer: PathBuf,
    pub(crate) budget: Duration,
    /// How often the question is asked.
    pub(crate) rounds: usize,
    /// How many products of 2048×2048 stand for a frame's rendering.
    pub(crate) scene: usize,
    /// Whether loading leaves out the warm-up and the rehearsal.
    pub(crate) is_cold: bool,
    pub(crate) model: PathBuf,
    pub(crate) silero: Option<PathBuf>,
    pub(crate) whisper: Option<PathBuf>,
    pub(crate) voice: Option<PathBuf>,
}

impl Arguments {
    pub(crate) fn parse(mut parser: lexopt::Parser) -> Result<Self> {
        let mut all = Self {
            question: PathBuf::new(),
            answer: "answer.wav".into(),
            budget: Duration::from_millis(2),
            rounds: 1,
            scene: 0,
            is_cold: false,
            model: "HuggingFaceTB/SmolLM2-135M-Instruct".into(),
            silero: None,
            whisper: None,
            voice: None,
        };
        while let Some(argument) = parser.next()? {
            match argument {
                Value(path) if all.question.as_os_str().is_empty() => all.question = path.into(),
                Long("out") => all.answer = parser.value()?.into(),
                Long("millis") => {
                    all.budget =
                        Duration::try_from_secs_f64(parser.value()?.parse::<f64>()? / 1e3)?;
                }
                Long("rounds") => all.rounds = parser.value()?.parse()?,
                Long("scene") => all.scene = parser.value()?.parse()?,
                Long("cold") => all.is_cold = true,
                Long("model") => all.model = parser.value()?.into(),
                Long("silero") => all.silero = Some(parser.value()?.into()),
                Long("whisper") => all.whisper = Some(parser.value()?.into()),
                Long("voice") => all.voice = Some(parser.value()?.into()),
                _ => return Err(format!("{}\n{USAGE}", argument.unexpected()).into()),
            }
        }
        match all.question.as_os_str().is_empty() {
            true => Err(USAGE.into()),
            false if all.budget.is_zero() || all.rounds == 0 => {
                Err("the budget and the rounds must be over 0".into())
            }
            false => Ok(all),
        }
    }
}
