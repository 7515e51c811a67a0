//! What a correct program can meet. A wrong shape, dtype or device is a bug, and panics instead.

use std::fmt;
use std::panic::Location;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use torch_plan::prims::Reason;

/// A failure that the host could not see coming.
///
/// The `try` forms return it, and the plain forms panic with the same text.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No usable GPU or software adapter was found.
    #[error("no GPU adapter: {reason}")]
    #[non_exhaustive]
    NoAdapter {
        /// What was looked for, and what to install or change.
        reason: String,
    },
    /// The device was lost, or refused our work.
    #[error("the GPU device failed: {reason}")]
    #[non_exhaustive]
    Device {
        /// What wgpu reported.
        reason: String,
    },
    /// The driver had no memory left, even after the pool gave back what was idle.
    #[error("out of GPU memory: a buffer of {} was refused{}", Bytes(*.needed), CulpritList(.largest))]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the buffer.
        needed: u64,
        /// The largest values of the scope that needed it.
        largest: Vec<Culprit>,
    },
    /// One tensor is larger than the device can hold or a kernel can index.
    #[error("a tensor of {needed} bytes is past this device's limit of {limit} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// The size of the tensor, in bytes.
        needed: u64,
        /// The largest size allowed, in bytes.
        limit: u64,
    },
    /// One op's tensors together need more storage bindings than a kernel may have.
    #[error(
        "the tensors of {} need {needed} storage bindings{}, and this device allows {limit}; compute it in \
         parts, as with `chunk`, or ask for larger bindings, as `Device::raise_descriptor` does{}",
        .largest.first().map_or("one op".to_owned(), |it| format!("`{}`", it.op)), if *.binding_bytes == 0 { String::new() } else { format!(" of up to {}", Bytes(*.binding_bytes)) }, CulpritList(.largest)
    )]
    #[non_exhaustive]
    TooManyBindings {
        /// The bindings needed.
        needed: u32,
        /// The bindings allowed.
        limit: u32,
        /// The most that one binding covers.
        binding_bytes: u64,
        /// The result of the scope's op that has the largest tensors, and then its operands.
        largest: Vec<Culprit>,
    },
    /// A scope needs more memory than its own budget, or the device's, allows. Nothing was dispatched.
    #[error("over budget: {needed} bytes are needed and {allowed} are allowed{}{}", CulpritList(.largest), if .largest.is_empty() { "" } else { FIT_HINT })]
    #[non_exhaustive]
    OverBudget {
        /// The bytes needed.
        needed: u64,
        /// The bytes allowed.
        allowed: u64,
        /// The largest values of the scope that needed them.
        largest: Vec<Culprit>,
    },
    /// No plan of a scope with the option `fit` is within its limit. Nothing was dispatched.
    #[error("the scope does not fit: it needs at least {least} bytes, and {allowed} are allowed{}", CulpritList(.largest))]
    #[non_exhaustive]
    DoesNotFit {
        /// The least limit that was found to do.
        least: u64,
        /// The bytes allowed.
        allowed: u64,
        /// The largest values of the plan that needs least, which could be neither cut nor computed again.
        largest: Vec<Culprit>,
    },
    /// Work needs a kernel that is not compiled yet, and the device's [policy](crate::LateCompilePolicy) forbids
    /// compiling it now. Nothing was dispatched.
    #[error(
        "the kernel {kernel}{} at {}:{} is not compiled yet, and late compiles are forbidden; warm up this size \
         first, or allow them with `Device::set_late_compile_policy`",
        .label.as_ref().map(|it| format!(" of `{it}`")).unwrap_or_default(), .location.file(), .location.line()
    )]
    #[non_exhaustive]
    LateCompile {
        /// The kernel's name, as the profiler gives it.
        kernel: String,
        /// The line that the kernel is charged to.
        location: &'static Location<'static>,
        /// The [label](crate::labelled) of the op on that line.
        label: Option<Arc<str>>,
    },
    /// A [`warm_up`](crate::warm_up) has no sizes or too many, or its function gave an error.
    #[error("warm-up: {reason}")]
    #[non_exhaustive]
    WarmUp {
        /// What is wrong, and at which size.
        reason: String,
    },
    /// A kernel met a value that its op cannot take, and the tensor was computed from that op's result.
    #[error("{0}")]
    Fault(Box<Fault>),
    /// The tensor was escaped from a scope that panicked before it ran.
    #[error("the tensor escaped at {escaped_at} has no value, because its scope panicked")]
    #[non_exhaustive]
    Abandoned {
        /// The `escape!`.
        escaped_at: &'static Location<'static>,
    },
    /// The tensor was escaped in a [`dry_run`](crate::dry_run).
    #[error("a tensor made in a dry run has no value")]
    DryRun,
    /// A [`capture`](crate::capture) cannot be made, or replayed with these inputs.
    #[error("capture: {reason}")]
    #[non_exhaustive]
    Capture {
        /// What is wrong.
        reason: String,
    },
    /// The tensor's scope is still open on another thread.
    #[error(
        "the tensor escaped at {escaped_at} is still pending after {waited:?}, because its scope is \
         open on another thread; end that scope, or call `torch::synchronize()` in it, first"
    )]
    #[non_exhaustive]
    StillPending {
        /// The `escape!`.
        escaped_at: &'static Location<'static>,
        /// How long this thread waited.
        waited: Duration,
    },
    /// The tensor's work is in an engine's encoder, which has not been submitted.
    #[error(
        "the encoder given to `record` at {recorded_at} has not been submitted, so its tensors \
         can be used only inside `record`, and read only with `read`"
    )]
    #[non_exhaustive]
    NotSubmitted {
        /// The call of [`Device::record`](crate::Device::record).
        recorded_at: &'static Location<'static>,
    },
    /// The tensor was to be made by work in an engine's encoder, which was dropped.
    #[error(
        "the tensor has no value, because the encoder given to `record` at {recorded_at} was \
         dropped without being submitted"
    )]
    #[non_exhaustive]
    Discarded {
        /// The call of [`Device::record`](crate::Device::record).
        recorded_at: &'static Location<'static>,
    },
    /// The tensor's work was in an engine's encoder, which was submitted on the wrong side of another
    /// that shares a tensor with it.
    #[error(
        "the tensor has no value, because the encoder given to `record` at {recorded_at} and another \
         that shares a tensor with it were not submitted in the order that they were recorded"
    )]
    #[non_exhaustive]
    OutOfOrder {
        /// The call of [`Device::record`](crate::Device::record).
        recorded_at: &'static Location<'static>,
    },
    /// On Metal, the encoders that the engine has not submitted cannot take any more of our work.
    #[error(
        "unsubmitted encoders hold {limit} command buffers of tensor work, and Metal loses the \
         device at 4,096; submit, or put fewer reads and texture copies between the ops"
    )]
    #[non_exhaustive]
    EncoderFull {
        /// The command buffers that our work may take.
        limit: u32,
    },
    /// The tensor is made or written by a job that has not finished.
    #[error("the tensor belongs to the job started at {started_at}, which has not finished")]
    #[non_exhaustive]
    Unfinished {
        /// The call of [`job`](crate::job).
        started_at: &'static Location<'static>,
    },
    /// The tensor was to be made by a job that was cancelled.
    #[error("the tensor has no value, because the job started at {started_at} was cancelled")]
    #[non_exhaustive]
    Cancelled {
        /// The call of [`job`](crate::job).
        started_at: &'static Location<'static>,
    },
    /// The call would have to wait for the GPU, in a browser.
    #[error("a browser cannot wait for the GPU; {instead}")]
    #[non_exhaustive]
    WouldBlock {
        /// What to do there.
        instead: &'static str,
    },
    /// A buffer of the engine's does not suit what it was given for.
    #[error("the buffer cannot be used: {reason}")]
    #[non_exhaustive]
    Buffer {
        /// What it lacks.
        reason: String,
    },
    /// A texture of the engine's does not suit what it was given for.
    #[error("the texture cannot be used: {reason}")]
    #[non_exhaustive]
    Texture {
        /// What it lacks.
        reason: String,
    },
    /// An integer does not fit the 32 bits that it is stored in, or the type that it is read as.
    #[error("the integer {value} does not fit in {target}")]
    #[non_exhaustive]
    OutOfRange {
        /// The integer.
        value: i128,
        /// What it does not fit in.
        target: &'static str,
    },
    /// A [`Kernel`](crate::Kernel)'s shader is not valid, or asks for more than the device has.
    #[error(
        "the kernel {name:?}{}: {reason}",
        .position.map(|(line, column)| format!(", at line {line}, column {column}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    Kernel {
        /// The kernel's name.
        name: &'static str,
        /// The line and column of the fault, both from 1, if it lies at one place in the source.
        position: Option<(u32, u32)>,
        /// What is wrong.
        reason: String,
    },
    /// A function cannot be written as WGSL for one row.
    #[error("the shader function {name:?}: {reason}")]
    #[non_exhaustive]
    ShaderFn {
        /// The function's name.
        name: String,
        /// What is wrong, with the op and its line if one is at fault.
        reason: String,
    },
    /// The equation of an [`einsum`](crate::einsum) does not fit its operands.
    #[error("{reason}")]
    #[non_exhaustive]
    Equation {
        /// What is wrong with it.
        reason: String,
    },
    /// The parts of a [`Quantized`](crate::Quantized) weight do not fit each other.
    #[error("they make no quantised weight: {reason}")]
    #[non_exhaustive]
    Quantized {
        /// What is wrong with them.
        reason: String,
    },
    /// Some bytes are no saved state of a [`Generator`](crate::Generator).
    #[error("the generator's state cannot be loaded: {reason}")]
    #[non_exhaustive]
    GeneratorState {
        /// What is wrong with them.
        reason: String,
    },
    /// A file cannot be read or written, or does not hold what it should.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
}

