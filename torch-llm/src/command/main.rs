//! The `torch-llm` command.

mod arguments;
mod bench;

use std::error::Error;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use torch_llm::{Conversation, Dialogue, Finish, Limits, Model, Options};

use self::arguments::{Arguments, Command};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let arguments = match Arguments::parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            eprintln!("error: {error}\n\n{}", arguments::USAGE);
            return ExitCode::from(2);
        }
    };
    match arguments
        .map_or_else(|| Ok(writeln!(io::stdout(), "{}", arguments::USAGE)?), |it| run(&it))
    {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading has seen enough.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments) -> Result {
    let model = Options::default().precision(arguments.precision).open(&arguments.model)?;
    let prompt = || match (&arguments.ids, &arguments.prompt) {
        (Some(ids), _) => Ok(ids.clone()),
        (None, text) => model.encode(text.as_deref().unwrap_or("")),
    };
    match arguments.command {
        Command::Chat => chat(&model, arguments),
        Command::Complete => complete(&model, &prompt()?, arguments),
        Command::Tokenize => print_ids(&prompt()?),
        Command::Logits => logits(&model, &prompt()?, arguments),
        Command::Bench => bench::run(&model, arguments),
    }
}

fn logits(model: &Model, ids: &[u32], arguments: &Arguments) -> Result {
    let scores = model.logits(ids)?;
    if !scores.isfinite().all().try_to_vec::<bool>()?[0] {
        return Err("the model's scores are not finite; its weights may be damaged".into());
    }
    Ok(torch::npy::save(&arguments.output, &scores)?)
}

fn print_ids(ids: &[u32]) -> Result {
    Ok(writeln!(io::stdout(), "{}", ids.iter().map(u32::to_string).collect::<Vec<_>>().join(","))?)
}

/// Prints the reply as it comes.
fn stream(dialogue: &mut Dialogue, conversation: &mut Conversation) -> Result {
    let mut out = io::stdout();
    while conversation.finish().is_none() {
        dialogue.wait()?;
        write!(out, "{}", conversation.take_text())?;
        out.flush()?;
    }
    Ok(writeln!(out)?)
}

fn chat(model: &Model, arguments: &Arguments) -> Result {
    // A model that cannot chat says so before the user has typed anything.
    model.encode("")?;
    let reply = arguments.held_reply()?.max_tokens(arguments.tokens.unwrap_or(512));
    let context = arguments.context.unwrap_or(model.context().min(2048));
    let mut dialogue = Dialogue::new(model, Limits::default().context(context).prompt_chunk(64))?;
    let mut conversation = dialogue.conversation(&arguments.system)?;
    dialogue.prepare(&reply, &[])?;
    loop {
        if io::stdin().is_terminal() {
            eprint!("> ");
        }
        let mut line = String::new();
        if io::stdin().read_line(&mut line)? == 0 {
            return Ok(());
        }
        if line.trim().is_empty() {
            continue;
        }
        conversation.say(line.trim(), &reply)?;
        stream(&mut dialogue, &mut conversation)?;
        warn_if_cut_short(&conversation, arguments);
    }
}

fn warn_if_cut_short(conversation: &Conversation, arguments: &Arguments) {
    if arguments.hold.is_some() && conversation.finish() != Some(Finish::Match) {
        eprintln!("warning: the reply ran out of tokens, and may not fit what it is held to");
    }
}

fn complete(model: &Model, ids: &[u32], arguments: &Arguments) -> Result {
    let tokens = arguments.tokens.unwrap_or(if arguments.hold.is_some() { 512 } else { 32 });
    let reply = arguments.held_reply()?.max_tokens(tokens).ignore_end_tokens();
    let limits = Limits::default()
        .context(ids.len().saturating_add(tokens))
        .prompt_chunk(ids.len().clamp(1, 512));
    let mut dialogue = Dialogue::new(model, limits)?;
    let mut conversation = dialogue.conversation("")?;
    conversation.complete(ids, &reply)?;
    if arguments.ids.is_none() {
        stream(&mut dialogue, &mut conversation)?;
    }
    while dialogue.is_busy() {
        dialogue.wait()?;
    }
    warn_if_cut_short(&conversation, arguments);
    print_ids(&conversation.tokens())
}
