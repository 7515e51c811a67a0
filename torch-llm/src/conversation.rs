//! The user's handle on one seat.

use std::fmt;
use std::sync::Arc;

use crate::dialogue::Table;
use crate::said::Said;
use crate::seat::Seat;
use crate::text::Message;
use crate::{Error, Finish, Reply, Result};

/// One character's talk. It has a seat of its [`Dialogue`](crate::Dialogue) until it is dropped.
///
/// Its methods only say what is wanted, and take what has arrived. The dialogue does the work.
pub struct Conversation {
    table: Arc<Table>,
    seat: usize,
    /// All but the latest reply, which is the seat's.
    messages: Vec<Message>,
}

impl Conversation {
    pub(crate) fn new(table: &Arc<Table>, system: &str) -> Result<Self> {
        let system =
            (!system.is_empty()).then(|| Message { role: "system", content: system.to_owned() });
        Self::with_messages(table, system.into_iter().collect())
    }

    fn with_messages(table: &Arc<Table>, messages: Vec<Message>) -> Result<Self> {
        let mut seats = table.seats();
        let seat = seats
            .iter()
            .position(|seat| !seat.is_taken)
            .ok_or(Error::NoSeat { seats: seats.len() })?;
        (seats[seat].is_taken, seats[seat].turn) = (true, None);
        Ok(Self { table: table.clone(), seat, messages })
    }

    fn with_seat<R>(&self, f: impl FnOnce(&mut Seat) -> R) -> R {
        f(&mut self.table.seats()[self.seat])
    }

    /// Every message, with the latest reply as far as it has come.
    fn transcript(&self) -> Vec<Message> {
        let is_answering = self.messages.last().is_some_and(|last| last.role == "user");
        let said = self.with_seat(|seat| seat.turn.as_ref().map(|turn| turn.said.message()));
        let reply =
            said.filter(|_| is_answering).map(|content| Message { role: "assistant", content });
        self.messages.iter().cloned().chain(reply).collect()
    }

    /// Adds the user's message, and starts a reply. One that is unfinished is cut short.
    ///
    /// `text` may be a player's: what looks like one of the model's control tokens is spelt out.
    ///
    /// # Errors
    /// [`Error::ContextFull`], or [`Error::Request`] for a setting out of range. Nothing has changed then.
    pub fn say(&mut self, text: &str, reply: &Reply) -> Result<()> {
        let mut messages = self.transcript();
        messages.push(Message { role: "user", content: text.to_owned() });
        self.start(self.table.model.text()?.prompt(&messages)?, reply, false)?;
        self.messages = messages;
        Ok(())
    }

    /// Forgets its messages, and goes on from these tokens with no template. It needs no tokenizer.
    pub fn complete(&mut self, ids: &[u32], reply: &Reply) -> Result<()> {
        self.start(ids.to_vec(), reply, true)?;
        self.messages.clear();
        Ok(())
    }

    /// A reply that `continues` its prompt's text keeps a space at its start.
    fn start(&self, prompt: Vec<u32>, reply: &Reply, continues: bool) -> Result<()> {
        let (model, context) = (&self.table.model, self.table.limits.context);
        reply.check()?;
        model.check_ids(&prompt)?;
        if !reply.stops.is_empty() {
            model.text()?;
        }
        let encode = |choice: &String| model.text()?.tokenizer.encode(choice, false);
        let choices: Vec<_> = reply.choices.iter().flatten().map(encode).collect::<Result<_>>()?;
        choices.iter().try_for_each(|choice| model.check_ids(choice))?;
        if prompt.len() > context {
            return Err(Error::ContextFull { tokens: prompt.len(), context });
        }
        let said = Said::new(continues && choices.is_empty());
        self.with_seat(|seat| seat.start(prompt, reply, choices, said));
        Ok(())
    }

    /// The text of the reply that is new since the last call. It is whole characters, and never a part of a string to stop at.
    pub fn take_text(&mut self) -> String {
        self.with_seat(|seat| seat.turn.as_mut().map(|turn| turn.take_text()).unwrap_or_default())
    }

    /// All of the latest reply so far.
    pub fn text(&self) -> String {
        self.with_seat(|seat| seat.turn.as_ref().map(|turn| turn.said.text()).unwrap_or_default())
    }

    /// Its tokens, without an end token.
    pub fn tokens(&self) -> Vec<u32> {
        self.with_seat(|seat| seat.said().to_vec())
    }

    /// Why the latest reply ended, if there is one and it has.
    pub fn finish(&self) -> Option<Finish> {
        self.with_seat(|seat| seat.turn.as_ref()?.finish)
    }

    /// Ends the reply where it is.
    pub fn cancel(&mut self) {
        self.with_seat(|seat| seat.end(Finish::Cancelled));
    }

    /// Another conversation with the same messages so far. What the two share is computed only once.
    pub fn fork(&self) -> Result<Self> {
        Self::with_messages(&self.table, self.transcript())
    }

    /// Drops the oldest message of the user's and its reply, to make room, and says whether there was one.
    /// The next [`say`](Self::say) computes what follows it again.
    pub fn forget_oldest_turn(&mut self) -> bool {
        let Some(first) = self.messages.iter().position(|it| it.role == "user") else {
            return false;
        };
        self.messages.drain(first..self.messages.len().min(first + 2));
        true
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        self.with_seat(|seat| {
            seat.end(Finish::Cancelled);
            seat.is_taken = false;
        });
    }
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation").field("messages", &self.messages).finish_non_exhaustive()
    }
}
