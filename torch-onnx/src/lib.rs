//! Runs ONNX models on the GPU, in [torch-scope](torch)'s scopes.
//!
//! ```no_run
//! let model = torch_onnx::Model::open("policy.onnx")?;
//! let outputs = model.run([("obs", &torch::zeros([1, 26]))])?;
//! println!("{}", outputs["output"]);
//! # Ok::<(), torch_onnx::Error>(())
//! ```
//!
//! A file goes through three steps, so that a warm call only records:
//!
//! | When | What | Where |
//! |---|---|---|
//! | At load | Names are resolved, functions inlined, batch norms folded and weights uploaded | `file`, `load` |
//! | For new input shapes | Each node is checked and lowered to the library's ops. Arithmetic on shapes is done on the host, patterns are matched, and halves are placed | `lowering`, `ops`, `values`, `precision` |
//! | At each call | Those ops are recorded into a scope, and again in `F32` if halves overflow | `stage`, `progress`, `run`, `job`, `widening` |

mod cache;
mod custom;
mod element;
mod error;
mod feed;
mod file;
mod input;
mod job;
mod load;
mod lowering;
mod measure;
mod model;
mod ops;
mod outputs;
mod precision;
mod progress;
mod readings;
mod run;
mod stage;
mod summary;
#[cfg(test)]
mod tests;
mod values;
mod widening;

pub use cache::Cache;
pub use custom::CustomCall;
pub use element::ElementType;
pub use error::{Error, Result, Unsupported};
pub use feed::{Feed, HostElement};
pub use file::{Axis, Port};
pub use input::Input;
pub use job::Job;
pub use load::{Options, tensor_from_bytes};
pub use model::Model;
pub use ops::supported_ops;
pub use outputs::Outputs;
pub use run::Run;
pub use summary::Summary;

/// Compiles the code in its page of the manual, and in the README, which uses both packages.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/onnx.md")]
    struct Onnx;
}
