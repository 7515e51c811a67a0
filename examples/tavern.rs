//! Eight characters talk at 60 Hz, in one batch and under a budget of GPU time for each frame. It prints what they
//! say, and then how the budget held, how fast each spoke, and whether memory grew or anything was compiled. Last, the
//! player asks the innkeeper, and it counts the frames until the first token: alone, among the others, and with priority.
//!
//! `cargo run --release --example tavern -- [--model M] [--frames N] [--millis BUDGET] [--scene N] [--asks N] [--fast] [--check]`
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

    fn ask(&mut self, reply: &Reply) -> torch_llm::Result<()> {
        self.conversation.say(QUESTIONS[self.replies.len() % QUESTIONS.len()], reply)
    }

    /// If their reply has ended, gives its text and asks for the next.
    fn go_on(&mut self, reply: &Reply) -> torch_llm::Result<Option<String>> {
        let said = self.conversation.finish().map(|_| self.conversation.text());
        if said.is_some() {
            self.replies.push(self.conversation.tokens());
            self.ask(reply)?;
        }
        Ok(said)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let (mut name, mut frames, mut millis) =
        ("HuggingFaceTB/SmolLM2-135M-Instruct".into(), 1200_usize, 1.0_f64);
    let (mut scene, mut checks, mut parser) = (0, false, lexopt::Parser::from_env());
    let (mut period, mut asks) = (FRAME, 10);
    while let Some(argument) = parser.next()? {
        match argument {
            Long("model") => name = parser.value()?,
            Long("frames") => frames = parser.value()?.parse()?,
            Long("millis") => millis = parser.value()?.parse()?,
            Long("scene") => scene = parser.value()?.parse()?,
            Long("asks") => asks = parser.value()?.parse()?,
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
    let mut start = Instant::now();
    let mut frame = || {
        std::thread::sleep(period.saturating_sub(start.elapsed()));
        start = Instant::now();
        draw();
        engine.frame(|frame| device.record(frame, || dialogue.advance(budget))).map(|it| it.1)
    };
    for _ in 0..frames.max(2) {
        times.push(frame()?);
        memory.push(torch::memory_stats().active_bytes);
        for character in &mut cast {
            if let Some(said) = character.go_on(&reply)? {
                println!("{:>9}: {}", character.role, said.replace('\n', " "));
            }
        }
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
    if checks {
        check(&model, &cast, &reply)?;
    }

    let (hero, villagers) = cast.split_first_mut().expect("there is a cast");
    for (name, priority, count) in [("with priority", 1, 7), ("with none", 0, 7), ("alone", 0, 0)] {
        villagers[count..].iter_mut().for_each(|it| it.conversation.cancel());
        hero.conversation.set_priority(priority);
        let frame = || {
            frame()?;
            Ok(villagers[..count].iter_mut().try_for_each(|it| it.go_on(&reply).map(drop))?)
        };
        let waits = first_tokens(&mut hero.conversation, asks, &reply, frame)?;
        if let Some(most) = waits.iter().max() {
            let mean = waits.iter().sum::<usize>() as f64 / asks as f64;
            println!(
                "Frames until the innkeeper's first token, {name}: mean {mean:.1}, most {most}"
            );
        }
    }
    Ok(())
}

/// The frames from each of some questions to the first token of its reply.
fn first_tokens(
    hero: &mut Conversation,
    asks: usize,
    reply: &Reply,
    mut frame: impl FnMut() -> Result<(), Box<dyn Error>>,
) -> Result<Vec<usize>, Box<dyn Error>> {
    let mut waits = vec![0; asks];
    for (at, wait) in waits.iter_mut().enumerate() {
        // Only the question is new to the cache, and each comes at another point of the others' work.
        hero.truncate(1);
        hero.prefill()?;
        (0..20 + at).try_for_each(|_| frame())?;
        hero.say(QUESTIONS[at % QUESTIONS.len()], reply)?;
        while hero.tokens().is_empty() && hero.finish().is_none() {
            frame()?;
            *wait += 1;
        }
    }
    Ok(waits)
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
