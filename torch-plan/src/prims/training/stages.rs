//! Divides a program into stages, and lays out the tiles of workgroup memory that pass between them.
//!
//! A stage is a product and the elementwise work after it. Only what a product or a sum takes has a tile, and a product
//! that later work needs. Any other value is computed again in each stage that needs it. For one hidden layer:
//!
//! ```text
//! stage 0: x                            keeps x
//! stage 1: h = relu(x · w₁)             keeps h
//! stage 2: e = h · w₂ - y               keeps e           sums hᵀ · e
//! stage 3: g = (h > 0) * (e · w₂ᵀ)      keeps g over h    sums xᵀ · g
//! ```

use super::program::{RowProgram, Source};

#[derive(Default)]
pub(super) struct Stage {
    pub(super) width: u32,
    /// The product that the stage starts with.
    pub(super) product: Option<usize>,
    /// The values that it reads from tiles, and those that it then computes, in order.
    pub(super) reads: Vec<usize>,
    pub(super) computes: Vec<usize>,
    /// The values that it writes to tiles.
    pub(super) keeps: Vec<usize>,
    /// The positions of the results that it stores, and of the sums that follow it.
    pub(super) results: Vec<usize>,
    pub(super) sums: Vec<usize>,
}

pub(super) struct Stages {
    pub(super) all: Vec<Stage>,
    /// For each value with a tile, the quads of each row that come before it.
    pub(super) starts: Vec<u32>,
    /// The quads of workgroup memory for each row.
    pub(super) quads: u32,
}

/// The quads from one row of a tile to the next. With an odd number, neighbouring rows lie in different banks.
pub(super) fn pitch(width: u32) -> u32 {
    width.div_ceil(4) | 1
}

impl Stages {
    pub(super) fn of(program: &RowProgram) -> Self {
        let mut divider = Divider { program, all: Vec::new(), stage_of: Vec::new() };
        divider.divide();
        divider.find_work();
        let mut stages = Self { all: divider.all, starts: vec![0; program.values.len()], quads: 0 };
        stages.lay_out(program);
        stages
    }

    /// Gives each tile the first gap that it fits in, or the place of a tile that its own stage reads for the last time.
    fn lay_out(&mut self, program: &RowProgram) {
        // A stage has three moments: its product, its elementwise work and its sums.
        let mut last_use = vec![0; program.values.len()];
        for (at, stage) in self.all.iter().enumerate() {
            if let Some(Source::Product { of, .. }) =
                stage.product.map(|it| &program.values[it].source)
            {
                last_use[*of] = 3 * at;
            }
            stage.reads.iter().for_each(|&value| last_use[value] = 3 * at + 1);
            for sum in stage.sums.iter().map(|&sum| program.sums[sum]) {
                sum.left.into_iter().chain([sum.right]).for_each(|it| last_use[it] = 3 * at + 2);
            }
        }
        // The start, the end and the last use of each tile that is needed still.
        let mut live: Vec<(u32, u32, usize)> = Vec::new();
        for (at, stage) in self.all.iter().enumerate() {
            live.retain(|&(.., last)| last > 3 * at);
            let size = pitch(stage.width);
            for &value in &stage.keeps {
                live.sort_unstable();
                let start = match live.iter().position(|&(.., last)| last == 3 * at + 1) {
                    Some(dying) => live.remove(dying).0,
                    None => live.iter().fold(
                        0,
                        |free, &(start, end, _)| {
                            if free + size <= start { free } else { end }
                        },
                    ),
                };
                live.push((start, start + size, last_use[value]));
                self.starts[value] = start;
                self.quads = self.quads.max(start + size);
            }
        }
    }
}

struct Divider<'a> {
    program: &'a RowProgram,
    all: Vec<Stage>,
    /// The first stage that could compute each value, unless any could.
    stage_of: Vec<Option<usize>>,
}

impl Divider<'_> {
    fn divide(&mut self) {
        let program = self.program;
        for (at, value) in program.values.iter().enumerate() {
            let stage = match &value.source {
                Source::Product { of, .. } => {
                    self.keep(*of);
                    Some(self.open(at, Some(at)))
                }
                Source::Apply(_, operands) => {
                    operands.iter().filter_map(|&it| self.stage_of[it]).max()
                }
                _ => None,
            };
            self.stage_of.push(stage);
        }
        for (at, sum) in program.sums.iter().enumerate() {
            let (left, right) = (sum.left.map_or(0, |it| self.keep(it)), self.keep(sum.right));
            self.all[left.max(right)].sums.push(at);
        }
        for (at, &value) in program.results.iter().enumerate() {
            let stage = self.stage(value);
            self.all[stage].results.push(at);
        }
    }

    fn open(&mut self, value: usize, product: Option<usize>) -> usize {
        let width = self.program.values[value].width;
        self.all.push(Stage { width, product, ..Stage::default() });
        self.all.len() - 1
    }

    /// The stage that gives `value`, which is a new one if the value depends on no other.
    fn stage(&mut self, value: usize) -> usize {
        let stage = self.stage_of[value].unwrap_or_else(|| self.open(value, None));
        *self.stage_of[value].insert(stage)
    }

    /// Gives `value` a tile, and says which stage writes that.
    fn keep(&mut self, value: usize) -> usize {
        let stage = self.stage(value);
        if !self.all[stage].keeps.contains(&value) {
            self.all[stage].keeps.push(value);
        }
        stage
    }

    /// Follows what each stage stores back to tiles, operands and its own product.
    fn find_work(&mut self) {
        let program = self.program;
        // Later stages go first, since they can add to what an earlier one keeps.
        for at in (0..self.all.len()).rev() {
            let mut is_needed = vec![false; program.values.len()];
            let results = self.all[at].results.iter().map(|&it| program.results[it]);
            results.chain(self.all[at].keeps.clone()).for_each(|it| is_needed[it] = true);
            for value in (0..is_needed.len()).rev() {
                if !is_needed[value] {
                    continue;
                }
                let source = &program.values[value].source;
                let is_read = self.stage_of[value].is_some_and(|own| {
                    let is_product = matches!(source, Source::Product { .. });
                    own < at && (is_product || self.all[own].keeps.contains(&value))
                });
                if is_read {
                    self.keep(value);
                    self.all[at].reads.push(value);
                    continue;
                }
                self.all[at].computes.push(value);
                if let Source::Apply(_, operands) = source {
                    operands.iter().for_each(|&it| is_needed[it] = true);
                }
            }
            self.all[at].computes.reverse();
        }
    }
}