/// Something that only a kernel can see, such as an index out of range.
///
/// A read of the op's result, or of anything computed from it, gives it as [`Error::Fault`]. One that
/// no read has given is kept for [`Device::take_faults`](crate::Device::take_faults).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// The op that met it, or whose gradient did.
    pub op: &'static str,
    /// Where that was called.
    pub location: &'static Location<'static>,
    /// The [label](crate::labelled) that it was recorded under, such as an ONNX node's name.
    pub label: Option<Arc<str>>,
    /// Whether it was the op's gradient that met it.
    pub backward: bool,
    /// The value at fault. If there were several, it is any one of them.
    pub value: f64,
    pub(crate) reason: Reason,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, location, label, backward, value, reason } = self;
        if let Some(label) = label {
            write!(f, "`{label}`, ")?;
        }
        let part = if *backward { "the gradient of " } else { "" };
        write!(f, "{part}{op} at {}:{}: ", location.file(), location.line())?;
        match reason {
            Reason::Index(size) => {
                write!(f, "the index {value} is out of range for a dimension of size {size}")
            }
            Reason::Other(reason) if value.fract() == 0.0 && value.abs() < 1e15 => {
                write!(f, "{reason}: {value}")
            }
            // Any other value was an `f32`, and has no more digits than that.
            Reason::Other(reason) => write!(f, "{reason}: {:?}", *value as f32),
        }
    }
}

