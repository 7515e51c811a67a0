//! A chat template, which makes one text of a conversation's messages.

use std::collections::BTreeMap;
use std::slice;

use minijinja::{Environment, Value, context};

use super::calls::{self, CallFormat};
use super::{Chat, Reference, jinja};
use crate::seat::common_prefix;
use crate::{Error, Message, Result, Role};

/// The steps that a template may take for each message or tool, which stops one that would never end.
const FUEL: u64 = 100_000;
const NAME: &str = "chat template";
/// The messages that show how a template treats each role.
const SYSTEM: &str = "Aardvark";
const ASKED: &str = "Bandicoot";
const ANSWERED: &str = "Capybara";

/// Keeps a player's text from becoming control tokens.
type Escape<'a> = &'a dyn Fn(&str) -> String;

pub(super) struct Template {
    jinja: Environment<'static>,
    reference: Reference,
    /// Whether a message's content is a list of parts, as in the template of a model that also takes pictures.
    takes_parts: bool,
    has_system_role: bool,
    /// Whether a turn's text is the same however many came before it, unlike in a template that numbers them.
    is_local: bool,
    pub(super) calls: CallFormat,
    /// A short conversation, as it writes one.
    sample: String,
}

impl Template {
    pub(super) fn new(
        source: &str,
        names: &BTreeMap<String, String>,
        reference: Reference,
    ) -> Result<Self> {
        let mut jinja = jinja::environment();
        jinja.add_template_owned(NAME, jinja::plain(source)).map_err(failure)?;
        names.iter().for_each(|(name, token)| jinja.add_global(name.clone(), token.clone()));
        let mut it = Self {
            jinja,
            reference,
            takes_parts: false,
            has_system_role: true,
            is_local: true,
            calls: CallFormat { is_native: true, ..CallFormat::usual() },
            sample: String::new(),
        };
        let all = [
            Message::system(SYSTEM),
            Message::user(ASKED),
            Message::assistant(ANSWERED),
            Message::user(ASKED),
        ];
        let as_text = it.showing(&all[1..2]);
        it.takes_parts = as_text.is_err();
        as_text.or_else(|error| it.showing(&all[1..2]).map_err(|_| error))?;
        it.has_system_role = it.showing(&all[..2]).is_ok();
        it.sample = it.showing(&all).unwrap_or_default();
        it.calls = it.call_format().unwrap_or_else(CallFormat::usual);
        it.is_local = it.extends_as_it_renders();
        Ok(it)
    }

    /// The text of these messages, unless it lacks the first.
    fn showing(&self, messages: &[Message]) -> Result<String> {
        Some(self.render(Chat { turns: messages, ..Chat::default() }, &str::to_owned)?)
            .filter(|text| text.contains(&messages[0].content))
            .ok_or_else(|| failure("it leaves the messages out"))
    }

    fn call_format(&self) -> Option<CallFormat> {
        let (tool, call) = CallFormat::example();
        let [called, answered] = [call, Message::assistant(ANSWERED)].map(|reply| {
            let (turns, tools) = (&[Message::user(ASKED), reply], slice::from_ref(&tool));
            self.render(Chat { system: &[], turns, tools }, &str::to_owned).ok()
        });
        CallFormat::shown(&called?, &answered?, ANSWERED)
    }

    fn extends_as_it_renders(&self) -> bool {
        let roles = [Role::User, Role::Assistant];
        let all: Vec<_> = (0..9).map(|at| Message::new(roles[at % 2], at.to_string())).collect();
        let system = &[Message::system(SYSTEM)];
        let chat = |count| Chat { system, turns: &all[..count], tools: &[] };
        let [old, new] = [7, 9].map(|count| self.render(chat(count), &str::to_owned).ok());
        new.is_some() && old.and_then(|old| self.extend(&old, 7, chat(9), &str::to_owned)) == new
    }

    pub(super) fn sample(&self) -> &str {
        &self.sample
    }

