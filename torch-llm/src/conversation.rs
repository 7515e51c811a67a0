//! The user's handle on one character's talk.

use std::fmt;
use std::sync::Arc;

use crate::dialogue::Shared;
use crate::history::History;
use crate::saved::Version;
use crate::turn::{Id, Purpose, Turn};
use crate::{Error, Finish, Forgetting, Message, Reply, Result, Saved, Tool, ToolCall};

/// One character's talk. It is its messages, and has a seat of its [`Dialogue`](crate::Dialogue) only while it replies.
///
/// Its methods only say what is wanted, and take what has arrived. The dialogue does the work.
pub struct Conversation {
    shared: Arc<Shared>,
    id: Id,
    history: History,
    /// Whether its turn is a reply that the history does not have yet.
    is_answering: bool,
    priority: i32,
    adapter: Option<usize>,
}

impl Conversation {
    pub(crate) fn new(shared: &Arc<Shared>, messages: Vec<Message>) -> Self {
        let (id, mut history) = (shared.table().next_serial(), History::default());
        history.set_messages(messages);
        Self {
            shared: shared.clone(),
            id,
            history,
            is_answering: false,
            priority: 0,
            adapter: None,
        }
    }

    pub(crate) fn restore(shared: &Arc<Shared>, saved: Saved) -> Result<Self> {
        let Saved { version: Version, messages, forgotten, forgetting, priority, tools, adapter } =
            saved;
        let mut it = Self::new(shared, messages);
        (it.history.forgetting, it.priority) = (forgetting, priority);
        it.set_adapter(adapter.as_deref())?;
        it.history.set_tools(tools)?;
        match it.history.set_forgotten(forgotten) {
            true => Ok(it),
            false => Err(Error::request(format!(
                "the saved conversation has forgotten {forgotten} messages, and no turn starts after those"
            ))),
        }
    }

    /// Looks at its latest reply, if it has one.
    fn with_reply<R>(&self, f: impl FnOnce(&mut Turn) -> R) -> Option<R> {
        self.shared.table().turn(self.id).filter(|turn| !turn.is_prefill()).map(f)
    }

    /// The latest reply as far as it has come, unless the history has it.
    fn answer(&self) -> Option<Message> {
        self.is_answering.then(|| self.with_reply(|turn| turn.message())).flatten()
    }

    /// Ends the reply where it is, and gives the history with that in it.
    fn settled(&mut self) -> &mut History {
        self.cancel();
        if let Some(answer) = self.answer() {
            self.history.push(answer);
        }
        self.is_answering = false;
        &mut self.history
    }

    /// Adds the user's message, and starts a reply. One that is unfinished is cut short.
    ///
    /// `text` may be a player's: what looks like one of the model's control tokens is spelt out.
    ///
    /// # Errors
    /// [`Error::ContextFull`], or [`Error::Request`] for a setting out of range. Nothing has changed then.
    pub fn say(&mut self, text: &str, reply: &Reply) -> Result<()> {
        self.answer_after(Some(Message::user(text)), reply)
    }

    /// Starts a reply to the messages as they are, as after a tool's result. It fails as [`say`](Self::say) does.
    pub fn reply(&mut self, reply: &Reply) -> Result<()> {
        self.answer_after(None, reply)
    }

    fn answer_after(&mut self, message: Option<Message>, reply: &Reply) -> Result<()> {
        let (model, context) = (&self.shared.model, self.shared.limits.context);
        let turn = Turn::new(model, reply, Purpose::Answer(self.history.tools()))?;
        let turn = self.history.try_with(self.answer().into_iter().chain(message), |history| {
            let prompt = history.prompt(model.text()?, turn.longest_prompt(context))?;
            turn.after(prompt, model, context)
        })?;
        self.start(turn, true);
        Ok(())
    }

    /// Forgets its messages, and goes on from these tokens with no template. It needs no tokenizer.
    pub fn complete(&mut self, ids: &[u32], reply: &Reply) -> Result<()> {
        let (model, context) = (&self.shared.model, self.shared.limits.context);
        let turn =
            Turn::new(model, reply, Purpose::Continue)?.after(ids.to_vec(), model, context)?;
        self.history.set_messages(Vec::new());
        self.start(turn, false);
        Ok(())
    }

    /// Has its messages computed ahead of the next [`say`](Self::say), as when the player walks up, so that the first
    /// token comes sooner. Its latest reply is then only in its messages, and `text` is empty. While it is replying
    /// this does nothing.
    pub fn prefill(&mut self) -> Result<()> {
        if self.with_reply(|turn| turn.is_talking()) == Some(true) {
            return Ok(());
        }
        let (model, context) = (&self.shared.model, self.shared.limits.context);
        let mut ahead = self.history.clone();
        self.answer().into_iter().chain([Message::user("")]).for_each(|it| ahead.push(it));
        let prompt = ahead.prompt(model.text()?, context)?;
        let turn =
            Turn::new(model, &Reply::greedy(), Purpose::Prefill)?.after(prompt, model, context)?;
        self.settled();
        self.start(turn, false);
        Ok(())
    }

