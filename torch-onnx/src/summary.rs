//! What can be told of a file without a GPU.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::Path;

use crate::file::{Graph, Name, beside, read_model};
use crate::ops::{self, Reads};
use crate::{Options, Port, Result, Unsupported};

/// A description of a model. It prints as a report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// What it takes.
    pub inputs: Vec<Port>,
    /// What it gives.
    pub outputs: Vec<Port>,
    /// The version of ONNX's own ops that it uses.
    pub opset: i64,
    /// The size of its weights in the file.
    pub weight_bytes: u64,
    /// Each op, with how many nodes use it.
    pub ops: BTreeMap<String, usize>,
    /// The ops that cannot run.
    pub unsupported: Vec<Unsupported>,
    /// The name and op of each node that needs values which depend on the inputs' data. A run reads
    /// those from the GPU, unless they come from [host values](crate::Feed), or are a count that only a scatter needs.
    pub reads: Vec<(String, String)>,
}

impl Options {
    /// Describes a file, even one with unsupported ops. It needs no GPU.
    pub fn inspect(&self, path: impl AsRef<Path>) -> Result<Summary> {
        let path = path.as_ref();
        let file = self.parse(&path.display().to_string(), read_model(path), &mut beside(path))?;
        let ports = |ports: &[(Name, Port)]| ports.iter().map(|(_, port)| port.clone()).collect();
        let (mut ops, mut reads) = (BTreeMap::new(), Vec::new());
        file.graph.for_each_node(&mut |node| *ops.entry(node.op.clone()).or_default() += 1);
        find_reads(
            &file.graph,
            &mut file.graph.inputs.iter().map(|&(name, _)| name).collect(),
            &mut reads,
        );
        Ok(Summary {
            inputs: ports(&file.graph.inputs),
            outputs: ports(&file.graph.outputs),
            opset: file.opset,
            weight_bytes: file.weights.values().map(|raw| raw.bytes.len() as u64).sum(),
            ops,
            unsupported: self.unsupported(&file),
            reads,
        })
    }
}

/// `varying` has the values that only the GPU knows.
fn find_reads(graph: &Graph, varying: &mut HashSet<Name>, reads: &mut Vec<(String, String)>) {
    for node in &graph.nodes {
        let varies = |at: &usize| node.input(*at).is_some_and(|name| varying.contains(&name));
        let has_varying_input = (0..node.inputs.len()).any(|at| varies(&at));
        let mut must_read = match ops::find(node).map(|op| op.reads) {
            // Its regions decide how many samples it takes.
            _ if node.op == "RoiAlign" => {
                node.int("sampling_ratio").unwrap_or(0) == 0 && varies(&1)
            }
            Ok(Reads::Inputs(positions)) => positions.iter().any(varies),
            Ok(Reads::Data) => has_varying_input,
            Err(_) => false,
        };
        let mut gives_varying = has_varying_input || node.op.starts_with("Random");
        for body in node.subgraphs() {
            // A loop's first two inputs are its round and its condition.
            let carried = body.inputs.iter().skip(if node.op == "Loop" { 2 } else { 0 });
            varying.extend(carried.map(|&(name, _)| name).filter(|_| has_varying_input));
            find_reads(body, varying, reads);
            let varies = |(name, _): &(Name, Port)| varying.contains(name);
            must_read |= node.op == "Loop" && body.outputs.first().is_some_and(varies);
            gives_varying |= body.outputs.iter().any(varies);
        }
        if must_read {
            reads.push((node.label.to_string(), node.op.clone()));
        }
        if gives_varying
            && !["OptionalHasElement", "SequenceLength", "Shape", "Size"].contains(&&*node.op)
        {
            varying.extend(node.outputs.iter().flatten());
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn section(
            f: &mut fmt::Formatter<'_>,
            title: &str,
            lines: impl IntoIterator<Item = impl fmt::Display>,
        ) -> fmt::Result {
            let lines: String = lines.into_iter().map(|line| format!("\n  {line}")).collect();
            write!(f, "\n{title}:{}", if lines.is_empty() { " none" } else { &lines })
        }
        let (nodes, mebibytes) =
            (self.ops.values().sum::<usize>(), self.weight_bytes as f64 / 1_048_576.0);
        write!(f, "Opset {}, {nodes} nodes, {mebibytes:.2} MiB of weights", self.opset)?;
        section(f, "Inputs", &self.inputs)?;
        section(f, "Outputs", &self.outputs)?;
        let ops = self.ops.iter().map(|(op, count)| format!("{} ×{count}", op.escape_debug()));
        section(f, "Ops", [ops.collect::<Vec<_>>().join(", ")])?;
        section(f, "Unsupported", &self.unsupported)?;
        let reads = self.reads.iter().map(|(node, op)| format!("{node:?} ({op})"));
        section(f, "Nodes that read back from the GPU", reads)
    }
}
