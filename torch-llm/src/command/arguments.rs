//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use lexopt::prelude::*;
use torch::Quantization;
use torch_llm::{Precision, Reply};

pub(crate) const USAGE: &str = "\
usage: torch-llm chat     --model M [--system TEXT] [--context N] [--tokens N] [SAMPLING] [HOLD]
       torch-llm complete --model M (--ids 1,2,3 | --prompt TEXT) [--tokens N] [HOLD]
       torch-llm tokenize --model M --prompt TEXT
       torch-llm logits   --model M (--ids 1,2,3 | --prompt TEXT) [--output FILE.npy]
       torch-llm bench    --model M [--prompt N] [--tokens N] [--depth N] [--batch N] [--profile] [--millis BUDGET] [SAMPLING] [HOLD]

M is a .gguf file, a Hugging Face directory, or a name on the Hub, as owner/model[@revision].
Each also takes --dtype f16|f32|int8|int4.
SAMPLING is any of --temperature T --top-k K --top-p P --min-p P --penalty R --seed N. A K of 0 is all.
chat has the model's own unless given, and bench is greedy with a K of 40.
HOLD is --regex R or --json-schema FILE.";

/// What replies are held to.
pub(crate) enum Hold {
    Regex(String),
    Schema(PathBuf),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Command {
    Chat,
    Complete,
    Tokenize,
    Logits,
    Bench,
}

pub(crate) struct Arguments {
    pub(crate) command: Command,
    pub(crate) model: PathBuf,
    pub(crate) precision: Precision,
    pub(crate) ids: Option<Vec<u32>>,
    pub(crate) prompt: Option<String>,
    pub(crate) tokens: Option<usize>,
    pub(crate) context: Option<usize>,
    pub(crate) system: String,
    pub(crate) reply: Reply,
    pub(crate) hold: Option<Hold>,
    /// The GPU time of a frame, if there are frames.
    pub(crate) budget: Option<Duration>,
    pub(crate) output: PathBuf,
    pub(crate) prompt_tokens: usize,
    pub(crate) depth: usize,
    pub(crate) batch: usize,
    pub(crate) profile: bool,
}

impl Arguments {
    /// `None` if help is wanted.
    pub(crate) fn parse() -> Result<Option<Self>, lexopt::Error> {
        let mut parser = lexopt::Parser::from_env();
        let command = match parser.next()? {
            Some(Short('h') | Long("help")) => return Ok(None),
            Some(Value(name)) => match &*name.string()? {
                "chat" => Command::Chat,
                "complete" => Command::Complete,
                "tokenize" => Command::Tokenize,
                "logits" => Command::Logits,
                "bench" => Command::Bench,
                other => return Err(format!("there is no command {other:?}").into()),
            },
            _ => return Err("a command is missing".into()),
        };
        let (is_chat, is_bench) = (command == Command::Chat, command == Command::Bench);
        let samples = is_chat || is_bench;
        let replies = samples || command == Command::Complete;
        let mut it = Self {
            command,
            model: PathBuf::new(),
            precision: Precision::default(),
            ids: None,
            prompt: None,
            tokens: None,
            context: None,
            system: String::new(),
            reply: if is_chat { Reply::default() } else { Reply::greedy().top_k(40) },
            hold: None,
            budget: None,
            output: "logits.npy".into(),
            prompt_tokens: 512,
            depth: 0,
            batch: 1,
            profile: false,
        };
        while let Some(argument) = parser.next()? {
            match argument {
                Short('h') | Long("help") => return Ok(None),
                Long("model") => it.model = parser.value()?.into(),
                Long("dtype") => it.precision = parser.value()?.parse_with(precision)?,
                Long("tokens") => it.tokens = Some(parser.value()?.parse()?),
                Long("ids") if !samples => {
                    it.ids =
                        Some(parser.value()?.parse_with(|ids| {
                            ids.split(',').map(|id| id.trim().parse()).collect()
                        })?);
                }
                Long("prompt") if !samples => it.prompt = Some(parser.value()?.string()?),
                Long("output") if command == Command::Logits => it.output = parser.value()?.into(),
                Long("system") if is_chat => it.system = parser.value()?.string()?,
                Long("context") if is_chat => it.context = Some(parser.value()?.parse()?),
                Long("prompt") if is_bench => it.prompt_tokens = parser.value()?.parse()?,
                Long("depth") if is_bench => it.depth = parser.value()?.parse()?,
                Long("batch") if is_bench => it.batch = parser.value()?.parse()?,
                Long("profile") if is_bench => it.profile = true,
                Long("millis") if is_bench => {
                    let millis: f64 = parser.value()?.parse()?;
                    let budget = Duration::try_from_secs_f64(millis / 1e3);
                    it.budget = Some(budget.map_err(|_| format!("{millis} ms is no budget"))?);
                }
                Long("regex" | "json-schema") if it.hold.is_some() => {
                    return Err("it takes one --regex or --json-schema at most".into());
                }
                Long("regex") if replies => it.hold = Some(Hold::Regex(parser.value()?.string()?)),
                Long("json-schema") if replies => {
                    it.hold = Some(Hold::Schema(parser.value()?.into()))
                }
                Long("temperature") if samples => {
                    it.reply = it.reply.temperature(parser.value()?.parse()?)
                }
                Long("top-k") if samples => it.reply = it.reply.top_k(parser.value()?.parse()?),
                Long("top-p") if samples => it.reply = it.reply.top_p(parser.value()?.parse()?),
                Long("min-p") if samples => it.reply = it.reply.min_p(parser.value()?.parse()?),
                Long("penalty") if samples => {
                    it.reply = it.reply.repetition_penalty(parser.value()?.parse()?, 64)
                }
                Long("seed") if samples => it.reply = it.reply.seed(parser.value()?.parse()?),
                other => return Err(other.unexpected()),
            }
        }
        if it.model.as_os_str().is_empty() {
            return Err("--model is missing".into());
        }
        if !samples && it.ids.is_some() == it.prompt.is_some() {
            return Err("it takes one of --ids and --prompt".into());
        }
        Ok(Some(it))
    }

    /// Its reply, held to what it names.
    pub(crate) fn held_reply(&self) -> Result<Reply, String> {
        let reply = self.reply.clone();
        match &self.hold {
            None => Ok(reply),
            Some(Hold::Regex(regex)) => Ok(reply.regex(regex)),
            Some(Hold::Schema(path)) => std::fs::read_to_string(path)
                .map(|schema| reply.json_schema(schema.trim_start_matches('\u{feff}')))
                .map_err(|error| format!("{}: {error}", path.display())),
        }
    }
}

fn precision(name: &str) -> Result<Precision, &'static str> {
    match name {
        "f32" => Ok(Precision::F32),
        "f16" => Ok(Precision::F16),
        "int8" => Ok(Precision::Quantized(Quantization::Int8)),
        "int4" => Ok(Precision::Quantized(Quantization::Int4)),
        _ => Err("it is none of f32, f16, int8 and int4"),
    }
}
