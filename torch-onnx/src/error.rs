//! What can go wrong with a file, or with a call of it.

use std::fmt;

/// A file is input, so whatever is wrong with one is an error and never a panic.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file cannot be read, is no model, or is past a limit.
    #[error("{name}: {reason}")]
    #[non_exhaustive]
    File {
        /// The file's path, or the name that its bytes were given.
        name: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The model needs ops that are neither built in nor [supplied](crate::Options::op).
    #[error("unsupported ops:{}", .ops.iter().map(|op| format!("\n  {op}")).collect::<String>())]
    #[non_exhaustive]
    Unsupported {
        /// Every such op.
        ops: Vec<Unsupported>,
    },
    /// An input is missing, unknown, or not what the model takes.
    #[error("the input {name:?} {reason}")]
    #[non_exhaustive]
    Input {
        /// The input's name.
        name: String,
        /// What was expected.
        reason: String,
    },
    /// A node cannot work on what reaches it.
    #[error("the node {node:?} ({op}): {reason}")]
    #[non_exhaustive]
    Node {
        /// The node's name, or that of its first output if it has none.
        node: String,
        /// Its op.
        op: String,
        /// What is wrong.
        reason: String,
    },
    /// A node needs values from the GPU where nothing can be read: in a capture, a [`torch::job`] or a dry run, or for
    /// a run that blocks, in `record`.
    #[error(
        "the node {node:?} ({op}) needs values from the GPU, and none can be read here; give the input that \
         decides them as a host value, or use `Model::job` in a frame and `Model::rehearse` in a dry run"
    )]
    #[non_exhaustive]
    MustRead {
        /// The node's name, or that of its first output if it has none.
        node: String,
        /// Its op.
        op: String,
    },
    /// The device failed, or memory ran out.
    #[error(transparent)]
    Torch(#[from] torch::Error),
}

/// `Result` with [`Error`] as its default error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An op that cannot run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unsupported {
    /// Its name, after its domain if that is not ONNX's own. If only some of its forms are
    /// unsupported, this says which.
    pub op: String,
    /// The nodes that use it.
    pub nodes: Vec<String>,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown = &self.nodes[..self.nodes.len().min(SHOWN)];
        write!(f, "{} in {shown:?}", self.op.escape_debug())?;
        match self.nodes.len() - shown.len() {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

/// Returns an error with this text unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($reason)+).into());
        }
    };
}
pub(crate) use ensure;
