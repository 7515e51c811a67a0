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
//! | `seat`, `said`, `dialogue`, `conversation` | The host's view of each seat, which work comes next, and the user's handles |

mod adapter;
mod adapters;
mod arithmetic;
mod batch;
mod caches;
mod conversation;
mod dialogue;
mod error;
mod families;
mod loading;
mod model;
mod network;
mod reply;
mod requests;
mod said;
mod sampler;
mod seat;
mod source;
#[cfg(test)]
mod tests;
mod text;

pub use adapter::Adapter;
pub use conversation::Conversation;
pub use dialogue::{Dialogue, Limits};
pub use error::{Error, Result};
pub use loading::Loading;
pub use model::{Model, Options, Precision};
pub use reply::{Finish, Reply};

/// Compiles the code in its page of the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/dialogue.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/language-models.md")]
struct ManualOfModels;
