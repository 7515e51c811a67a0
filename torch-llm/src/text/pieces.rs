//! From tokens to text. Each token stands for some bytes, which need not be whole characters.

use serde_json::Value;
use tokenizers::Decoder;

use super::{Reference, Tokenizer};

/// How a vocabulary writes bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    /// Each is a printable character, as in GPT-2.
    ByteLevel,
    /// A few tokens are one byte each, as `<0x0A>` is, and the rest are text.
    ByteFallback,
    Text,
}

impl Spelling {
    /// From the `decoder` of a `tokenizer.json`.
    pub(super) fn of(decoder: &Value) -> Self {
        let steps = decoder["decoders"].as_array().into_iter().flatten().chain([decoder]);
        let mut spellings = steps.filter_map(|step| match step["type"].as_str()? {
            "ByteLevel" => Some(Self::ByteLevel),
            "ByteFallback" => Some(Self::ByteFallback),
            _ => None,
        });
        spellings.next().unwrap_or(Self::Text)
    }

    /// The bytes of a token, unless it is text.
    fn bytes(self, token: &str) -> Option<Vec<u8>> {
        // The bytes that are not printable are written, in order, from U+0100 on.
        let byte = |character: char| match u32::from(character) {
            own @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(own as u8),
            moved => {
                (0..=0x20).chain(0x7f..=0xa0).chain([0xad]).nth(moved.checked_sub(0x100)? as usize)
            }
        };
        match self {
            Self::ByteLevel => token.chars().map(byte).collect(),
            Self::ByteFallback => {
                let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
                Some(vec![u8::from_str_radix(digits, 16).ok()?])
            }
            Self::Text => None,
        }
    }
}

impl Tokenizer {
    /// The name of a special token, which a reply's text leaves out.
    pub(crate) fn special(&self, id: u32) -> Option<&str> {
        self.added(id).filter(|token| token.special).map(|token| &*token.content)
    }

    fn decoded(&self, tokens: &[&str]) -> Option<String> {
        match self.inner.get_decoder() {
            Some(decoder) => decoder.decode(tokens.iter().map(|&it| it.to_owned()).collect()).ok(),
            None => Some(tokens.join(" ")),
        }
    }

    /// What a token adds in the middle of a text.
    pub(crate) fn piece(&self, id: u32) -> Option<Vec<u8>> {
        let is_verbatim =
            self.spelling == Spelling::ByteLevel || self.reference == Reference::LlamaCpp;
        let token = match self.added(id) {
            Some(token) if token.special => return None,
            Some(token) if is_verbatim => return Some(token.content.clone().into()),
            _ => self.inner.id_to_token(id).filter(|_| !self.unused.contains(&id))?,
        };
        let text = || Some(self.decoded(&["a", &token])?.strip_prefix('a')?.into());
        self.spelling.bytes(&token).or_else(text)
    }

    /// The same, but a control token is its name.
    pub(crate) fn spelt(&self, id: u32) -> Vec<u8> {
        let control = self.added(id).filter(|_| self.is_control(id));
        control.map(|it| it.content.clone().into()).or_else(|| self.piece(id)).unwrap_or_default()
    }

    /// Tokens that add just this in the middle of a text, if the tokenizer gives such. None is a control token.
    pub(crate) fn encode_within(&self, text: &str) -> Option<Vec<u32>> {
        // A tokenizer may put a space before a text, which then goes before the line end.
        ["", "\n"].into_iter().find_map(|before| {
            let (mut ids, _) = self.encode_escaped(&self.escape(&[before, text].concat())).ok()?;
            let (mut left, mut first) = (text.as_bytes(), ids.len());
            while !left.is_empty() {
                first = first.checked_sub(1)?;
                left = left.strip_suffix(&*self.piece(ids[first])?)?;
            }
            Some(ids.split_off(first))
        })
    }

    /// Whether a space at the start of a text is the tokenizer's own, and no part of the text.
    pub(crate) fn adds_space(&self) -> bool {
        self.inner.get_decoder().is_none() || self.decoded(&["▁a"]).is_some_and(|it| it == "a")
    }

    /// Special tokens are left out.
    pub(crate) fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<_> = ids.iter().filter_map(|&id| self.piece(id)).flatten().collect();
        let text = bytes.strip_prefix(b" ").filter(|_| self.adds_space()).unwrap_or(&bytes);
        String::from_utf8_lossy(text).into_owned()
    }
}

/// Turns a reply's tokens into whole characters as they come.
#[derive(Debug, Default)]
pub(crate) struct Stream {
    /// The start of a character.
    waiting: Vec<u8>,
}

impl Stream {
    /// The text that this token completes.
    pub(crate) fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> String {
        self.waiting.extend(tokenizer.piece(id).unwrap_or_default());
        let last = self.waiting.utf8_chunks().last().map_or(&[][..], |it| it.invalid());
        let may_go_on = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let whole = self.waiting.len() - if may_go_on { last.len() } else { 0 };
        String::from_utf8_lossy(self.waiting.drain(..whole).as_slice()).into_owned()
    }
}
