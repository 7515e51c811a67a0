//! What a conversation is made of.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Who a [`Message`] is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// The game's instructions. Control tokens in them are taken as such.
    System,
    /// The player. What looks like a control token is spelt out.
    User,
    /// The model.
    Assistant,
    /// The result of a [`ToolCall`]. It stays text, as a player's words do.
    Tool,
}

/// One message of a [`Conversation`](crate::Conversation).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// Its text.
    pub content: String,
    /// The call that the assistant has made after that text.
    pub tool_call: Option<ToolCall>,
}

impl Message {
    /// A message with no tool call.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), tool_call: None }
    }

    /// A message from [`Role::System`].
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A message from [`Role::User`].
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// A message from [`Role::Assistant`].
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// A message from [`Role::Tool`].
    pub fn tool(result: impl Into<String>) -> Self {
        Self::new(Role::Tool, result)
    }
}

/// A function of the game's that the model may call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tool {
    pub(crate) name: String,
    pub(crate) description: String,
    /// As text, since a binary save format cannot hold a JSON value.
    parameters: String,
}

impl Tool {
    /// `parameters` is the JSON schema of its arguments, as a `serde_json::Value` or as text. A name has up to 64
    /// ASCII letters, digits and any of `_.-`.
    pub fn new(name: &str, description: &str, parameters: impl Display) -> Self {
        let parameters = parameters.to_string();
        Self { name: name.to_owned(), description: description.to_owned(), parameters }
    }

    pub(crate) fn parameters(&self) -> Result<Map<String, Value>> {
        object(&self.parameters, format_args!("the schema of the tool {:?}", self.name))
    }

    pub(crate) fn check_all(tools: &[Self]) -> Result<()> {
        for (at, tool @ Self { name, .. }) in tools.iter().enumerate() {
            let is_plain = |it: u8| it.is_ascii_alphanumeric() || b"_.-".contains(&it);
            if !((1..=64).contains(&name.len()) && name.bytes().all(is_plain)) {
                return Err(Error::request(format!(
                    "the tool name {name:?} is not 1 to 64 letters, digits and any of `_.-`"
                )));
            } else if tools[..at].iter().any(|other| other.name == *name) {
                return Err(Error::request(format!("two tools are named {name:?}")));
            }
            tool.parameters()?;
        }
        Ok(())
    }
}

/// The model's call of a [`Tool`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's name.
    pub name: String,
    /// A JSON object, which fits the tool's schema.
    pub arguments: String,
}

impl ToolCall {
    /// A call for a message that the game writes itself, such as an example for the model.
    pub fn new(name: &str, arguments: impl Display) -> Self {
        Self { name: name.to_owned(), arguments: arguments.to_string() }
    }
}

/// Parses a JSON object. An error calls it `what`.
pub(crate) fn object(json: &str, what: impl Display) -> Result<Map<String, Value>> {
    serde_json::from_str(json)
        .map_err(|error| Error::request(format!("{what} is no JSON object: {error}")))
}
