//! Tokens a second, as `llama-bench` counts them, with every token delivered to its conversation.

use std::time::{Duration, Instant};

use torch::profiler::GroupBy;
use torch_llm::{Dialogue, Limits, Model, Reply};

use crate::Result;
use crate::arguments::Arguments;

const FRAME: Duration = Duration::from_nanos(16_666_667);

/// Works until every reply has ended: in frames at 60 Hz if they have a budget.
fn finish(dialogue: &mut Dialogue, budget: Option<Duration>) -> Result {
    while dialogue.is_busy() {
        let Some(budget) = budget else {
            dialogue.wait()?;
            continue;
        };
        let start = Instant::now();
        dialogue.advance(budget)?;
        std::thread::sleep(FRAME.saturating_sub(start.elapsed()));
    }
    Ok(())
}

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
    // It counts the `new` tokens of each prompt, or with none to count, those that are drawn after one.
    let mut rate = |new: Option<usize>, reply: &Reply| -> Result<f64> {
        let start = Instant::now();
        calls += 1;
        for (seat, conversation) in seats.iter_mut().enumerate() {
            let id = |at: usize| {
                ((at * 7919 + seat + if at < depth { 0 } else { calls * batch })
                    % model.vocabulary()) as u32
            };
            let prompt: Vec<_> = (0..depth + new.unwrap_or(1)).map(id).collect();
            conversation.complete(&prompt, reply)?;
        }
        finish(&mut dialogue, arguments.budget)?;
        let counted: usize = seats.iter().map(|it| new.unwrap_or_else(|| it.tokens().len())).sum();
        Ok(counted as f64 / start.elapsed().as_secs_f64())
    };
    let (rounds, warm_up) = match torch::Device::current()?.is_software() {
        true => (1, Duration::ZERO),
        false => (5, Duration::from_millis(500)),
    };
    // The replies take turns, since the GPU's clock drifts.
    let mut medians = |new, drawn: usize, replies: &[Reply]| -> Result<Vec<f64>> {
        let endless = |reply: &Reply| reply.clone().max_tokens(drawn).ignore_end_tokens();
        let replies = Vec::from_iter(replies.iter().map(endless));
        let mut round = || replies.iter().map(|it| rate(new, it)).collect::<Result<Vec<_>>>();
        // The first round fills the depth. A GPU that has idled while kernels were compiled is slow to raise its clock.
        round()?;
        let start = Instant::now();
        while start.elapsed() < warm_up {
            round()?;
        }
        let all: Vec<_> = (0..rounds).map(|_| round()).collect::<Result<_>>()?;
        for reply in replies.iter().filter(|_| arguments.profile) {
            let short = reply.clone().max_tokens(drawn.min(16));
            let (outcome, profile) = torch::profiler::profile(|| rate(new, &short));
            outcome?;
            eprintln!("{}\n", profile.key_averages_by(GroupBy::Op));
        }
        let median = |at: usize| {
            let mut rates = Vec::from_iter(all.iter().map(|round| round[at]));
            rates.sort_by(f64::total_cmp);
            rates[rounds / 2]
        };
        Ok((0..replies.len()).map(median).collect())
    };
    let replies = [arguments.reply.clone(), arguments.held_reply()?];
    let replies = &replies[..1 + usize::from(arguments.hold.is_some())];
    let prompt =
        if prompt_tokens > 0 { medians(Some(prompt_tokens), 1, &replies[..1])?[0] } else { 0.0 };
    let decoding = if tokens > 0 { medians(None, tokens, replies)? } else { vec![0.0] };
    let mut rates = format!("\"prompt\": {prompt:.1}");
    for (name, rate) in ["decode", "held"].iter().zip(decoding) {
        rates += &format!(", \"{name}\": {rate:.1}");
    }
    println!("{{{rates}}}");
    Ok(())
}
