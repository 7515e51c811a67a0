//! The body that writes a texture.

use super::{THREADS, params};
use crate::emit::Emitter;
use crate::template::Vars;
use crate::{Level, Program, TexelAccess, Texels, ValueId, wgsl};

/// The columns of a workgroup's texels.
const TILE_WIDTH: u32 = 32;

/// Writes a rectangle of the texture that is the kernel's first binding. The program is scalar, with an element for each
/// texel. Its first two argument words are the rectangle's left and top.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Draw {
    /// The texture.
    pub texels: Texels,
    /// The values for red, green, blue and alpha.
    pub channels: [ValueId; 4],
    /// Whether the program's first row is the rectangle's last.
    pub is_flipped: bool,
}

params! {
    /// The size of the rectangle of a [`Draw`].
    DrawParams {
        /// Its columns.
        width,
        /// Its rows.
        height,
    }
}

impl Draw {
    /// The workgroups of the kernel. For a render pass, each row counts as one.
    pub fn workgroups(self, DrawParams { width, height }: DrawParams) -> u32 {
        match self.texels.access {
            TexelAccess::Render => height,
            _ => width.div_ceil(TILE_WIDTH) * height.div_ceil(THREADS / TILE_WIDTH),
        }
    }

    pub(super) fn wgsl(self, vars: Vars, program: &Program) -> String {
        let mut emitter = Emitter::new(program);
        let channels = self.channels.map(|id| emitter.lanes(id, 0, Level::Element).concat());
        emitter.stores(Level::Element, "true");
        (self.texels.vars(vars))
            .set("TILE_WIDTH", TILE_WIDTH)
            .set("FLIPPED", self.is_flipped)
            .set_each(["RED", "GREEN", "BLUE", "ALPHA"], channels)
            .set("PROGRAM", emitter.finish())
            .render(wgsl::texture::DRAW)
    }
}
