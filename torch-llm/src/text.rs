//! Between text and tokens: the model's own tokenizer and chat template.

use minijinja::{Environment, ErrorKind, context};
use tokenizers::Tokenizer;

use crate::{Error, Result};

/// A noncharacter. It cuts what is tokenised into pieces, and so breaks up any special token in a user's text.
const CUT: char = '\u{fdd0}';
/// The steps that a template may take for each message, which stops one that would never end.
const FUEL: u64 = 100_000;
/// Tokens that end a reply in any model that has them, though its files may not say so.
const ENDS: [&str; 4] = ["<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end_of_text|>"];

pub(crate) struct Text {
    tokenizer: Tokenizer,
    /// The tokens that are matched whole, such as `<|im_end|>`.
    added: Vec<String>,
    template: Option<String>,
    /// The texts of the tokens at the start and at the end.
    ends: [String; 2],
}

#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub(crate) role: &'static str,
    pub(crate) content: String,
}

impl Text {
    pub(crate) fn new(
        json: &str,
        template: Option<String>,
        ends: [String; 2],
    ) -> Result<Self, String> {
        let mut tokenizer: Tokenizer =
            json.parse().map_err(|error| format!("its tokenizer cannot be read: {error}"))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| error.to_string())?;
        let added = tokenizer.get_added_tokens_decoder().into_values().map(|token| token.content);
        // One that is a single character or only spaces is plain text.
        let added = added.filter(|token| token.trim().chars().count() > 1).collect();
        Ok(Self { tokenizer, added, template, ends })
    }

    pub(crate) fn end_tokens(&self) -> impl Iterator<Item = u32> {
        let known = ENDS.into_iter().filter(|end| self.added.iter().any(|it| it == end));
        known.chain([&*self.ends[1]]).filter_map(|token| self.tokenizer.token_to_id(token))
    }

    /// With `is_start`, whatever the tokenizer puts before a text comes first.
    pub(crate) fn encode(&self, text: &str, is_start: bool) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, is_start).map_err(Error::request)?.get_ids().to_vec())
    }

    /// Special tokens are left out.
    pub(crate) fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, true).map_err(Error::request)
    }

    /// The tokens of these messages, up to where the assistant's next one starts.
    pub(crate) fn prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self
            .template
            .as_ref()
            .ok_or_else(|| Error::request("the model has no chat template; use `complete`"))?;
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_fuel(Some(FUEL * (1 + messages.len() as u64)));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |reason: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, reason))
        });
        let messages: Vec<_> = messages
            .iter()
            .map(|it| context!(role => it.role, content => self.defused(&it.content)))
            .collect();
        let [bos_token, eos_token] = &self.ends;
        let variables = context!(messages, bos_token, eos_token, add_generation_prompt => true, enable_thinking => false);
        let rendered = jinja.render_str(template, variables);
        let rendered = rendered
            .map_err(|error| Error::request(format!("the model's chat template fails: {error}")))?;
        let pieces = rendered.split(CUT).map(|piece| self.encode(piece, false));
        Ok(pieces.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Text in which nothing is taken for a special token, so that a player cannot end their own turn.
    fn defused(&self, text: &str) -> String {
        self.added.iter().filter(|token| text.contains(token.trim())).fold(
            text.to_owned(),
            |text, token| {
                let mut broken = token.trim().to_owned();
                broken.insert(broken.chars().next().map_or(0, char::len_utf8), CUT);
                text.replace(token.trim(), &broken)
            },
        )
    }
}

/// Turns a reply's tokens into whole characters as they come.
#[derive(Debug, Default)]
pub(crate) struct Stream {
    /// The latest tokens. The first `shown` have been given out, and stay because they change how the next are read.
    ids: Vec<u32>,
    shown: usize,
}

impl Stream {
    /// The text that this token completes.
    pub(crate) fn push(&mut self, text: &Text, id: u32) -> Result<String> {
        /// Tokens may straddle several characters in a row. After this many, the bytes are taken to be no text.
        const MAX_WAITING: usize = 16;
        self.ids.push(id);
        let (before, after) = (text.decode(&self.ids[..self.shown])?, text.decode(&self.ids)?);
        let is_partial = after.ends_with(char::REPLACEMENT_CHARACTER)
            && self.ids.len() - self.shown < MAX_WAITING;
        if is_partial || after.len() <= before.len() {
            return Ok(String::new());
        }
        self.ids.drain(..self.shown);
        self.shown = self.ids.len();
        Ok(after.strip_prefix(&before).unwrap_or(&after).to_owned())
    }
}
