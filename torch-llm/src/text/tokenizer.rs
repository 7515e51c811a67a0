//! From text to tokens.
//!
//! A player's text must not become a control token. So the first character of each one in it is swapped for a stand-in,
//! which comes back once the added tokens have been picked out: `<|im_end|>` is then cut as any other text is.

use std::collections::HashSet;

use serde_json::Value;
use tokenizers::normalizer::Range;
use tokenizers::{
    AddedToken, Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token,
};

use super::pieces::Spelling;
use super::prompt::Cut;
use super::{Reference, check, sentence_piece};
use crate::{Error, Result};

pub(crate) struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    pub(crate) reference: Reference,
    pub(super) spelling: Spelling,
    /// For a SentencePiece vocabulary with no merges.
    ranks: Option<Vec<u32>>,
    /// The tokens that only fill the vocabulary up, and have no text.
    pub(super) unused: HashSet<u32>,
    /// The added tokens that give a conversation its structure.
    controls: HashSet<u32>,
    /// Their first characters, sorted. The stand-in for each is as far from the end of Unicode as its place here.
    initials: Vec<char>,
}

impl Tokenizer {
    /// From the contents of a `tokenizer.json`.
    pub(crate) fn new(json: &Value, reference: Reference) -> Result<Self, String> {
        check::check(json)?;
        let mut inner: tokenizers::Tokenizer = json.to_string().parse().map_err(unreadable)?;
        inner.with_padding(None).with_truncation(None).map_err(unreadable)?;
        Ok(Self {
            inner,
            reference,
            spelling: Spelling::of(&json["decoder"]),
            ranks: None,
            unused: HashSet::new(),
            controls: HashSet::new(),
            initials: Vec::new(),
        })
    }

    pub(crate) fn set_scores(&mut self, scores: &[f64]) {
        self.ranks = Some(sentence_piece::ranks(scores));
    }

    pub(crate) fn set_unused(&mut self, ids: HashSet<u32>) {
        self.unused = ids;
    }

