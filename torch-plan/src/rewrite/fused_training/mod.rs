//! Narrow layers over many rows, the elementwise work around them, and the sums over rows that are their weights'
//! gradients become one kernel. No activation is stored, and no gradient of one.
//!
//! ```text
//! h = relu(x · w₁);  e = h · w₂ - y;  g = (h > 0) * (e · w₂ᵀ)
//! hᵀ · e,  xᵀ · g,  sum(e²)                                       become      training(x, w₁, w₂, y, w₂ᵀ)
//! ```
//!
//! The rule knows nothing of gradients: it takes any such work in which the rows stay apart. Where a loss mixes a row's
//! columns, as a softmax does, the forward pass stays for the loss to use, and the kernel computes it again.

mod region;
mod work;

use rustc_hash::FxHashMap;
use torch_shaders::{DType, ReduceOp};

use self::region::Region;
use self::work::{Batch, Work};
use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::{Empty, FusedTraining, Prim, ResultOf, RowProgram, RowSum, RowValue, Source};
use crate::{FastPath, Shape};

pub(super) fn apply(graph: &mut Graph) {
    // FXC takes many seconds over so long a kernel.
    if !graph.target.has(FastPath::FusedTraining) || !graph.target.has(FastPath::UnrolledLoops) {
        return;
    }
    let seeds = graph.order().iter().filter_map(|&id| Some((id, work::rows_summed_by(graph, id)?)));
    let mut seeds: Vec<_> = seeds.collect();
    let mut has_fused = false;
    while let Some((seed, rows)) = seeds.pop() {
        let batch = Batch::of(graph, rows);
        let connected = batch.connected_to(seed);
        seeds.retain(|&(id, _)| !connected[id as usize]);
        let region = Region::within(graph, &batch, &connected);
        has_fused |= graph.attempt(|graph| fuse(graph, &region)).is_some();
    }
    // A forward pass that stays has lost the gradients that needed its activations.
    if has_fused && graph.target.passes.rules.has("fused_mlp") {
        super::fused_mlp::apply(graph);
    }
}

/// Replaces the region's ends, and gives the node that computes them.
fn fuse(graph: &mut Graph, region: &Region) -> Option<Value> {
    let batch = region.batch;
    let mut writer = Writer {
        program: RowProgram { rows: batch.rows as u32, ..RowProgram::default() },
        region,
        operands: Vec::new(),
        values: FxHashMap::default(),
    };
    let (mut results, mut sums, mut repeated) = (Vec::new(), Vec::new(), 0);
    for &id in &region.members {
        writer.add(graph, id, batch.work(id)?);
        match batch.work(id)? {
            Work::Sum { .. } => sums.push(id),
            Work::Layer { weight, .. } if region.stays(id) => repeated += weight.numel() as u32,
            _ if region.ends.contains(&id) => results.push(id),
            _ => {}
        }
    }
    let Writer { mut program, mut operands, values, .. } = writer;
    program.results = results.iter().map(|id| values[id]).collect();

    let has_layer = program.values.iter().any(|it| matches!(it.source, Source::Product { .. }));
    let is_worth_it = has_layer
        && program.sums.iter().any(|sum| sum.left.is_some())
        && 2 * repeated < program.multiplications();
    let tall = program.values.iter().filter_map(|value| match value.source {
        Source::Rows { operand } => Some(operands[operand].node),
        _ => None,
    });
    // Each kernel binds the scratch too.
    let has_bindings = |pages: u64| pages < graph.target.max_bindings.into();
    let fits = has_bindings(graph.pages(tall.chain(results.iter().copied())))
        && operands.iter().all(|it| has_bindings(graph.pages([it.node])));
    (is_worth_it && fits && FusedTraining::suits(&program, graph.target)).then_some(())?;

    let (places, first_new) = (program.places_of_sums(), graph.len() as NodeId);
    let all_sums = Shape::from([4 * places.last()?.end() as usize]);
    graph.go_to(*sums.iter().find(|&&id| matches!(graph.prim(id), Prim::Matmul(_)))?);
    let memory = results.iter().map(|&id| (graph.node(id).dtype, graph.node(id).shape));
    let memory: Vec<_> = memory.chain([(DType::F32, all_sums)]).collect();
    let memory: Vec<_> =
        memory.into_iter().map(|(dtype, shape)| graph.push(Empty, dtype, shape, &[])).collect();
    operands.extend(&memory);
    graph.row_programs.push(program.into());
    let prim = FusedTraining { number: graph.row_programs.len() as u32 - 1 };
    let kernel = graph.push(prim, DType::F32, Shape::default(), &operands);
    let result_in = |graph: &mut Graph, memory: Value| {
        graph.push(ResultOf, graph.dtype(memory), memory.shape(), &[memory, kernel])
    };

    for (&id, &memory) in results.iter().zip(&memory) {
        let result = result_in(graph, memory);
        graph.replace(id, result);
    }
    let all_sums = result_in(graph, memory[results.len()]);
    for (&id, place) in sums.iter().zip(places) {
        let [start, height, pitch, width] =
            [4 * place.start, place.height, 4 * place.pitch, place.width].map(|it| it as usize);
        let padded = all_sums.narrow(0, start, height * pitch).reshape([height, pitch]);
        let mut sum = padded.expect("it is contiguous").narrow(1, 0, width);
        graph.go_to(id);
        if sum.numel() > graph.node(id).numel as usize {
            sum = total(graph, sum);
        }
        graph.replace(id, sum);
    }
    graph.reorder(region.order_with(graph, first_new..graph.len() as NodeId));
    Some(kernel)
}

