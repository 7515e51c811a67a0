//! Finds the quantised matrices that the library's products and lookups can take as they are.
//!
//! Each becomes a float weight in the graph, so `MatMul(x, DequantizeLinear(codes, scale))` is left as
//! `MatMul(x, weight)`. Whatever does not fit is left alone, for its op to unpack or to refuse. A matrix with
//! several uses, as a language model's table of tokens has, is stored once.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::repack::{Blocks, Layout, Sharing};
use super::{File, Name, Node, Raw};
use crate::ElementType::{self, F64, U8};

/// A value of the graph that some [`Blocks`] stand for.
pub(crate) struct BlockUse {
    pub(crate) name: Name,
    pub(crate) ty: ElementType,
    /// Whether the value is the transpose of `[out, in]`.
    pub(crate) transposed: bool,
}

/// The weights that a matrix is made of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Parts {
    codes: Name,
    /// With no scales, the matrix is its codes less their zero points.
    scales: Option<Name>,
    zeros: Option<Name>,
    layout: Layout,
}

/// What takes the place of a node whose matrix becomes a weight.
enum Rewrite {
    /// Nothing does. The node's result is the weight.
    Weight,
    /// A lookup of these rows.
    Gather(Option<Name>),
    MatMul {
        bias: Option<Name>,
    },
    /// The same node, with the weight and a zero as its inputs at these positions.
    Centred([usize; 2]),
}

struct Finder<'a> {
    file: &'a File,
    producers: &'a HashMap<Name, Arc<Node>>,
    matrices: &'a HashMap<Name, bool>,
    /// The values that something dequantises or transposes as a whole.
    whole: &'a HashSet<Name>,
}

impl File {
    /// Takes out the matrices of more than `least` elements, unless `is_fixed` says no to one of their parts.
    pub(crate) fn take_blocks(
        &mut self,
        least: usize,
        is_fixed: &dyn Fn(&str) -> bool,
    ) -> Vec<(Blocks, Vec<BlockUse>)> {
        let (producers, matrices) = (self.producers(), self.matrices());
        let takes_whole = |node: &&Arc<Node>| matches!(&*node.op, "DequantizeLinear" | "Transpose");
        let whole = producers.values().filter(takes_whole).filter_map(|it| it.input(0)).collect();
        let (mut found, mut known) = (Vec::new(), HashMap::new());
        self.rewrite_nodes(&mut |file, node| {
            let finder = Finder { file, producers: &producers, matrices: &matrices, whole: &whole };
            let (parts, transposed, rewrite) = finder.find(node)?;
            // A part is left out, or it has to be a weight.
            let weight = |name: Option<Name>| match name {
                None => Some(None),
                Some(name) => {
                    file.weights.get(&name).filter(|_| is_fixed(&file.names[name])).map(Some)
                }
            };
            let (codes, scales, zeros) =
                (weight(Some(parts.codes))??, weight(parts.scales)?, weight(parts.zeros)?);
            let at = (*known.entry(parts).or_insert_with(|| {
                let blocks = Blocks::new(parts.layout, codes, scales, zeros);
                found.push((blocks.filter(|it| it.shape[0] * it.shape[1] > least)?, Vec::new()));
                Some(found.len() - 1)
            }))?;
            let ty = scales.map_or(F64, |it| it.ty);
            let (name, nodes) = file.rewrite(node, rewrite)?;
            found[at].1.push(BlockUse { name, ty, transposed });
            Some(nodes)
        });
        found
    }

    /// The name of a float weight, and the nodes that do the work of `node` with it.
    fn rewrite(&mut self, node: &Node, rewrite: Rewrite) -> Option<(Name, Vec<Node>)> {
        let weight = self.add_name(format!("the matrix of {}", node.label));
        let nodes = match rewrite {
            Rewrite::Weight => return Some((node.output(0)?, Vec::new())),
            Rewrite::Gather(rows) => {
                vec![node.part("Gather", &[Some(weight), rows], &node.outputs)]
            }
            Rewrite::MatMul { bias } => {
                let factors = [node.input(0), Some(weight)];
                self.with_bias(node.part("MatMul", &factors, &node.outputs), bias)
            }
            Rewrite::Centred([codes_at, zero_at]) => {
                let zero = self.add_name(format!("the zero point of {}", node.label));
                self.weights.insert(zero, Raw::of_ints([0; 0].into(), &[0]));
                let mut inputs = node.inputs.clone();
                inputs.resize(inputs.len().max(zero_at + 1), None);
                (inputs[codes_at], inputs[zero_at]) = (Some(weight), Some(zero));
                vec![Node { inputs, ..node.clone() }]
            }
        };
        Some((weight, nodes))
    }
}

