//! Tokens a second, as `llama-bench` counts them, with every token delivered to its conversation.

use std::time::{Duration, Instant};

use torch::profiler::GroupBy;
use torch_llm::{Dialogue, Limits, Model};

use crate::Result;
use crate::arguments::Arguments;

pub(crate) fn run(model: &Model, arguments: &Arguments) -> Result {
    let Arguments { prompt_tokens, depth, batch, .. } = *arguments;
    let tokens = arguments.tokens.unwrap_or(128);
    let context = depth.saturating_add(prompt_tokens.max(tokens)).saturating_add(1);
    let mut dialogue = Dialogue::new(
        model,
        Limits::default().seats(batch).context(context).prompt_chunk(prompt_tokens.clamp(16, 512)),
    )?;
    let mut seats: Vec<_> =
        (0..batch).map(|_| dialogue.conversation("")).collect::<torch_llm::Result<_>>()?;

    // Each seat keeps `depth` tokens. Those that follow differ in each call, so that no cache has them.
    let mut calls = 0;
    let mut rate = |new: usize, drawn: usize, counted: usize| -> Result<f64> {
        let (start, reply) =
            (Instant::now(), arguments.reply.clone().max_tokens(drawn).ignore_end_tokens());
        calls += 1;
        for (seat, conversation) in seats.iter_mut().enumerate() {
            let id = |at: usize| {
                ((at * 7919 + seat + if at < depth { 0 } else { calls * batch })
                    % model.vocabulary()) as u32
            };
            conversation.complete(&(0..depth + new).map(id).collect::<Vec<_>>(), &reply)?;
        }
        while dialogue.is_busy() {
            dialogue.wait()?;
        }
        Ok((batch * counted) as f64 / start.elapsed().as_secs_f64())
    };
    let (rounds, warm_up) = match torch::Device::current()?.is_software() {
        true => (1, Duration::ZERO),
        false => (5, Duration::from_millis(500)),
    };
    let mut median = |new, drawn, counted| -> Result<f64> {
        // The first round fills the depth. A GPU that has idled while kernels were compiled is slow to raise its clock.
        rate(new, drawn, counted)?;
        let start = Instant::now();
        while start.elapsed() < warm_up {
            rate(new, drawn, counted)?;
        }
        let mut rates: Vec<_> =
            (0..rounds).map(|_| rate(new, drawn, counted)).collect::<Result<_>>()?;
        rates.sort_by(f64::total_cmp);
        if arguments.profile {
            let (outcome, profile) = torch::profiler::profile(|| rate(new, drawn.min(16), counted));
            outcome?;
            eprintln!("{}\n", profile.key_averages_by(GroupBy::Op));
        }
        Ok(rates[rounds / 2])
    };
    let prompt = if prompt_tokens > 0 { median(prompt_tokens, 1, prompt_tokens)? } else { 0.0 };
    let decode = if tokens > 0 { median(1, tokens, tokens)? } else { 0.0 };
    println!("{{\"prompt\": {prompt:.1}, \"decode\": {decode:.1}}}");
    Ok(())
}
