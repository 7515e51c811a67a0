//! Scalar operations on whole quads, for bodies that keep values of their own.

use crate::math::Imports;
use crate::{DType, MapOp};

impl MapOp {
    /// The lines that declare the quad `name` as this op on each lane of the quads `operands`. The first operand has
    /// the dtype `from`.
    pub fn on_quads(self, name: &str, from: DType, to: DType, operands: &[String]) -> String {
        let mut imports = Imports::default();
        let lanes = ["x", "y", "z", "w"].map(|lane| {
            let scalars: Vec<_> = operands.iter().map(|quad| format!("{quad}.{lane}")).collect();
            self.wgsl(from, to, &scalars, &mut imports)
        });
        format!("{}    let {name} = vec4({});\n", imports.line(), lanes.join(", "))
    }
}
