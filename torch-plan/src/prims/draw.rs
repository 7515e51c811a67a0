//! Writing a texture.

use torch_shaders::{Body, DrawParams, Level, Texels, Width};

use super::{Instance, Primitive};
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Step};

/// Writes a rectangle of a texture. Operands: the texture, which is an input or an earlier `Draw`, and then red, green, blue
/// and alpha, each `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Draw {
    pub texels: Texels,
    /// The left and the top.
    pub origin: [u32; 2],
    /// The width and the height.
    pub size: [u32; 2],
    /// Whether the operands' first row is the rectangle's last.
    pub is_flipped: bool,
}

impl Primitive for Draw {
    type Structure = Texels;
    type Sizes = (DrawParams, bool);

    fn describe(&self, node: &mut Describer) -> (Texels, Self::Sizes) {
        node.whole();
        node.rest_pointwise();
        node.values(&self.origin);
        (self.texels, (DrawParams { width: self.size[0], height: self.size[1] }, self.is_flipped))
    }

    fn class(_: Texels) -> Class {
        Class::Draw
    }

    fn count(node: Instance<Self>) -> u32 {
        node.sizes.0.width * node.sizes.0.height
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let (mut builder, (size, is_flipped)) = (Builder::new(cx), node.sizes);
        builder.bind_node(node.id);
        builder.value_args(node.id, 2);
        builder.start_program(cx.group, Width::Scalar);
        let others = cx.group.members().filter(|&(id, _)| id != node.id);
        others.for_each(|(id, level)| builder.add(id, level));
        let channels =
            [1, 2, 3, 4].map(|position| builder.operand(node.id, position, Level::Element));
        let body = torch_shaders::Draw { texels: node.structure, channels, is_flipped };
        Ok(builder.finish(Body::Draw(body), size.words(), body.workgroups(size))?.into())
    }
}
