//! The two matrix-product bodies, which share their operand fetch and their epilogue.

use super::{elementwise, params, team_entry, team_reduction};
use crate::template::Vars;
use crate::{Access, Program};

params! {
    /// The sizes of a batch of `[m, k] × [k, n]` products.
    MatmulParams {
        /// The number of products.
        batch,
        /// The rows of the result.
        m,
        /// The columns of the result.
        n,
        /// The length of each sum.
        k,
    }
}

/// How one matrix of a product is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// Its binding.
    pub binding: u8,
    /// From the batch index to its first element.
    pub batch: Access,
    /// From a row of the left matrix, or a column of the right, to its distance from the first.
    pub line: Access,
    /// From a step of `k` to its distance from the first. With several axes here and in `line`, the
    /// matrix can be the windows of an image, which makes the product a convolution.
    pub step: Access,
    /// Whether its nearest elements in memory are neighbours along `k`.
    pub along_k: bool,
    /// Whether those can be loaded as aligned quads.
    pub quads: bool,
}

/// How a workgroup divides its part of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Threads along `m` and `n`: multiples of 4 and 8.
    pub threads: [u32; 2],
    /// The 4×4 blocks of results that each thread holds, along `m` and `n`.
    pub blocks: [u32; 2],
    /// The part of `k` staged in workgroup memory at once. It must give each thread a whole number
    /// of 4×4 blocks of each matrix to fetch.
    pub depth: u32,
}

impl Tile {
    /// The rows and columns that a workgroup computes.
    pub const fn size(self) -> [u32; 2] {
        [self.threads[0] * self.blocks[0] * 4, self.threads[1] * self.blocks[1] * 4]
    }

    /// The workgroup memory that it needs, in bytes.
    pub const fn workgroup_bytes(self) -> u32 {
        let [rows, cols] = self.size();
        let skew = 2 * (self.depth / 4) * 16;
        (rows + cols) * self.depth * 4 + skew
    }
}

pub(super) fn tiled(vars: Vars, program: &Program, operands: &[Operand; 2], tile: Tile) -> String {
    let [rows, cols] = tile.size();
    let threads = tile.threads[0] * tile.threads[1];
    let vars = vars
        .set("THREADS", threads)
        .set("THREADS_M", tile.threads[0])
        .set("THREADS_N", tile.threads[1])
        .set("BLOCKS_M", tile.blocks[0])
        .set("BLOCKS_N", tile.blocks[1])
        .set("DEPTH", tile.depth)
        .set("A_FETCHES", rows * tile.depth / 16 / threads)
        .set("B_FETCHES", cols * tile.depth / 16 / threads)
        .set("A_ALONG_K", operands[0].along_k)
        .set("B_ALONG_K", operands[1].along_k);
    shared(&vars, program, operands) + &vars.render(include_str!("../wgsl/matmul.wgsl"))
}

pub(super) fn matvec(vars: Vars, program: &Program, operands: &[Operand; 2], rows: u32) -> String {
    shared(&vars, program, operands)
        + &team_entry(&vars)
        + &team_reduction(&vars, "team_sum", "vec4f", "a + b")
        + &vars.set("ROWS", rows).render(include_str!("../wgsl/matvec.wgsl"))
}

fn shared(vars: &Vars, program: &Program, [a, b]: &[Operand; 2]) -> String {
    let fetch = |side: &str, extent: &str, operand: &Operand| {
        Vars::default()
            .set("SIDE", side)
            .set("EXTENT", extent)
            .set("B", operand.binding)
            .set("ORIGIN", operand.batch.wgsl("batch"))
            .set("LINE", operand.line.wgsl("line"))
            .set("STEP", operand.step.wgsl("k"))
            .set("ALONG_K", operand.along_k)
            .set("QUADS", operand.quads)
            .render(include_str!("../wgsl/operand.wgsl"))
    };
    let epilogue = vars.clone().set("PROGRAM", elementwise(program));
    fetch("a", "args.m", a)
        + &fetch("b", "args.n", b)
        + &epilogue.render(include_str!("../wgsl/epilogue.wgsl"))
}
