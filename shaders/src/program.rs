//! The fused part of a kernel: straight-line code over one flat index.

use crate::{DType, MapOp, ReduceOp};

/// The position of a value in [`Program::values`].
pub type ValueId = u16;

/// What one element, or one row, of a kernel loads, computes and stores.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    /// Every value, each after those that it uses.
    pub values: Vec<Instruction>,
    /// The values that reach memory.
    pub stores: Vec<Store>,
    /// How many neighbouring elements a thread takes at once.
    pub width: Width,
    /// Whether the program has one element for each two neighbouring results of the product that it finishes. The first
    /// of those is [`Expr::Product`], and the second [`Expr::Partner`].
    pub halved: bool,
}

impl Program {
    /// How many results of the product there are for each element of the program.
    pub(crate) fn share(&self) -> u32 {
        1 + u32::from(self.halved)
    }

    pub(crate) fn takes_partners(&self) -> bool {
        self.halved || self.values.iter().any(|value| value.expr == Expr::Partner)
    }
}

/// How many neighbouring elements a thread takes at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Width {
    /// A single element.
    #[default]
    Scalar,
    /// Four elements, starting at a multiple of four.
    Quad,
}

impl Width {
    /// The number of elements.
    pub const fn elements(self) -> u32 {
        match self {
            Self::Scalar => 1,
            Self::Quad => 4,
        }
    }

    /// The WGSL type of that many floats.
    pub const fn float_type(self) -> &'static str {
        match self {
            Self::Scalar => "f32",
            Self::Quad => "vec4f",
        }
    }
}

/// Whether a value exists once per element or, in a reducing kernel, once per row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Level {
    Element,
    Row,
}

/// A value of a program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Instruction {
    pub expr: Expr,
    pub dtype: DType,
    pub level: Level,
}

/// How a value is computed. Argument positions count from the end of the body's own parameters.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// The argument word at this position, read as the value's dtype.
    Arg(u16),
    /// The address that an access gives, as an integer.
    Address(Addressing),
    /// An element of the binding at this position.
    Load(u8, Addressing),
    /// A load from a vector that every row shares, such as a bias. The access takes the element's column, which saves a
    /// division. Tiled products of quads and reducing kernels know it.
    LoadByColumn(u8, Addressing),
    /// An element of the binding at this position, or zero when the index is out of range.
    Gather(u8, Indexed),
    /// A scalar operation.
    Apply(MapOp, Vec<ValueId>),
    /// An element value combined over its row.
    Reduce(ReduceOp, ValueId),
    /// The result of the matrix product that the program finishes.
    Product,
    /// The other result of its pair, whose index differs in the lowest bit. Rows are whole octets.
    Partner,
}

impl Expr {
    pub(crate) fn operands(&self) -> Vec<ValueId> {
        match self {
            Self::Arg(_) | Self::Address(_) | Self::Product | Self::Partner => Vec::new(),
            Self::Load(..) | Self::LoadByColumn(..) => Vec::new(),
            Self::Gather(_, at) => vec![at.index],
            Self::Apply(_, operands) => operands.clone(),
            Self::Reduce(_, operand) => vec![*operand],
        }
    }
}

/// An address that depends on an index in a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Indexed {
    /// The address for index 0.
    pub base: Addressing,
    /// The index.
    pub index: ValueId,
    /// The position of two argument words: the size and the stride of the indexed axis.
    pub args: u16,
}

/// A map from the flat index to an address, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Addressing {
    /// The address is the index.
    Flat,
    /// The index is split into `rank` coordinates, each with a stride.
    Strided {
        /// The position of the argument words: the offset, the outermost stride, and then a size
        /// and a stride for each further axis. Then come any reciprocals.
        args: u16,
        /// Whether each of those sizes has its [`reciprocal`], with which a division is a product of 64 bits.
        has_reciprocals: bool,
        /// The number of axes: at least 1.
        rank: u8,
        /// Where the four elements of a quad lie.
        run: QuadLayout,
    },
}

impl Addressing {
    /// Where the four elements of a quad lie.
    pub const fn run(self) -> QuadLayout {
        match self {
            Self::Flat => QuadLayout::Contiguous,
            Self::Strided { run, .. } => run,
        }
    }

    /// The WGSL for the address of `index`.
    pub fn wgsl(self, index: &str) -> String {
        let Self::Strided { args, rank, has_reciprocals, .. } = self else {
            return index.to_owned();
        };
        let mut outer = format!("({index})");
        let mut address = format!("args.a{args}");
        for axis in (1..u16::from(rank)).rev() {
            let (size, stride) = (args + 2 * axis, args + 2 * axis + 1);
            let (rest, quotient) = match has_reciprocals
                .then_some(args + 2 * u16::from(rank) + axis - 1)
            {
                Some(at) => {
                    let divisor = format!("args.a{size}, args.a{at}");
                    (
                        format!("rest_by({outer}, {divisor})"),
                        format!("quotient_by({outer}, {divisor})"),
                    )
                }
                None => (format!("({outer} % args.a{size})"), format!("({outer} / args.a{size})")),
            };
            address += &format!(" + {rest} * args.a{stride}");
            outer = quotient;
        }
        format!("{address} + {outer} * args.a{}", args + 1)
    }
}

/// What `quotient_by` multiplies by. For any number under 2³¹ the result is exact (Granlund and Montgomery, 1994).
pub fn reciprocal(divisor: u32) -> u32 {
    let divisor = u64::from(divisor.max(1));
    ((divisor.next_power_of_two() << 31) / divisor + 1) as u32
}

/// Where the four elements of a quad lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QuadLayout {
    /// Side by side, from a multiple of four.
    Contiguous,
    /// At one address.
    Repeated,
    /// Anywhere.
    Scattered,
}

/// A value written to a binding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Store {
    pub binding: u8,
    pub to: Destination,
    pub value: ValueId,
    pub level: Level,
}

/// Where a store goes. An index that is out of range stores nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    /// An address of the element's own.
    Own(Addressing),
    /// An address of the element's own, for a range of the elements alone.
    Range {
        /// From a position in the range to its address.
        access: Addressing,
        /// The position of two argument words: the first index, and how many there are.
        args: u16,
    },
    /// An indexed address, which other elements may store to as well.
    Scatter(Indexed),
    /// An indexed address, adding to what is there. The dtype is a number of 32 bits.
    ScatterAdd(Indexed),
    /// An entry of the table of faults, where a condition holds. The entry gets the run's stamp and the value's bits.
    Fault {
        /// A truth value.
        condition: ValueId,
        /// The position of three argument words: the number of elements, the entry, and the stamp.
        args: u16,
    },
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reciprocal_divides_exactly_around_every_kind_of_multiple() {
        let divisors = (1..300).chain(
            (9..31).flat_map(|bits| [-1, 0, 1].map(|it| (1u32 << bits).wrapping_add_signed(it))),
        );
        for divisor in divisors.chain([1_000_003, i32::MAX as u32]) {
            let shift = 63 - (divisor - 1).leading_zeros();
            let last = i32::MAX as u32 / divisor * divisor;
            for x in [0, divisor - 1, divisor, last - 1, last, i32::MAX as u32] {
                let quotient = (u64::from(x) * u64::from(super::reciprocal(divisor))) >> shift;
                assert_eq!(quotient, u64::from(x / divisor), "{x} / {divisor}");
            }
        }
    }
}
