//! Eight characters talk at 60 Hz, in one batch and under a budget of GPU time for each frame. It prints what they
//! say, and then how the budget held, how fast each spoke, and whether memory grew or anything was compiled.
//!
//! `cargo run --release --example tavern -- [--model M] [--frames N] [--millis BUDGET] [--scene N] [--fast] [--check]`
//!
//! A GPU that idles for most of each frame lowers its clock. `--scene` keeps it busy, as a game's rendering would,
//! with N products of 2048×2048 a frame. `--fast` does not wait between frames.
//! `--check` runs in `F32` with no sampling, and compares each one's first reply with what they say alone.

#[path = "common/timed.rs"]
mod timed;

use std::error::Error;
use std::time::{Duration, Instant};

use lexopt::prelude::*;
use torch_llm::{Conversation, Dialogue, Limits, Model, Options, Precision, Reply};

use self::timed::{Engine, FRAME, percentile};

const SETTING: &str =
    "You are in a tavern by the harbour, on a stormy night. Answer in one or two sentences.";
const CAST: [&str; 8] =
    ["innkeeper", "smith", "guard", "bard", "sailor", "healer", "merchant", "thief"];
const QUESTIONS: [&str; 3] =
    ["What brings you here?", "Have you heard any news?", "Where can I find work?"];
const CONTEXT: usize = 384;

struct Character {
    role: &'static str,
    conversation: Conversation,
    replies: Vec<Vec<u32>>,
}

impl Character {
    fn new(dialogue: &Dialogue, role: &'static str, reply: &Reply) -> torch_llm::Result<Self> {
        let conversation = dialogue.conversation(&format!("{SETTING} You are the {role}."))?;
        let mut character = Self { role, conversation, replies: Vec::new() };
        character.ask(reply)?;
        Ok(character)
    }

    /// They remember their last exchange.
    fn ask(&mut self, reply: &Reply) -> torch_llm::Result<()> {
        let turn = self.replies.len();
        if turn > 1 {
            self.conversation.forget_oldest_turn();
        }
        self.conversation.say(QUESTIONS[turn % QUESTIONS.len()], &reply.clone().seed(turn as u64))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let (mut name, mut frames, mut millis) =
        ("HuggingFaceTB/SmolLM2-135M-Instruct".into(), 1200_usize, 1.0_f64);
    let (mut scene, mut checks, mut parser) = (0, false, lexopt::Parser::from_env());
    let mut period = FRAME;
    while let Some(argument) = parser.next()? {
        match argument {
            Long("model") => name = parser.value()?,
            Long("frames") => frames = parser.value()?.parse()?,
            Long("millis") => millis = parser.value()?.parse()?,
            Long("scene") => scene = parser.value()?.parse()?,
            Long("fast") => period = Duration::ZERO,
            Long("check") => checks = true,
            _ => return Err(argument.unexpected().into()),
        }
    }
    let (budget, (engine, device)) = (Duration::try_from_secs_f64(millis / 1e3)?, Engine::open()?);
    let model = Options::default()
        .precision(if checks { Precision::F32 } else { Precision::F16 })
        .open(name)?;
    let reply = if checks { Reply::greedy() } else { Reply::default() }.max_tokens(48);

    let mut dialogue = Dialogue::new(
        &model,
        Limits::default().seats(CAST.len()).context(CONTEXT).prompt_chunk(64),
    )?;
    println!(
        "{}: the dialogue takes {} MiB beside the weights",
        device.name(),
        dialogue.gpu_bytes() >> 20
    );
    let mut cast = CAST
        .iter()
        .map(|role| Character::new(&dialogue, role, &reply))
        .collect::<Result<Vec<_>, _>>()?;
    let scenery = torch::randn([if scene > 0 { 2048 } else { 1 }; 2]);
    let draw = || (0..scene).for_each(|_| drop(scenery.matmul(&scenery)));
    draw();
    let (compiled, began) = (torch::counters().pipelines_compiled, Instant::now());
    let (mut times, mut memory) = (Vec::new(), Vec::new());
    for _ in 0..frames.max(2) {
        let start = Instant::now();
        draw();
        times.push(engine.frame(|frame| device.record(frame, || dialogue.advance(budget)))?.1);
        memory.push(torch::memory_stats().active_bytes);
        for character in cast.iter_mut().filter(|it| it.conversation.finish().is_some()) {
            println!("{:>9}: {}", character.role, character.conversation.text().replace('\n', " "));
            character.replies.push(character.conversation.tokens());
            character.ask(&reply)?;
        }
        std::thread::sleep(period.saturating_sub(start.elapsed()));
    }

    let spoken = |it: &Character| it.replies.concat().len() + it.conversation.tokens().len();
    let slowest = cast.iter().map(spoken).min().unwrap_or(0) as f64 / began.elapsed().as_secs_f64();
    times.sort_by(f64::total_cmp);
    let [median, p99] = [0.5, 0.99].map(|share| percentile(&times, share));
    let [early, late] = <[_; 2]>::from(memory.split_at(memory.len() / 2))
        .map(|it| it.iter().max().copied().unwrap_or(0));
    println!(
        "\nGPU time in {} frames, under a budget of {millis} ms: median {median:.3} ms, p99 {p99:.3} ms",
        times.len()
    );
    println!("The slowest character got {slowest:.1} tokens a second");
    println!("Most memory in the first half and in the second: {early} and {late} bytes");
    println!("Kernels compiled meanwhile: {}", torch::counters().pipelines_compiled - compiled);
    if checks { check(&model, &cast, &reply) } else { Ok(()) }
}

/// Says whether each first reply is the one that is given alone.
fn check(model: &Model, cast: &[Character], reply: &Reply) -> Result<(), Box<dyn Error>> {
    let mut dialogue = Dialogue::new(model, Limits::default().context(CONTEXT).prompt_chunk(64))?;
    for character in cast {
        let alone = Character::new(&dialogue, character.role, reply)?;
        while dialogue.is_busy() {
            dialogue.wait()?;
        }
        let together = character
            .replies
            .first()
            .ok_or("someone has not finished a reply; give it more frames")?;
        let alone = alone.conversation.tokens();
        match alone.iter().zip(together).position(|(a, b)| a != b) {
            None if alone.len() == together.len() => {
                println!("The {} says the same alone", character.role)
            }
            at => println!(
                "The {} parts from that at token {}",
                character.role,
                at.unwrap_or(alone.len().min(together.len()))
            ),
        }
    }
    Ok(())
}
