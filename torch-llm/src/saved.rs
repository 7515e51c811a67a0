//! A conversation as a save game holds it.

use serde::{Deserialize, Serialize};

use crate::{Forgetting, Message, Tool};

/// A conversation's messages and settings, from [`Conversation::save`](crate::Conversation::save), for
/// [`Dialogue::restore`](crate::Dialogue::restore).
///
/// It works with any format of `serde`'s, binary ones too, and has a version: every later release reads it. It holds
/// text and no tokens, so another model can go on with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    pub(crate) version: Version,
    pub(crate) messages: Vec<Message>,
    pub(crate) forgotten: usize,
    pub(crate) forgetting: Forgetting,
    pub(crate) priority: i32,
    pub(crate) tools: Vec<Tool>,
    pub(crate) adapter: Option<String>,
}

impl Saved {
    /// The conversation's messages.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }
}

/// The first field, so that a newer save is refused for its version and not for what follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub(crate) struct Version;

const VERSION: u32 = 1;

impl From<Version> for u32 {
    fn from(_: Version) -> Self {
        VERSION
    }
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        (version == VERSION).then_some(Self).ok_or_else(|| {
            format!(
                "the saved conversation has version {version}, and this release reads {VERSION}"
            )
        })
    }
}