    /// What it writes from the end of a reply on.
    pub(super) fn after_reply(&self) -> Option<&str> {
        Some(self.sample.split_once(ANSWERED)?.1)
    }

    /// The text of a chat, from the `old` one of its first `known` messages, in a time that does not grow with those.
    ///
    /// It renders a short chat that ends as the old one did, with and without the new messages, and makes the same
    /// change to the old text. `None` if that cannot be done, or saves nothing.
    pub(super) fn extend(
        &self,
        old: &str,
        known: usize,
        chat: Chat,
        escape: Escape,
    ) -> Option<String> {
        let last = chat.turns.get(..known)?.iter().rposition(|it| it.role == Role::User);
        let last = last.filter(|&last| self.is_local && last > 2)?;
        // A template may treat the first turn apart, so there is one.
        let short =
            [&[Message::user(""), Message::assistant(ANSWERED)], &chat.turns[last..]].concat();
        let [before, after] = [2 + known - last, short.len()]
            .map(|count| self.render(Chat { turns: &short[..count], ..chat }, escape).ok());
        let (before, after) = (before?, after?);
        let same = common_prefix(before.as_bytes(), after.as_bytes());
        let same = (0..=same).rfind(|&at| before.is_char_boundary(at))?;
        Some([old.strip_suffix(&before[same..])?, &after[same..]].concat())
    }

    pub(super) fn render(&self, chat: Chat, escape: Escape) -> Result<String> {
        let escaped = |message: &Message| match message.role {
            Role::User | Role::Tool => Message::new(message.role, escape(&message.content)),
            Role::System | Role::Assistant => message.clone(),
        };
        let mut messages: Vec<_> = chat.system.iter().chain(chat.turns).map(escaped).collect();
        let mut tools = Vec::new();
        match self.calls.is_native {
            true => tools = chat.tools.iter().map(calls::described).collect::<Result<_>>()?,
            false => self.calls.spell_out(&mut messages, chat.tools)?,
        }
        // As llama.cpp does, where transformers would fail or lose the system's message.
        if let [system @ Message { role: Role::System, .. }, next, ..] = &mut messages[..]
            && !self.has_system_role
        {
            next.content = format!("{}\n{}", system.content, next.content);
            messages.remove(0);
        }
        let mut jinja = self.jinja.clone();
        jinja.set_fuel(Some(FUEL * (1 + messages.len() + tools.len()) as u64));
        let messages = self.values(&messages)?;
        let mut own = match self.reference {
            Reference::Transformers => context!(tools => (), documents => ()),
            Reference::LlamaCpp => context! {
                date_string => jinja::strftime_now("%d %b %Y").map_err(failure)?,
                datetime => jinja::strftime_now("%b %d %Y").map_err(failure)?,
            },
        };
        if !tools.is_empty() {
            own = context!(tools, ..own);
        }
        let all =
            context!(messages, add_generation_prompt => true, enable_thinking => false, ..own);
        jinja.get_template(NAME).and_then(|it| it.render(all)).map_err(failure)
    }

    /// The messages as transformers gives them to a template.
    fn values(&self, messages: &[Message]) -> Result<Vec<Value>> {
        let mut name = "";
        let mut values = Vec::new();
        for Message { role, content, tool_call } in messages {
            let plain = match self.takes_parts {
                true => context!(role, content => [context!(type => "text", text => content)]),
                false => context!(role, content),
            };
            values.push(match tool_call {
                Some(call) => {
                    name = &call.name;
                    context!(tool_calls => calls::listed(call)?, ..plain)
                }
                None if *role == Role::Tool => {
                    context!(name, tool_call_id => calls::CALL_ID, ..plain)
                }
                None => plain,
            });
        }
        Ok(values)
    }
}

fn failure(reason: impl std::fmt::Display) -> Error {
    Error::request(format!("the model's chat template fails: {reason}"))
}