impl Finder<'_> {
    /// The matrix of `node`, whether the graph sees it transposed, and what the node becomes.
    fn find(&self, node: &Node) -> Option<(Parts, bool, Rewrite)> {
        let centred = |at @ [codes, zeros]: [usize; 2], turned| {
            let (codes, zeros) = (node.input(codes)?, node.input(zeros));
            let sharing = if self.is_one(zeros) { Sharing::All } else { Sharing::Row };
            let layout = Layout::Affine { sharing, turned };
            Some((Parts { codes, scales: None, zeros, layout }, turned, Rewrite::Centred(at)))
        };
        match node.op.strip_prefix("com.microsoft.").unwrap_or(&node.op) {
            "DequantizeLinear" => self.dequantized(node),
            "MatMulInteger" | "DynamicQuantizeMatMul" => centred([1, 3], true),
            "MatMulIntegerToFloat" => centred([1, 5], true),
            "QAttention" => centred([1, 7], true),
            "QLinearMatMul" => centred([3, 5], true),
            "QGemm" => centred([3, 5], node.int("transB").unwrap_or(0) == 0),
            "MatMulNBits" => {
                let parts = self.in_bits(node, [size(node, "N")?, size(node, "K")?], 1)?;
                Some((parts, true, Rewrite::MatMul { bias: node.input(5) }))
            }
            "GatherBlockQuantized" => {
                Some((self.table(node)?, false, Rewrite::Gather(node.input(1))))
            }
            _ => None,
        }
    }

    fn made_by(&self, name: Name, op: &str) -> Option<&Arc<Node>> {
        self.producers.get(&name).filter(|node| node.op == op)
    }

    /// Whether this scale or zero point is the same for all codes.
    fn is_one(&self, name: Option<Name>) -> bool {
        name.is_none_or(|name| self.file.weights.get(&name).is_some_and(|it| it.shape.numel() == 1))
    }

    /// A `DequantizeLinear` of a matrix, of its transpose or of some of its rows, if the scales run the way that a
    /// product needs.
    fn dequantized(&self, node: &Node) -> Option<(Parts, bool, Rewrite)> {
        let (codes, scales, zeros) = (node.input(0)?, Some(node.input(1)?), node.input(2));
        let axis = node.int("axis").unwrap_or(1);
        (node.int("output_dtype").unwrap_or(0) == 0 && (-2..2).contains(&axis)).then_some(())?;
        let parts = |codes, sharing, turned| Parts {
            codes,
            scales,
            zeros,
            layout: Layout::Affine { sharing, turned },
        };
        if let Some(lookup) = self.made_by(codes, "Gather") {
            // A table with no other use stays as it is.
            let table = lookup.input(0).filter(|table| self.whole.contains(table))?;
            (self.is_one(scales) && lookup.int("axis").unwrap_or(0) == 0).then_some(())?;
            return Some((
                parts(table, Sharing::All, false),
                false,
                Rewrite::Gather(lookup.input(1)),
            ));
        }
        let transposed = *self.matrices.get(&node.output(0)?)?;
        let turn = self.made_by(codes, "Transpose").filter(|it| it.swaps_two_axes());
        let is_along_rows = matches!(axis, 1 | -1) != transposed;
        let sharing = match usize::try_from(node.int("block_size").unwrap_or(0)).ok()? {
            _ if self.is_one(scales) => Sharing::All,
            0 if !is_along_rows => Sharing::Row,
            block @ 1.. if is_along_rows && turn.is_none() => Sharing::Block(block),
            _ => return None,
        };
        let stored = turn.map_or(Some(codes), |turn| turn.input(0))?;
        Some((parts(stored, sharing, transposed != turn.is_some()), transposed, Rewrite::Weight))
    }

    /// The parts of a `MatMulNBits` or a `GatherBlockQuantized`, whose shapes do not matter.
    fn in_bits(&self, node: &Node, shape: [usize; 2], codes_at: usize) -> Option<Parts> {
        let stored = |at| {
            let name = node.input(at)?;
            self.made_by(name, "Reshape").map_or(Some(name), |reshape| reshape.input(0))
        };
        let (block, bits) = (size(node, "block_size")?, node.int("bits").unwrap_or(4));
        let layout = Layout::InBits { shape, block, bits };
        Some(Parts { codes: stored(codes_at)?, scales: Some(stored(2)?), zeros: stored(3), layout })
    }

    /// The table of a `GatherBlockQuantized`, if it is a matrix with blocks along its rows.
    fn table(&self, node: &Node) -> Option<Parts> {
        let axes = (node.int("gather_axis").unwrap_or(0), node.int("quantize_axis").unwrap_or(1));
        matches!(axes, (0, 1 | -1)).then_some(())?;
        let (codes, weights) = (node.input(0)?, &self.file.weights);
        let (raw, sizes) = match self.made_by(codes, "Reshape") {
            Some(reshape) => {
                let sizes = weights.get(&reshape.input(1)?)?.numbers().take(3);
                let sizes = sizes.map(|size| usize::try_from(i32::try_from(size.int()).ok()?).ok());
                (weights.get(&reshape.input(0)?)?, sizes.collect::<Option<_>>()?)
            }
            None => weights.get(&codes).map(|raw| (raw, raw.shape.to_vec()))?,
        };
        let [rows, width] = sizes[..] else { return None };
        if raw.ty == U8 {
            let per_byte = 8 / size(node, "bits").unwrap_or(4);
            return self.in_bits(node, [rows, width.checked_mul(per_byte)?], 0);
        }
        let sharing = Sharing::Block(size(node, "block_size")?);
        let layout = Layout::Affine { sharing, turned: false };
        Some(Parts { codes, scales: Some(node.input(2)?), zeros: node.input(3), layout })
    }
}

/// An attribute from 1 to 2³¹.
fn size(node: &Node, name: &str) -> Option<usize> {
    usize::try_from(i32::try_from(node.int(name)?).ok()?).ok().filter(|&size| size > 0)
}