impl std::error::Error for Fault {}

/// One of the largest values of a scope that ran out of memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Culprit {
    /// The `let` that it was computed for, if that is in a scope's own body.
    pub variable: Option<&'static str>,
    /// The [label](crate::labelled) that it was recorded under.
    pub label: Option<Arc<str>>,
    /// The op that made it.
    pub op: &'static str,
    /// Where that was called.
    pub location: &'static Location<'static>,
    /// Its size.
    pub bytes: u64,
}

struct CulpritList<'a>(&'a [Culprit]);

impl fmt::Display for CulpritList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.0.is_empty() {
            f.write_str("; the largest values are:")?;
        }
        self.0.iter().try_for_each(|Culprit { variable, label, op, location, bytes }| {
            let name = label
                .as_deref()
                .or(*variable)
                .map(|name| format!("`{name}`, "))
                .unwrap_or_default();
            write!(
                f,
                "\n  {:>10}  {name}{op} at {}:{}",
                Bytes(*bytes),
                location.file(),
                location.line()
            )
        })
    }
}

impl Error {
    /// The same error, with the values to blame if it is about memory.
    pub(crate) fn blaming(mut self, culprits: impl FnOnce() -> Vec<Culprit>) -> Self {
        if let Self::OutOfMemory { largest, .. }
        | Self::OverBudget { largest, .. }
        | Self::DoesNotFit { largest, .. } = &mut self
        {
            *largest = culprits();
        }
        self
    }

    /// The same error, with a binding's size and the op to blame if it is about bindings.
    pub(crate) fn blaming_op(
        mut self,
        bytes: u32,
        culprits: impl FnOnce() -> Vec<Culprit>,
    ) -> Self {
        if let Self::TooManyBindings { binding_bytes, largest, .. } = &mut self {
            (*binding_bytes, *largest) = (bytes.into(), culprits());
        }
        self
    }

    /// An [`Error::File`], for loaders of other formats.
    pub fn file(path: impl Into<PathBuf>, reason: impl fmt::Display) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }
}

const FIT_HINT: &str = "\nWith the option `fit = BYTES`, a scope is cut into parts that fit.";

/// `Result` with [`Error`] as its default error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The plain form of a `try` call: panics at the caller's line, with the error's own text.
#[track_caller]
pub(crate) fn or_panic<T>(result: Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

/// Prints a size in the largest fitting unit, where 1 KB is 1024 bytes.
pub(crate) struct Bytes(pub(crate) u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0 {
            bytes @ 0..1024 => format!("{bytes} B"),
            bytes @ 1024..1_048_576 => format!("{:.2} KB", bytes as f64 / 1024.0),
            bytes => format!("{:.2} MB", bytes as f64 / 1_048_576.0),
        })
    }
}

impl Error {
    pub(crate) fn capture(reason: impl Into<String>) -> Self {
        Self::Capture { reason: reason.into() }
    }
}

#[doc(hidden)]
impl From<torch_plan::PlanError> for Error {
    fn from(error: torch_plan::PlanError) -> Self {
        use torch_plan::PlanError::{TooLarge, TooManyBindings};
        match error {
            TooLarge { needed, limit } => Self::TooLarge { needed, limit },
            TooManyBindings { needed, limit } => {
                Self::TooManyBindings { needed, limit, binding_bytes: 0, largest: Vec::new() }
            }
        }
    }
}
