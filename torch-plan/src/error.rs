//! Why a trace cannot be planned for a device.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlanError {
    /// A value takes more bytes than a buffer can have.
    TooLarge { needed: u64, limit: u64 },
    /// A primitive's tensors take more storage bindings than a kernel can have.
    TooManyBindings { needed: u32, limit: u32 },
}

pub(crate) type Result<T> = std::result::Result<T, PlanError>;
