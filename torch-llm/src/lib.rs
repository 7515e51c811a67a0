//! Language models inside a game's frame, on [torch-scope](torch).
//!
//! ```no_run
//! use torch_llm::{Dialogue, Limits, Model, Reply};
//!
//! let model = Model::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let mut dialogue = Dialogue::new(&model, Limits::default())?;
//! let mut smith = dialogue.conversation("You are a blacksmith.")?;
//! smith.say("Got any swords?", &Reply::default())?;
//! while smith.finish().is_none() {
//!     dialogue.advance(std::time::Duration::from_millis(1))?; // once a frame
//!     print!("{}", smith.take_text());
//! }
//! # Ok::<(), torch_llm::Error>(())
//! ```
//!
//! | Part | Job |
//! |---|---|
//! | `source`, `text` | What a file or a directory says: sizes, names of weights, the tokenizer and the chat template |
//! | `families` | What sets each family of models apart, in a file each |
//! | `model`, `loading`, `network`, `arithmetic` | The weights, the transformer as ops, and which of those are in halves |
//! | `adapter`, `adapters` | A LoRA adapter's files, and a model's adapters on the GPU |
//! | `caches` | What the layers remember of each seat, and the passes through the network |
//! | `batch`, `sampler` | The GPU's state for all seats, and the work on it |
//! | `message`, `history`, `saved`, `conversation` | A character's messages, what the model sees of them, and the user's handle |
//! | `reply`, `turn`, `said`, `guide` | A reply's settings, its state, its text, and what it is held to |
//! | `seat`, `table`, `schedule`, `dialogue` | The host's view of each cache, who has which, which work comes next, and sending that |

mod adapter;
mod adapters;
mod arithmetic;
mod batch;
mod caches;
mod conversation;
mod dialogue;
mod error;
mod families;
mod guide;
mod history;
mod loading;
mod message;
mod model;
mod network;
mod reply;
mod requests;
mod said;
mod sampler;
mod saved;
mod schedule;
mod seat;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod turn;

pub use adapter::Adapter;
pub use conversation::Conversation;
pub use dialogue::{Dialogue, Limits};
pub use error::{Error, Result};
pub use history::Forgetting;
pub use loading::Loading;
pub use message::{Message, Role, Tool, ToolCall};
pub use model::{Model, Options, Precision};
pub use reply::{Finish, Reply};
pub use saved::Saved;

/// Compiles the code in its page of the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/dialogue.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/language-models.md")]
struct ManualOfModels;
