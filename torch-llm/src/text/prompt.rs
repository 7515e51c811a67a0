//! A conversation's prompt, kept from turn to turn so that only what has changed is rendered and tokenised.

use super::{Chat, Text};
use crate::Result;
use crate::seat::common_prefix;

#[derive(Clone, Default)]
pub(crate) struct Prompt {
    /// With stand-ins for what must not become a control token.
    text: String,
    tokens: Vec<u32>,
    cuts: Vec<Cut>,
    /// How many messages after the system prompt the text has, unless one of them has changed since.
    count: Option<usize>,
}

/// A control token. The text before it and the text from it on can be tokenised apart.
#[derive(Clone, Copy, Default)]
pub(super) struct Cut {
    /// Its bytes in the text.
    pub(super) start: usize,
    pub(super) end: usize,
    /// Its place among the tokens.
    pub(super) token: usize,
}

impl Prompt {
    /// Notes that the next chat is not the last one with more messages.
    pub(crate) fn outdate(&mut self) {
        self.count = None;
    }

    /// With the token that starts every prompt.
    pub(crate) fn tokens(&self, text: &Text) -> Vec<u32> {
        let start = text.start.filter(|start| self.tokens.first() != Some(start));
        [start.as_slice(), &self.tokens].concat()
    }

    pub(crate) fn update(&mut self, text: &Text, chat: Chat) -> Result<()> {
        let (template, escape) = (text.template()?, |own: &str| text.tokenizer.escape(own));
        let known = self.count.take();
        let extended = known.and_then(|known| template.extend(&self.text, known, chat, &escape));
        let new = extended.map_or_else(|| template.render(chat, &escape), Ok)?;
        self.tokenise(text, new)?;
        self.count = Some(chat.turns.len());
        Ok(())
    }

    /// Keeps the tokens of what the old text and the new have in common at each end.
    fn tokenise(&mut self, text: &Text, new: String) -> Result<()> {
        let (old, bytes) = (self.text.as_bytes(), new.as_bytes());
        let same = common_prefix(old, bytes);
        let kept = self.cuts.partition_point(|cut| cut.end < same).checked_sub(1);
        let head = kept.map_or(Cut::default(), |at| self.cuts[at]);
        let ends = old[head.end..].iter().rev().zip(bytes[head.end..].iter().rev());
        let same_from = old.len() - ends.take_while(|(a, b)| a == b).count();
        // A character before the control token is the same too, since the token may take in the spaces there.
        let later = self.cuts.partition_point(|cut| cut.start < same_from + char::MAX.len_utf8());
        let end = Cut { start: old.len(), end: old.len(), token: self.tokens.len() };
        let tail = self.cuts.get(later).copied().unwrap_or(end);

        let middle = &new[head.start..new.len() - (old.len() - tail.start)];
        let (tokens, cuts) = text.tokenizer.encode_escaped(middle)?;
        let moved = |cut: Cut, from: Cut, [byte, token]: [usize; 2]| Cut {
            start: cut.start - from.start + byte,
            end: cut.end - from.start + byte,
            token: cut.token - from.token + token,
        };
        let after = [head.start + middle.len(), head.token + tokens.len()];
        self.cuts[later..].iter_mut().for_each(|cut| *cut = moved(*cut, tail, after));
        let cuts = cuts.into_iter().map(|cut| moved(cut, Cut::default(), [head.start, head.token]));
        self.cuts.splice(kept.unwrap_or(0)..later, cuts);
        self.tokens.splice(head.token..tail.token, tokens);
        self.text = new;
        Ok(())
    }
}
