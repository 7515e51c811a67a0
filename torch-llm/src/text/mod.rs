//! Between text and tokens: the model's own tokenizer and chat template.

mod calls;
mod check;
mod jinja;
mod pieces;
mod prompt;
mod sentence_piece;
mod template;
mod tokenizer;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

pub(crate) use self::calls::{CallFormat, Opener};
pub(crate) use self::pieces::Stream;
pub(crate) use self::prompt::Prompt;
use self::template::Template;
pub(crate) use self::tokenizer::Tokenizer;
use crate::guide::Grammars;
use crate::{Error, Message, Result, Tool};

/// The program whose prompts and tokens a kind of file is held to, where the two differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reference {
    Transformers,
    LlamaCpp,
}

/// All that the model sees of a conversation.
#[derive(Clone, Copy, Default)]
pub(crate) struct Chat<'a> {
    pub(crate) system: &'a [Message],
    pub(crate) turns: &'a [Message],
    pub(crate) tools: &'a [Tool],
}

pub(crate) struct Text {
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// The chat template, or why there is none.
    template: Result<Template>,
    /// They come with the first dialogue.
    pub(crate) grammars: OnceLock<Arc<Grammars>>,
    /// The token that starts every prompt, whether or not the template writes it.
    start: Option<u32>,
    /// The tokens that the tokenizer or the template ends a reply with.
    pub(crate) end_tokens: Vec<u32>,
}

impl Text {
    /// `names` has the special tokens that a template knows by name, such as `eos_token`.
    pub(crate) fn new(
        mut tokenizer: Tokenizer,
        source: Option<&str>,
        names: &BTreeMap<String, String>,
        start: Option<u32>,
    ) -> Self {
        let template = match source {
            None => Err(Error::request("the model has no chat template; use `complete`")),
            Some(source) => Template::new(source, names, tokenizer.reference),
        };
        let sample = template.as_ref().map_or("", Template::sample);
        tokenizer.mark_controls(|token| {
            names.values().any(|it| it == token)
                || [source.unwrap_or(""), sample].iter().any(|it| it.contains(token))
        });
        let closer = template.as_ref().ok().and_then(Template::after_reply);
        let closer = closer.and_then(|text| tokenizer.first_control(text));
        let end = names.get("eos_token").and_then(|token| tokenizer.id(token));
        let end_tokens = end.into_iter().chain(closer).collect();
        let (tokenizer, grammars) = (Arc::new(tokenizer), OnceLock::new());
        Self { tokenizer, template, grammars, start, end_tokens }
    }

    fn template(&self) -> Result<&Template> {
        self.template.as_ref().map_err(Error::clone)
    }

    pub(crate) fn call_format(&self) -> Result<&CallFormat> {
        Ok(&self.template()?.calls)
    }
}
