//! The elementwise work between two layers that share a kernel.

use torch_shaders::{DType, Expr, Instruction, Level, MapOp, Program};

use crate::ir::NodeId;
use crate::lower::Builder;
use crate::prims::Op;

/// What follows the product of a layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hidden {
    pub(crate) has_bias: bool,
    /// The dtype of the layer's product.
    pub(crate) dtype: DType,
    /// The layer's activation, whose result is the last term.
    pub(crate) terms: Vec<Term>,
}

/// A value in an activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Term {
    /// The layer's product, with its bias.
    Product,
    /// The layer's next operand.
    Operand,
    /// A function of `count` earlier terms.
    Apply { op: MapOp, dtype: DType, terms: [u8; 3], count: u8 },
}

/// What rounds an activation's product and its result to their dtypes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rounding {
    ByCaller,
    Within,
}

impl Hidden {
    /// The most terms in an activation, which is written out many times in the kernel.
    pub(crate) const MAX_TERMS: usize = 24;

    pub(super) fn operands(&self) -> usize {
        usize::from(self.has_bias)
            + self.terms.iter().filter(|&&term| term == Term::Operand).count()
    }

    /// The WGSL of `activation_NUMBER`, a function of a product and its column. The operand at `first` is the bias, or
    /// else the first that a term takes.
    pub(crate) fn wgsl(
        &self,
        number: usize,
        (id, first): (NodeId, usize),
        rounding: Rounding,
        builder: &mut Builder,
    ) -> String {
        let (mut program, mut position) = (Program::default(), first + usize::from(self.has_bias));
        let trace = builder.cx.trace;
        for (at, &term) in self.terms.iter().enumerate() {
            let (expr, dtype) = match term {
                Term::Product => (Expr::Product, self.dtype),
                Term::Operand => {
                    let (operand, source) = (trace.node(id).operand(position), position);
                    let expr = match trace.node(operand).op {
                        Op::Constant(()) => Expr::Arg(builder.value_args(operand, 1)),
                        _ => {
                            let address = builder.addresses(id, source, 0);
                            Expr::LoadByColumn(builder.bind_node(operand), address)
                        }
                    };
                    position += 1;
                    (expr, trace.node(operand).dtype)
                }
                Term::Apply { op, dtype, terms, count } => {
                    let operands = terms[..count.into()].iter().map(|&term| term.into()).collect();
                    (Expr::Apply(op, operands), dtype)
                }
            };
            let is_an_end = term == Term::Product || at + 1 == self.terms.len();
            let dtype =
                if is_an_end && rounding == Rounding::ByCaller { DType::F32 } else { dtype };
            program.values.push(Instruction { expr, dtype, level: Level::Element });
        }
        program.function(&format!("activation_{number}"))
    }
}