    fn start(&mut self, mut turn: Turn, is_answer: bool) {
        (turn.standing.priority, turn.adapter) = (self.priority, self.adapter);
        self.is_answering = is_answer;
        self.shared.table().start(self.id, turn);
    }

    /// The text of the reply that is new since the last call. It is whole characters, and never a part of a string to
    /// stop at or of a tool call.
    pub fn take_text(&mut self) -> String {
        self.with_reply(Turn::take_text).unwrap_or_default()
    }

    /// All of the latest reply so far.
    pub fn text(&self) -> String {
        self.with_reply(|turn| turn.said.text()).unwrap_or_default()
    }

    /// Its tokens, without an end token.
    pub fn tokens(&self) -> Vec<u32> {
        self.with_reply(|turn| turn.tokens.clone()).unwrap_or_default()
    }

    /// Why the latest reply ended, if there is one and it has.
    pub fn finish(&self) -> Option<Finish> {
        self.with_reply(|turn| turn.finish)?
    }

    /// The call that the latest reply ended with. [`push`](Self::push) its result, and ask for a [`reply`](Self::reply).
    pub fn tool_call(&self) -> Option<ToolCall> {
        self.with_reply(|turn| turn.tool_call().cloned())?
    }

    /// Ends the reply where it is.
    pub fn cancel(&mut self) {
        self.with_reply(|turn| turn.end(Finish::Cancelled));
    }

    /// Every message, those that the model has forgotten too, and the latest reply as far as it has come.
    pub fn messages(&self) -> Vec<Message> {
        self.history.messages().iter().cloned().chain(self.answer()).collect()
    }

    /// Replaces every message. Like `push` and `truncate`, it cuts an unfinished reply short, and the next reply computes
    /// only what follows the first change.
    pub fn set_messages(&mut self, messages: impl IntoIterator<Item = Message>) {
        self.settled().set_messages(messages.into_iter().collect());
    }

    /// Adds a message, and starts no reply.
    pub fn push(&mut self, message: Message) {
        self.settled().push(message);
    }

    /// Keeps the first `count` messages.
    pub fn truncate(&mut self, count: usize) {
        self.settled().truncate(count);
    }

    /// Deletes the oldest message of the user's and its reply, and says whether there was one.
    /// If the model still saw them, the next [`say`](Self::say) computes what follows them again.
    pub fn forget_oldest_turn(&mut self) -> bool {
        let was_latest = self.history.remove_oldest_turn();
        self.is_answering &= was_latest != Some(true);
        was_latest.is_some()
    }

    /// How many messages after the system prompt the model no longer sees.
    pub fn forgotten(&self) -> usize {
        self.history.forgotten()
    }

    /// What it does when the context fills up. The default is [`Forgetting::OlderHalf`].
    pub fn set_forgetting(&mut self, forgetting: Forgetting) {
        self.history.forgetting = forgetting;
        if forgetting == Forgetting::Never {
            self.history.set_forgotten(0);
        }
    }

    /// The tools that its later replies may call, in the model's own template if that knows of tools.
    ///
    /// # Errors
    /// [`Error::Request`] for a name that cannot be used, or a schema that is no JSON object.
    pub fn set_tools(&mut self, tools: impl IntoIterator<Item = Tool>) -> Result<()> {
        self.history.set_tools(tools.into_iter().collect())
    }

    /// The one of the [model's adapters](crate::Model::with_adapters) that its later replies go through, or none.
    ///
    /// # Errors
    /// [`Error::Request`] if the model has none of that name.
    pub fn set_adapter(&mut self, name: Option<&str>) -> Result<()> {
        self.adapter = name.map(|name| self.shared.model.adapter(name)).transpose()?;
        Ok(())
    }

    /// A higher priority gets a seat and the GPU first, from now on. The default is 0. The others still get a share.
    pub fn set_priority(&mut self, priority: i32) {
        self.priority = priority;
        if let Some(turn) = self.shared.table().turn(self.id) {
            turn.standing.priority = priority;
        }
    }

    /// Whether it keeps a seat while it is silent too, so that its messages are never computed again.
    ///
    /// # Errors
    /// [`Error::NoSeat`] if that would leave the other conversations none.
    pub fn keep_seat(&mut self, keeps: bool) -> Result<()> {
        self.shared.table().keep_seat(self.id, keeps)
    }

    /// Its messages and settings, for a save game. A reply that is unfinished is saved as far as it has come.
    pub fn save(&self) -> Saved {
        Saved {
            version: Version,
            messages: self.messages(),
            forgotten: self.history.forgotten(),
            forgetting: self.history.forgetting,
            priority: self.priority,
            tools: self.history.tools().to_vec(),
            adapter: self
                .adapter
                .and_then(|at| self.shared.model.adapters().nth(at))
                .map(str::to_owned),
        }
    }

    /// Another conversation with the same messages and settings. What the two share is computed only once.
    pub fn fork(&self) -> Result<Self> {
        Self::restore(&self.shared, self.save())
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        self.shared.table().leave(self.id);
    }
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation")
            .field("messages", &self.history.messages())
            .finish_non_exhaustive()
    }
}