/// The sum of one row. A short one is added up in elementwise work, which needs no dispatch of its own.
fn total(graph: &mut Graph, row: Value) -> Value {
    if row.numel() > 4 {
        return graph.reduce(ReduceOp::Sum, row, 1);
    }
    let terms: Vec<_> = (0..row.numel()).map(|at| row.narrow(1, at, 1)).collect();
    graph.combine(ReduceOp::Sum, &terms, DType::F32)
}

/// Writes a region as a program.
struct Writer<'a> {
    program: RowProgram,
    region: &'a Region<'a>,
    operands: Vec<Value>,
    /// The program's value for each member.
    values: FxHashMap<NodeId, usize>,
}

impl Writer<'_> {
    fn add(&mut self, graph: &mut Graph, id: NodeId, work: &Work) {
        let source = match work {
            Work::Sum { left, right } => {
                let (left, right) =
                    (left.map(|it| self.value(graph, it)), self.value(graph, *right));
                return self.program.sums.push(RowSum { left, right });
            }
            Work::Layer { input, weight } => Source::Product {
                of: self.value(graph, *input),
                weight: self.operand(graph, *weight),
            },
            Work::Map(op, operands) => {
                Source::Apply(*op, operands.iter().map(|&it| self.value(graph, it)).collect())
            }
        };
        let node = graph.node(id);
        self.values.insert(id, self.program.values.len());
        self.program.values.push(RowValue {
            source,
            width: node.numel / self.program.rows,
            dtype: node.dtype,
        });
    }

    /// The program's value for a matrix with a row for each of the batch's.
    fn value(&mut self, graph: &mut Graph, matrix: Value) -> usize {
        if self.region.computes(graph, matrix) {
            return self.values[&matrix.node];
        }
        let (width, dtype) = (matrix.shape()[1] as u32, graph.dtype(matrix));
        let source = match graph.prim(matrix.node) {
            Prim::Constant(_) => {
                Source::Number { operand: self.operand(graph, matrix.unrepeated()) }
            }
            _ if matrix.layout.strides[0] == 0 && dtype == DType::F32 => {
                Source::Vector { operand: self.operand(graph, matrix.narrow(0, 0, 1)) }
            }
            _ => Source::Rows { operand: self.operand(graph, matrix) },
        };
        let (value, values) = (RowValue { source, width, dtype }, &mut self.program.values);
        values.iter().position(|known| *known == value).unwrap_or_else(|| {
            values.push(value);
            values.len() - 1
        })
    }

    fn operand(&mut self, graph: &mut Graph, value: Value) -> usize {
        let is_it = |&known: &Value| known.shape() == value.shape() && graph.are_same(known, value);
        self.operands.iter().position(is_it).unwrap_or_else(|| {
            self.operands.push(value);
            self.operands.len() - 1
        })
    }
}
