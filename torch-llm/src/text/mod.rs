//! Between text and tokens: the model's own tokenizer and chat template.

mod check;
mod jinja;
mod pieces;
mod sentence_piece;
mod template;
mod tokenizer;

use std::collections::BTreeMap;

pub(crate) use self::pieces::Stream;
use self::template::Template;
pub(crate) use self::tokenizer::Tokenizer;
use crate::{Error, Result};

/// The program whose prompts and tokens a kind of file is held to, where the two differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reference {
    Transformers,
    LlamaCpp,
}

#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub(crate) role: &'static str,
    pub(crate) content: String,
}

pub(crate) struct Text {
    pub(crate) tokenizer: Tokenizer,
    /// The chat template, or why there is none.
    template: Result<Template, String>,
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
            None => Err("the model has no chat template; use `complete`".to_owned()),
            Some(source) => Template::new(source, names, tokenizer.reference).map_err(failure),
        };
        let sample = template.as_ref().map_or("", Template::sample);
        tokenizer.mark_controls(|token| {
            names.values().any(|it| it == token)
                || [source.unwrap_or(""), sample].iter().any(|it| it.contains(token))
        });
        let closer = template.as_ref().ok().and_then(Template::after_reply);
        let closer = closer.and_then(|text| tokenizer.first_control(text));
        let end = names.get("eos_token").and_then(|token| tokenizer.id(token));
        Self { tokenizer, template, start, end_tokens: end.into_iter().chain(closer).collect() }
    }

    /// The tokens of these messages, up to where the assistant's next one starts. What the user has typed cannot
    /// become a control token.
    pub(crate) fn prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self.template.as_ref().map_err(Error::request)?;
        let escaped = messages.iter().map(|Message { role, content }| Message {
            role,
            content: if *role == "user" { self.tokenizer.escape(content) } else { content.clone() },
        });
        let rendered = template.render(escaped.collect()).map_err(failure);
        let mut ids = self.tokenizer.encode_escaped(&rendered.map_err(Error::request)?)?;
        if let Some(start) = self.start.filter(|start| ids.first() != Some(start)) {
            ids.insert(0, start);
        }
        Ok(ids)
    }
}

fn failure(error: minijinja::Error) -> String {
    format!("the model's chat template fails: {error}")
}
