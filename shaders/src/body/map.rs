//! The elementwise body.

use super::THREADS;
use crate::emit::Emitter;
use crate::template::Vars;
use crate::{Program, Width, wgsl};

/// The side of the tiles of [`Order::Tiles`].
const TILE: u32 = 32;

/// A program of a [`Body::Map`](super::Body::Map).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MapPart {
    /// The position of its argument words, which [`Order::words`] gives.
    pub args: u16,
    /// How threads are laid over its elements.
    pub order: Order,
}

/// The order in which threads take elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// The order of memory, with this many elements or quads for each thread.
    Linear(u32),
    /// Square tiles of the result as a matrix, for a transposed operand. The program is scalar.
    Tiles,
}

impl Order {
    /// The argument words for `count` elements, the first of which is the number of workgroups.
    /// Only tiles use `cols`, which divides `count`.
    pub fn words(self, count: u32, cols: u32, width: Width) -> Vec<u32> {
        match self {
            Self::Linear(items) => vec![count.div_ceil(THREADS * items * width.elements()), count],
            Self::Tiles => vec![(count / cols).div_ceil(TILE) * cols.div_ceil(TILE), count, cols],
        }
    }

    fn items(self) -> u32 {
        match self {
            Self::Linear(items) => items,
            Self::Tiles => TILE * TILE / THREADS,
        }
    }
}

pub(super) fn wgsl(vars: &Vars, parts: &[MapPart], programs: &[Program]) -> String {
    let part = |(position, (&MapPart { args, order }, program)): (usize, (&MapPart, &Program))| {
        let mut emitter = Emitter::new(program);
        emitter.stores_of_items(order.items());
        vars.clone()
            .set("P", position)
            .set("WORKGROUPS", args)
            .set("COUNT", args + 1)
            .set("COLS", args + 2)
            .set("TILED", order == Order::Tiles)
            .set("ITEMS", order.items())
            .set("WIDTH", program.width.elements())
            .set("PROGRAM", emitter.finish())
            .render(wgsl::map::PART)
    };
    parts.iter().zip(programs).enumerate().map(part).collect::<String>()
        + &vars.clone().set("PARTS", parts.len()).render(wgsl::map::MAIN)
}
