//! Fills in the templates of a fused training kernel.

use torch_shaders::{QuadLayout, Template, Vars, register_type, wgsl};

use super::program::{Padded, RowProgram, Source, WEIGHT_PITCH};
use super::stages::{Stage, Stages, pitch};
use super::variant::{Blocks, Variant};
use crate::ir::NodeId;
use crate::lower::Builder;

pub(super) struct Text<'a, 'b> {
    pub(super) builder: &'b mut Builder<'a>,
    pub(super) id: NodeId,
    pub(super) program: &'b RowProgram,
    pub(super) stages: &'b Stages,
    pub(super) variant: Variant,
    pub(super) scratch: u8,
    pub(super) shared: &'b [(usize, Padded)],
    /// The bindings that are read or written in quads.
    pub(super) in_quads: Vec<u8>,
}

impl Text<'_, '_> {
    pub(super) fn template(mut self) -> Template {
        let (program, stages) = (self.program, self.stages);
        let [mut functions, mut body, mut ends, mut accumulators] = [const { String::new() }; 4];
        for value in &program.values {
            if let Source::Rows { operand } = value.source {
                functions += &self.rows(operand);
            }
        }
        let sums = program.places_of_sums();
        for (number, stage) in stages.all.iter().enumerate() {
            functions += &self.work(number, stage);
            body += &self.stage(number, stage);
            for &sum in &stage.sums {
                let Blocks { each: [tall, wide], lanes, .. } = self.variant.blocks(sums[sum]);
                for at in 0..tall * wide * lanes {
                    let (i, j, lane) = (at / lanes / wide, at / lanes % wide, at % lanes);
                    accumulators += &format!("sum{sum}_{i}_{j}_{lane} ");
                }
                body += &self.sum(sum, &sums).render(wgsl::training::SUM);
                ends += &self.sum(sum, &sums).render(wgsl::training::SUM_END);
            }
        }
        let Variant { rows, threads, ahead, .. } = self.variant;
        let quads = self.variant.workgroup_bytes(stages) / 16;
        let vars = (self.next_weight(0).set("AHEAD", ahead))
            .set_each(
                ["FUNCTIONS", "STAGES", "ENDS", "ACCUMULATORS"],
                [functions, body, ends, accumulators],
            )
            .set_each(["ROWS", "THREADS", "QUADS"], [rows, threads, quads]);
        Template::new(wgsl::training::MAIN, vars).with_quads(&self.in_quads)
    }

    fn bind(&mut self, operand: usize, in_quads: bool) -> u8 {
        let binding = self.builder.bind_node(self.builder.cx.trace.node(self.id).operand(operand));
        self.in_quads.extend(in_quads.then_some(binding));
        binding
    }

    /// The first quad of a value's tile, and the quads from one of its rows to the next.
    fn tile(&self, value: usize) -> [u32; 2] {
        [self.stages.starts[value] * self.variant.rows, pitch(self.program.values[value].width)]
    }

    fn start_in_scratch(&self, operand: usize) -> u32 {
        self.shared.iter().find(|it| it.0 == operand).expect("all rows share it").1.start
    }

    fn rows(&mut self, operand: usize) -> String {
        let trace = self.builder.cx.trace;
        let view = trace.strides(self.id, operand)[0];
        let [(_, row_stride), (width, column_stride)] = view.each();
        let in_quads = view.run() == QuadLayout::Contiguous;
        let offset = self.builder.offset_arg(self.id, operand);
        let strides = self.builder.push_args(&[row_stride, column_stride]);
        Vars::default()
            .set_each(["OFFSET", "ROW_STRIDE", "COLUMN_STRIDE"], [offset, strides, strides + 1])
            .set("OPERAND", operand)
            .set("BINDING", self.bind(operand, in_quads))
            .set("T", register_type(trace.node(trace.node(self.id).operand(operand)).dtype))
            .set("WIDTH", width)
            .set("IN_QUADS", in_quads)
            .render(wgsl::training::ROWS)
    }

    /// The statement that declares a value's quad.
    fn value(&mut self, at: usize) -> String {
        let (values, name) = (&self.program.values, format!("v{at}"));
        let quad = match &values[at].source {
            Source::Rows { operand } => format!("rows_{operand}(first + row, quad)"),
            Source::Vector { operand } => {
                format!("fetch4_{}({}u + quad)", self.scratch, self.start_in_scratch(*operand))
            }
            Source::Number { operand } => {
                let constant = self.builder.cx.trace.node(self.id).operand(*operand);
                let word = self.builder.value_args(constant, 1);
                format!("vec4(bitcast<{}>(args.a{word}))", register_type(values[at].dtype))
            }
            Source::Product { .. } => "product".to_owned(),
            Source::Apply(op, operands) => {
                let names: Vec<_> = operands.iter().map(|it| format!("v{it}")).collect();
                return op.on_quads(&name, values[operands[0]].dtype, values[at].dtype, &names);
            }
        };
        format!("    let {name} = {quad};\n")
    }

