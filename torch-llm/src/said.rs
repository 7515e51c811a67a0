//! The text of a reply, as its tokens arrive.

use std::ops::Range;

use crate::text::{Reference, Stream, Tokenizer};

#[derive(Default)]
pub(crate) struct Said {
    stream: Stream,
    /// The text, and in it the name of each special token that a string to stop at has.
    spelt: String,
    /// Where those names are.
    hidden: Vec<Range<usize>>,
    /// How much has been given out.
    taken: usize,
    /// Whether a space at its start would be the tokenizer's own, as it is in a new text.
    drops_space: bool,
    /// Whether it has dropped one that llama.cpp would keep in a conversation's history.
    owes_space: bool,
}

impl Said {
    /// A reply that is a text of its own, unless it `continues` the prompt's.
    pub(crate) fn new(continues: bool) -> Self {
        Self { drops_space: !continues, ..Self::default() }
    }

    /// Adds a token. If that completes one of the `stops`, it cuts the text there and says so.
    pub(crate) fn push(&mut self, tokenizer: &Tokenizer, id: u32, stops: &[String]) -> bool {
        let known = self.spelt.len();
        let special = tokenizer.special(id);
        if let Some(name) = special.filter(|name| stops.iter().any(|stop| stop.contains(name))) {
            self.spelt += name;
            self.hidden.push(known..self.spelt.len());
        }
        let mut new = &*self.stream.push(tokenizer, id);
        if !new.is_empty()
            && std::mem::take(&mut self.drops_space)
            && let Some(rest) = new.strip_prefix(' ').filter(|_| tokenizer.adds_space())
        {
            (new, self.owes_space) = (rest, tokenizer.reference == Reference::LlamaCpp);
        }
        self.spelt += new;
        let stop = stops.iter().filter_map(|stop| find_after(&self.spelt, known, stop)).min();
        stop.inspect(|&at| self.spelt.truncate(at)).is_some()
    }

    fn visible(&self, range: Range<usize>) -> String {
        let is_hidden = |at: usize| {
            let next = self.hidden.get(self.hidden.partition_point(|name| name.end <= at));
            next.is_some_and(|name| name.contains(&at))
        };
        let all = self.spelt[range.clone()].char_indices();
        all.filter(|(at, _)| !is_hidden(range.start + at)).map(|it| it.1).collect()
    }

    pub(crate) fn text(&self) -> String {
        self.visible(0..self.spelt.len())
    }

    /// The text as later prompts have it.
    pub(crate) fn message(&self) -> String {
        if self.owes_space { format!(" {}", self.text()) } else { self.text() }
    }

    /// The text that is new since the last call, less an end that may yet become one of the `stops`.
    pub(crate) fn take(&mut self, stops: &[String]) -> String {
        let (start, new) = (self.taken, &self.spelt[self.taken..]);
        let may_stop = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&new[at..]));
        self.taken += new.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(new.len());
        self.visible(start..self.taken)
    }
}

/// Where `stop` first is in `text`, whose first `known` bytes do not have it.
fn find_after(text: &str, known: usize, stop: &str) -> Option<usize> {
    let start =
        (0..=known.saturating_sub(stop.len())).rev().find(|&at| text.is_char_boundary(at))?;
    Some(start + text[start..].find(stop)?)
}