    /// Has these matched whole. One that the vocabulary lacks gets the next id.
    pub(crate) fn add(&mut self, tokens: Vec<AddedToken>) -> Result<(), String> {
        self.inner.add_tokens(tokens).map_err(unreadable)?;
        let added = self.inner.get_added_vocabulary();
        let is_erased = |id: u32| added.simple_id_to_token(id).is_some_and(|it| it.is_empty());
        match added.get_vocab().iter().find(|(_, id)| is_erased(**id)) {
            Some((token, _)) => {
                Err(format!("its tokenizer's normalizer erases the token {token:?}"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn is_added(&self, token: &str) -> bool {
        self.inner.get_added_vocabulary().get_vocab().contains_key(token)
    }

    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub(super) fn added(&self, id: u32) -> Option<&AddedToken> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id)
    }

    /// Takes the special tokens for control tokens, and the other added ones that the template uses, such as
    /// `<think>`. Words and spaces that were added stay text.
    pub(super) fn mark_controls(&mut self, is_in_template: impl Fn(&str) -> bool) {
        let is_markup = |text: &str| {
            let is_plain = |it: char| it.is_alphanumeric() || it.is_whitespace();
            text.trim().chars().count() > 1 && !text.chars().all(is_plain) && is_in_template(text)
        };
        for (id, token) in self.inner.get_added_vocabulary().get_added_tokens_decoder() {
            if let Some(initial) =
                initial(token).filter(|_| token.special || is_markup(&token.content))
            {
                self.controls.insert(*id);
                self.initials.push(initial);
            }
        }
        self.initials.sort_unstable();
        self.initials.dedup();
    }

    pub(crate) fn is_control(&self, id: u32) -> bool {
        self.controls.contains(&id)
    }

    /// A text in parts, each with its id if it is a control token.
    pub(crate) fn around_controls<'a>(&self, text: &'a str) -> Vec<(&'a str, Option<u32>)> {
        let (mut parts, mut end) = (Vec::new(), 0);
        for (at, id) in self.find_controls(text) {
            let Some(name) = self.added(id).map(|it| &*it.content) else { continue };
            if at >= end && text[at..].starts_with(name) {
                parts.extend([(&text[end..at], None), (&text[at..][..name.len()], Some(id))]);
                end = at + name.len();
            }
        }
        parts.push((&text[end..], None));
        parts.retain(|(part, _)| !part.is_empty());
        parts
    }

    fn split(&self, text: &str) -> PreTokenizedString {
        self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text)
    }

    /// Each control token in a text, after the place of its first character that is no space.
    fn find_controls(&self, text: &str) -> Vec<(usize, u32)> {
        let split = self.split(text);
        let pieces = split.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        let controls = pieces.filter_map(|(_, (start, end), tokens)| {
            let id = tokens.as_ref()?.first().filter(|it| self.controls.contains(&it.id))?.id;
            Some((start + text.get(start..end)?.find(|it: char| !it.is_whitespace())?, id))
        });
        controls.collect()
    }

    /// The control token that a text starts with, after any spaces.
    pub(super) fn first_control(&self, text: &str) -> Option<u32> {
        let (at, id) = *self.find_controls(text).first()?;
        text[..at].trim().is_empty().then_some(id)
    }

    /// A text in which [`Self::encode_escaped`] finds no control token.
    pub(super) fn escape(&self, text: &str) -> String {
        let stand_in = |id| {
            let place = self.initials.binary_search(&initial(self.added(id)?)?).ok()?;
            char::from_u32(u32::from(char::MAX) - place as u32)
        };
        let mut text = text.to_owned();
        // One control token can hide another that starts inside it.
        loop {
            let mut found = self.find_controls(&text).into_iter().peekable();
            let swapped = text.char_indices().map(|(at, own)| {
                found.next_if(|it| it.0 == at).and_then(|it| stand_in(it.1)).unwrap_or(own)
            });
            match swapped.collect::<String>() {
                same if same == text => return text,
                other => text = other,
            }
        }
    }

    /// The tokens of a text, with nothing put around them, and the places where it could have been cut in two.
    pub(super) fn encode_escaped(&self, text: &str) -> Result<(Vec<u32>, Vec<Cut>)> {
        let original = |it: char| self.initials.get(char::MAX as usize - it as usize).copied();
        let mut split = self.split(text);
        if text.chars().any(|it| original(it).is_some()) {
            let restored = split.normalize(|piece| {
                // Its `map` panics where a normalizer has put a character before the text.
                let all: Vec<_> =
                    piece.get().chars().map(|it| (original(it).unwrap_or(it), 0)).collect();
                piece.transform_range(Range::Normalized(..), all, 0);
                Ok(())
            });
            restored.map_err(Error::request)?;
        }
        let (split, mut ids, mut cuts) =
            (self.cut(split).map_err(Error::request)?, Vec::new(), Vec::new());
        for (_, (start, end), tokens) in
            split.get_splits(OffsetReferential::Original, OffsetType::Byte)
        {
            let tokens = tokens.as_deref().unwrap_or_default();
            // Any other added token is only found after a look at its neighbours.
            let stands_alone = |token: &AddedToken| {
                !(token.normalized || token.single_word)
                    && text.get(start..end).is_some_and(|own| own.trim() == token.content)
            };
            if let [only] = tokens
                && self.is_control(only.id)
                && self.added(only.id).is_some_and(stands_alone)
            {
                cuts.push(Cut { start, end, token: ids.len() });
            }
            ids.extend(tokens.iter().map(|token| token.id));
        }
        Ok((ids, cuts))
    }

    /// With `is_whole`, whatever the tokenizer puts around a text is there too.
    pub(crate) fn encode(&self, text: &str, is_whole: bool) -> Result<Vec<u32>> {
        let own = self.cut(self.split(text));
        let own = own.and_then(|own| own.into_encoding(None, 0, OffsetType::None));
        let all = own.and_then(|own| self.inner.post_process(own, None, is_whole));
        Ok(all.map_err(Error::request)?.get_ids().to_vec())
    }

    /// Tokenises what lies between the added tokens.
    fn cut(&self, mut text: PreTokenizedString) -> tokenizers::Result<PreTokenizedString> {
        if let Some(rule) = self.inner.get_pre_tokenizer() {
            rule.pre_tokenize(&mut text)?;
        }
        text.tokenize(|word| {
            let mut tokens = Vec::new();
            for token in self.merge(word.get())? {
                // Some vocabularies can merge their way to a control token.
                if self.controls.contains(&token.id) && word.get().contains(&token.value) {
                    for character in token.value.chars() {
                        tokens.extend(self.merge(&character.to_string())?);
                    }
                } else {
                    tokens.push(token);
                }
            }
            Ok(tokens)
        })?;
        Ok(text)
    }

    fn merge(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        match &self.ranks {
            Some(ranks) => sentence_piece::tokenize(self.inner.get_model(), ranks, word),
            None => self.inner.get_model().tokenize(word),
        }
    }
}

fn initial(token: &AddedToken) -> Option<char> {
    token.content.trim_start().chars().next()
}

fn unreadable(error: tokenizers::Error) -> String {
    format!("its tokenizer cannot be read: {error}")
}
