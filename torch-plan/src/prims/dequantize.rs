//! The values of a weight in blocks. Selection composes them of elementwise work.

use torch_shaders::Blocks;

use super::Primitive;
use crate::ir::{Class, Describer};

/// Operands: the words of the codes, the scales, and whichever it has of zero points, words of high bits and words of
/// subscales. Each is a matrix with a row for each of the weight's. The result is `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dequantize {
    pub blocks: Blocks,
}

impl Primitive for Dequantize {
    type Structure = Blocks;
    type Sizes = ();

    fn describe(&self, node: &mut Describer) -> (Blocks, ()) {
        node.rest_shaped();
        (self.blocks, ())
    }

    fn class(_: Blocks) -> Class {
        Class::Opaque
    }
}
