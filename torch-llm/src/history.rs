//! A conversation's messages, and which of them the model still sees.

use serde::{Deserialize, Serialize};

use crate::text::{Chat, Prompt, Text};
use crate::{Error, Message, Result, Role, Tool};

/// What a conversation does when its prompt leaves too little room for the reply.
///
/// That room is [`Reply::max_tokens`](crate::Reply::max_tokens), or half of the context if that is less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Forgetting {
    /// The model stops seeing the older half of its turns, and again until there is room. It always sees the system
    /// prompt and the latest turn. No message is deleted.
    #[default]
    OlderHalf,
    /// The model sees every message. A reply may end with [`Finish::ContextFull`](crate::Finish::ContextFull), and
    /// the next prompt then gives [`Error::ContextFull`].
    Never,
}

/// A turn is a message of the user's with all that follows it, up to the user's next.
#[derive(Clone, Default)]
pub(crate) struct History {
    messages: Vec<Message>,
    /// How many messages after the system prompt the model no longer sees. The next one starts a turn.
    forgotten: usize,
    tools: Vec<Tool>,
    pub(crate) forgetting: Forgetting,
    /// The latest prompt, which the next is made from.
    prompt: Prompt,
}

impl History {
    pub(crate) fn messages(&self) -> &[Message] {
        &self.messages
    }

    pub(crate) fn tools(&self) -> &[Tool] {
        &self.tools
    }

    pub(crate) fn forgotten(&self) -> usize {
        self.forgotten
    }

    /// The number of messages in the system prompt.
    fn system(&self) -> usize {
        self.messages.iter().take_while(|it| it.role == Role::System).count()
    }

    /// The first message of each turn, from this message on.
    fn turns(&self, from: usize) -> impl Iterator<Item = usize> {
        (from..self.messages.len()).filter(|&at| self.messages[at].role == Role::User)
    }

    /// Says whether a turn starts after that many. If none does, nothing is forgotten.
    pub(crate) fn set_forgotten(&mut self, count: usize) -> bool {
        let next = self.messages.get(self.system().saturating_add(count));
        let fits = count == 0 || next.is_some_and(|it| it.role == Role::User);
        self.forgotten = if fits { count } else { 0 };
        self.prompt.outdate();
        fits
    }

    pub(crate) fn set_messages(&mut self, messages: Vec<Message>) {
        self.messages = messages;
        self.set_forgotten(0);
    }

    pub(crate) fn set_tools(&mut self, tools: Vec<Tool>) -> Result<()> {
        Tool::check_all(&tools)?;
        self.tools = tools;
        self.prompt.outdate();
        Ok(())
    }

    pub(crate) fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    pub(crate) fn truncate(&mut self, count: usize) {
        self.messages.truncate(count);
        self.set_forgotten(self.forgotten);
    }

    /// Deletes the oldest turn, if there is one, and says whether it was the latest too.
    pub(crate) fn remove_oldest_turn(&mut self) -> Option<bool> {
        let (first, next) = (self.turns(0).next()?, self.turns(0).nth(1));
        let count = self.messages.drain(first..next.unwrap_or(self.messages.len())).count();
        self.set_forgotten(self.forgotten.saturating_sub(count));
        Some(next.is_none())
    }

    /// Adds messages for the length of `f`, and keeps them and what it has forgotten only if it succeeds.
    pub(crate) fn try_with<R>(
        &mut self,
        new: impl IntoIterator<Item = Message>,
        f: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let (count, forgotten) = (self.messages.len(), self.forgotten);
        self.messages.extend(new);
        f(self).inspect_err(|_| {
            self.messages.truncate(count);
            self.set_forgotten(forgotten);
        })
    }

    /// The tokens before the assistant's next message. Old turns are forgotten until there are at `most` so many.
    pub(crate) fn prompt(&mut self, text: &Text, most: usize) -> Result<Vec<u32>> {
        if self.messages.is_empty() {
            return Err(Error::request("there is no message to reply to"));
        }
        let system = self.system();
        loop {
            let first = system + self.forgotten;
            let (system_prompt, turns) = (&self.messages[..system], &self.messages[first..]);
            self.prompt.update(text, Chat { system: system_prompt, turns, tools: &self.tools })?;
            let tokens = self.prompt.tokens(text);
            if tokens.len() <= most || self.forgetting == Forgetting::Never {
                return Ok(tokens);
            }
            // Many turns go at once, since all that stay must be computed again at their new positions.
            let later: Vec<_> = self.turns(first + 1).collect();
            let Some(kept) = later.get(later.len() / 2) else { return Ok(tokens) };
            self.set_forgotten(kept - system);
        }
    }
}
