//! How a model writes a tool call, as its template shows it.

use serde_json::{Value, json};

use super::Tokenizer;
use crate::message::object;
use crate::{Message, Result, Role, Tool, ToolCall};

/// A call is `before`, the tool's name, `between`, the arguments in JSON, and `after`.
pub(crate) struct CallFormat {
    pub(crate) before: String,
    pub(crate) between: String,
    pub(crate) after: String,
    /// Whether the template knows of tools. Otherwise they are written into plain messages.
    pub(super) is_native: bool,
}

/// What a call starts with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Opener {
    Control(u32),
    /// A reply that starts with this character is a call.
    Character(char),
}

/// The name and the arguments of the call that shows a template's format.
const NAME: &str = "Dingo";
const ARGUMENTS: [&str; 2] = [r#"{"Echidna": "Ferret"}"#, r#"{"Echidna":"Ferret"}"#];

impl CallFormat {
    /// The format that most open models have been trained on.
    pub(super) fn usual() -> Self {
        let [before, between, after] =
            ["<tool_call>\n{\"name\": \"", "\", \"arguments\": ", "}\n</tool_call>"]
                .map(From::from);
        Self { before, between, after, is_native: false }
    }

    /// A tool, and a message that calls it.
    pub(super) fn example() -> (Tool, Message) {
        let schema = json!({ "type": "object", "properties": { "Echidna": { "type": "string", "description": "" } } });
        let tool_call = Some(ToolCall::new(NAME, ARGUMENTS[0]));
        (Tool::new(NAME, "Gecko", schema), Message { tool_call, ..Message::assistant("") })
    }

    /// From a template's text for [`Self::example`], and for the same chat with `answer` in place of the call.
    pub(super) fn shown(called: &str, answered: &str, answer: &str) -> Option<Self> {
        let (start, end) = answered.split_once(answer).filter(|it| it.0.contains("Gecko"))?;
        // Some templates put a space before an answer, and none before a call.
        let call = called.strip_prefix(start.trim_end())?.strip_suffix(end)?.trim();
        let (before, rest) = call.split_once(NAME)?;
        let (between, after) = ARGUMENTS.iter().find_map(|it| rest.split_once(it))?;
        let [before, between, after] = [before, between, after].map(str::to_owned);
        let is_marked = !before.is_empty() && !between.is_empty() && !rest.contains(NAME);
        is_marked.then_some(Self { before, between, after, is_native: true })
    }

    pub(crate) fn opener(&self, tokenizer: &Tokenizer) -> Opener {
        let character = self.before.chars().next().expect("a call starts with something");
        tokenizer.first_control(&self.before).map_or(Opener::Character(character), Opener::Control)
    }

    pub(crate) fn parse(&self, text: &str) -> Option<ToolCall> {
        let inside = text.strip_prefix(&self.before)?.strip_suffix(&self.after)?;
        inside.split_once(&self.between).map(|(name, arguments)| ToolCall::new(name, arguments))
    }

    /// Writes tools, calls and results into the messages' text, for a template that knows of none.
    pub(super) fn spell_out(&self, messages: &mut Vec<Message>, tools: &[Tool]) -> Result<()> {
        let Self { before, between, after, .. } = self;
        for message in &mut *messages {
            if let Some(ToolCall { name, arguments }) = message.tool_call.take() {
                message.content += &format!("{before}{name}{between}{arguments}{after}");
            }
            if message.role == Role::Tool {
                *message = Message::user(format!(
                    "<tool_response>\n{}\n</tool_response>",
                    message.content
                ));
            }
        }
        if tools.is_empty() {
            return Ok(());
        }
        let lines = tools.iter().map(|tool| Ok(format!("{}\n", described(tool)?["function"])));
        let offer = format!(
            "You can call these functions:\n{}To call one, answer with only this:\n{before}NAME{between}ARGUMENTS{after}",
            lines.collect::<Result<String>>()?
        );
        match messages.first_mut().filter(|it| it.role == Role::System) {
            Some(system) => system.content += &format!("\n\n{offer}"),
            None => messages.insert(0, Message::system(offer)),
        }
        Ok(())
    }
}

/// A tool as templates take it.
pub(super) fn described(tool: &Tool) -> Result<Value> {
    let function = json!({ "name": tool.name, "description": tool.description, "parameters": tool.parameters()? });
    Ok(json!({ "type": "function", "function": function }))
}

/// Mistral's templates want nine letters and digits. A message has one call, and its result comes next, so one id does.
pub(super) const CALL_ID: &str = "call00001";

/// A message's `tool_calls`.
pub(super) fn listed(ToolCall { name, arguments }: &ToolCall) -> Result<Value> {
    let arguments = object(arguments, format_args!("what the tool {name:?} is called with"))?;
    Ok(
        json!([{ "type": "function", "id": CALL_ID, "function": { "name": name, "arguments": arguments } }]),
    )
}