    fn work(&mut self, number: usize, stage: &Stage) -> String {
        let read = |&at: &usize| format!("    let v{at} = tiles[{}u + at];\n", self.tile(at)[0]);
        let mut values: String = stage.reads.iter().map(read).collect();
        values.extend(stage.computes.iter().map(|&at| self.value(at)));

        let keep = |&at: &usize| {
            format!("    tiles[{}u + at] = select(vec4f(), v{at}, is_inside);\n", self.tile(at)[0])
        };
        let mut stores: String = stage.keeps.iter().map(keep).collect();
        let operands = self.builder.cx.trace.node(self.id).operands.len();
        let (first, in_quads) =
            (operands - 1 - self.program.results.len(), stage.width.is_multiple_of(4));
        for &result in &stage.results {
            stores += &Vars::default()
                .set("BINDING", self.bind(first + result, in_quads))
                .set("VALUE", format!("v{}", self.program.results[result]))
                .set("WIDTH", stage.width)
                .set("IN_QUADS", in_quads)
                .render(wgsl::training::RESULT);
        }
        Vars::default()
            .set("STAGE", number)
            .set_each(["WIDTH", "PITCH"], [stage.width, pitch(stage.width)])
            .set_each(["VALUES", "STORES"], [values, stores])
            .render(wgsl::training::WORK)
    }

    /// The tile that a stage multiplies, and where its weight starts.
    fn product(&self, stage: &Stage) -> Option<(usize, u32)> {
        match self.program.values[stage.product?].source {
            Source::Product { of, weight } => Some((of, self.start_in_scratch(weight))),
            _ => None,
        }
    }

    /// What fetches the weight of the first product from the stage `number` on. After the last stage comes the first.
    fn next_weight(&self, number: usize) -> Vars {
        let mut stages = self.stages.all[number..].iter().chain(&self.stages.all);
        let next = stages.find_map(|it| Some([self.product(it)?.1, it.width.div_ceil(4)]));
        Vars::default()
            .set_each(["NEXT_WEIGHT", "NEXT_QUADS"], next.expect("a program has a product"))
            .set_each(["SCRATCH", "WEIGHT_PITCH"], [self.scratch.into(), WEIGHT_PITCH])
    }

    fn stage(&self, number: usize, stage: &Stage) -> String {
        let (Variant { rows, ahead, .. }, units) = (self.variant, self.variant.units(stage.width));
        let mut vars = (self.next_weight(number + 1).set("STAGE", number))
            .set_each(
                ["UNITS", "ROWS_EACH", "QUADS"],
                [units, rows / units, stage.width.div_ceil(4)],
            )
            .set("HAS_PRODUCT", stage.product.is_some())
            .set("WRITES_TILES", !stage.keeps.is_empty());
        if let Some((of, weight)) = self.product(stage) {
            let depth = self.program.quads(of);
            let steps = (1..=ahead).rfind(|&it| depth.is_multiple_of(it)).unwrap_or(1);
            vars = vars
                .set_each(["LEFT", "LEFT_PITCH"], self.tile(of))
                .set_each(["DEPTH", "STEPS", "WEIGHT"], [depth, steps, weight])
                .set("SPARE_STEPS", (steps..ahead).map(|it| format!("{it} ")).collect::<String>());
        }
        vars.render(wgsl::training::STAGE)
    }

    fn sum(&self, number: usize, places: &[Padded]) -> Vars {
        let (sum, place) = (self.program.sums[number], places[number]);
        let Blocks { each, counts: [down, across], lanes, slices } = self.variant.blocks(place);
        let parts_start = self.shared.last().map_or(0, |it| it.1.end());
        Vars::default()
            .set("SUM", number)
            .set("SCRATCH", self.scratch)
            .set_each(["HAS_LEFT", "SLICED"], [sum.left.is_some(), slices > 1])
            .set_each(["LEFT", "LEFT_PITCH"], self.tile(sum.left.unwrap_or(sum.right)))
            .set_each(["RIGHT", "RIGHT_PITCH"], self.tile(sum.right))
            .set_each(["LEFT_QUADS", "RIGHT_QUADS"], [place.height.div_ceil(4), place.quads()])
            .set_each(["TALL", "WIDE"], each)
            .set_each(
                ["DOWN", "ACROSS", "BLOCKS", "PAIR"],
                [down, across, down * across, 2 - down % 2],
            )
            .set_each(["LANES", "SLICES", "ROWS"], [lanes, slices, self.variant.rows])
            .set_each(
                ["START", "ALL_SUMS"],
                [parts_start + place.start, places[places.len() - 1].end()],
            )
    }
}
