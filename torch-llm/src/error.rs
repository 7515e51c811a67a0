//! What can go wrong.

/// A failure of a model's files, of a request, or of the GPU.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A model cannot be fetched or read, or is of a kind that is not supported.
    #[error("{name}: {reason}")]
    #[non_exhaustive]
    Model {
        /// Its path or its name.
        name: String,
        /// What is wrong.
        reason: String,
    },
    /// A prompt leaves no room for a reply. The conversation is as it was.
    #[error(
        "the context is full: the prompt has {tokens} tokens, and the limit is {context}; forget a turn, or raise it"
    )]
    #[non_exhaustive]
    ContextFull {
        /// The length of the prompt.
        tokens: usize,
        /// [`Limits::context`](crate::Limits::context).
        context: usize,
    },
    /// [`Conversation::keep_seat`](crate::Conversation::keep_seat) would leave no seat for the other conversations.
    #[error("one of the {seats} seats must be left to share; give a seat up, or raise the limit")]
    #[non_exhaustive]
    NoSeat {
        /// [`Limits::seats`](crate::Limits::seats).
        seats: usize,
    },
    /// A setting or a prompt cannot be used.
    #[error("{reason}")]
    #[non_exhaustive]
    Request {
        /// Why not.
        reason: String,
    },
    /// A reply's scores are infinite or NaN, even with every step in `F32`. That reply has ended with
    /// [`Finish::Failed`](crate::Finish::Failed), and the others go on.
    #[error("{name}: its scores are not finite, even in F32; its weights may be damaged")]
    #[non_exhaustive]
    NotFinite {
        /// The model's path or its name.
        name: String,
    },
    /// The library has failed, as for a lack of memory.
    #[error(transparent)]
    Torch(#[from] torch::Error),
}

/// A result whose error is, by default, [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn model(name: &str, reason: impl ToString) -> Self {
        Self::Model { name: name.to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn request(reason: impl ToString) -> Self {
        Self::Request { reason: reason.to_string() }
    }
}
