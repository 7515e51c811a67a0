//! All that the passes know of a primitive.

use crate::prims::Method;

/// How a node gets its memory, and what may share its kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Memory that exists already. It is `donated` when nothing can see it after this run.
    Input { donated: bool },
    /// Computed wherever it is used, and never stored.
    Virtual,
    /// Memory with no contents yet.
    Empty,
    /// The operand's memory, or failing that new memory. With `keep`, the old contents are needed.
    Claim { keep: bool },
    /// Stores the second operand into the first, which is an `Empty` or a `Claim`.
    Write,
    /// Stores the other operands into the first, which is a texture. Only elementwise work can share its kernel.
    Draw,
    /// Each element has a thread of its own. With `indexes`, the first operand has to be in memory.
    Pointwise { indexes: bool },
    /// A team of threads reduces each row.
    Rows(Rows),
    /// A kernel of its own, whose operands are in memory, and which runs pointwise work on its
    /// results. With `prologue`, each workgroup could compute the first operand for itself.
    Epilogue { prologue: bool, sharing: Sharing },
    /// Kernels of its own that fuse with nothing. It has no value: it writes the `Empty` and `Claim`
    /// nodes among its operands, and a `ResultOf` stands for each. So it can have several results.
    Opaque,
    /// What the first operand holds, once the second, an `Opaque` node, has run.
    ResultOf,
}

/// Whether a kernel could share its dispatch with others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sharing {
    Never,
    /// A matmul whose dispatch later ones may join.
    Leads,
    /// A small matmul with the same input as an earlier small one, as K after Q. It may join that dispatch.
    Follows,
    /// A small convolution, which may join the dispatch of any other that has the same method.
    Branch(Method),
}

/// What fusion needs to know of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    /// Nodes with the same number reduce the same [`ReduceShape`](super::ReduceShape).
    pub(crate) shape: u32,
    /// Whether rows are so long that the reduction takes two dispatches.
    pub(crate) split: bool,
    pub(crate) one_row: bool,
    /// Whether keeping the reduction's operand alive costs more than a dispatch is worth.
    pub(crate) is_large: bool,
    /// How many times the threads of a team exchange their partial results.
    pub(crate) reductions: u8,
    /// Whether the result has one value for each row, and not one for each element.
    pub(crate) per_row: bool,
}

impl Class {
    pub(crate) const EPILOGUE: Self = Self::Epilogue { prologue: false, sharing: Sharing::Never };

    /// Whether the node's kernel has its values in registers, where another node could use them.
    pub(crate) fn gives_registers(self) -> bool {
        matches!(self, Self::Pointwise { .. } | Self::Rows(_) | Self::Epilogue { .. })
    }

    /// Whether the node could take the operand at `position` from a register.
    pub(crate) fn takes_register(self, position: usize) -> bool {
        match self {
            Self::Pointwise { indexes: false } | Self::Rows(_) => true,
            Self::Pointwise { indexes: true } | Self::Write | Self::Draw => position > 0,
            _ => false,
        }
    }

    /// Whether the node decides which kind of kernel its group is.
    pub(crate) fn is_anchor(self) -> bool {
        matches!(self, Self::Rows(_) | Self::Epilogue { .. } | Self::Draw)
    }

    /// Whether the node's result has one value for each row of a reduction.
    pub(crate) fn is_per_row(self) -> bool {
        matches!(self, Self::Rows(Rows { per_row: true, .. }))
    }

    /// The number of the shape that the node reduces within one dispatch.
    pub(crate) fn whole_rows(self) -> Option<u32> {
        match self {
            Self::Rows(Rows { shape, split: false, .. }) => Some(shape),
            _ => None,
        }
    }

    /// Whether the node stands for a value of the user's, and not only for memory or a number.
    pub fn is_computed(self) -> bool {
        !matches!(self, Self::Input { .. } | Self::Virtual | Self::Empty | Self::Claim { .. })
    }
}
