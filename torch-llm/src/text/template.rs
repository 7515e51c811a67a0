//! A chat template, which makes one text of a conversation's messages.

use std::collections::BTreeMap;

use minijinja::{Environment, Error, ErrorKind, Value, context};

use super::{Message, Reference, jinja};

/// The steps that a template may take for each message, which stops one that would never end.
const FUEL: u64 = 100_000;
const NAME: &str = "chat template";
/// The messages that show how a template treats each role.
const SYSTEM: (&str, &str) = ("system", "Aardvark");
const ASKED: (&str, &str) = ("user", "Bandicoot");
const ANSWERED: (&str, &str) = ("assistant", "Capybara");

pub(super) struct Template {
    jinja: Environment<'static>,
    reference: Reference,
    /// Whether a message's content is a list of parts, as in the template of a model that also takes pictures.
    takes_parts: bool,
    has_system_role: bool,
    /// A short conversation, as it writes one.
    sample: String,
}

impl Template {
    pub(super) fn new(
        source: &str,
        names: &BTreeMap<String, String>,
        reference: Reference,
    ) -> Result<Self, Error> {
        let mut jinja = jinja::environment();
        jinja.add_template_owned(NAME, jinja::plain(source))?;
        names.iter().for_each(|(name, token)| jinja.add_global(name.clone(), token.clone()));
        let mut it = Self {
            jinja,
            reference,
            takes_parts: false,
            has_system_role: true,
            sample: String::new(),
        };
        let as_text = it.showing(&[ASKED]);
        it.takes_parts = as_text.is_err();
        as_text.or_else(|error| it.showing(&[ASKED]).map_err(|_| error))?;
        it.has_system_role = it.showing(&[SYSTEM, ASKED]).is_ok();
        it.sample = it.showing(&[SYSTEM, ASKED, ANSWERED, ASKED]).unwrap_or_default();
        Ok(it)
    }

    /// The text of these messages, unless it lacks the first.
    fn showing(&self, messages: &[(&'static str, &str)]) -> Result<String, Error> {
        let owned = messages.iter().map(|&(role, text)| Message { role, content: text.to_owned() });
        Some(self.render(owned.collect())?)
            .filter(|text| text.contains(messages[0].1))
            .ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "it leaves the messages out"))
    }

    pub(super) fn sample(&self) -> &str {
        &self.sample
    }

    /// What it writes from the end of a reply on.
    pub(super) fn after_reply(&self) -> Option<&str> {
        Some(self.sample.split_once(ANSWERED.1)?.1)
    }

    pub(super) fn render(&self, mut messages: Vec<Message>) -> Result<String, Error> {
        // As llama.cpp does, where transformers would fail or lose the system's message.
        if let [system @ Message { role: "system", .. }, next, ..] = &mut messages[..]
            && !self.has_system_role
        {
            next.content = format!("{}\n{}", system.content, next.content);
            messages.remove(0);
        }
        let mut jinja = self.jinja.clone();
        jinja.set_fuel(Some(FUEL * (1 + messages.len() as u64)));
        let value = |Message { role, content }| match self.takes_parts {
            true => context!(role, content => [context!(type => "text", text => content)]),
            false => context!(role, content),
        };
        let messages: Value = messages.into_iter().map(value).collect();
        let own = match self.reference {
            Reference::Transformers => context!(tools => (), documents => ()),
            Reference::LlamaCpp => context! {
                date_string => jinja::strftime_now("%d %b %Y")?,
                datetime => jinja::strftime_now("%b %d %Y")?,
            },
        };
        let all =
            context!(messages, add_generation_prompt => true, enable_thinking => false, ..own);
        jinja.get_template(NAME)?.render(all)
    }
}
