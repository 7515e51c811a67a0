//! Takes the rounding of activations out of large products that are quantised dynamically.
//!
//! A CPU needs both factors as bytes, so ONNX Runtime's quantiser rounds the activation at each run. On a GPU that
//! costs a pass for its range and a pass to round it, and gains nothing, since products read a weight's bytes as
//! they lie. So `Mul(Cast(MatMulInteger(DynamicQuantizeLinear(x), codes)), scales)` and its fused forms become
//! `MatMul(x, DequantizeLinear(codes))`, which is nearer to the model that was quantised.
//!
//! `DynamicQuantizeLSTM` rounds too, and so does `MatMulNBits` at an `accuracy_level` of 4. Their ops here take floats,
//! so where that rounding is kept, it is put in.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Attribute, File, Name, Node};
use crate::ElementType::F32;
use crate::ops::rounding::{ROUND_BLOCKS, ROUNDING_LSTM};

/// A product with a smaller weight is cheap either way, and is computed as the file spells it.
const LEAST_WEIGHTS: usize = 1 << 16;

/// A product of the floats `x` with a quantised weight.
struct Product {
    /// The op that does it on floats, and the node whose attributes and label that takes.
    op: &'static str,
    node: Arc<Node>,
    x: Name,
    /// The weight's codes, scales and zero points.
    weight: [Option<Name>; 3],
    /// The op's inputs after the weight.
    rest: Vec<Option<Name>>,
    bias: Option<Name>,
}

struct Finder<'a> {
    file: &'a File,
    producers: &'a HashMap<Name, Arc<Node>>,
}

impl File {
    pub(crate) fn keep_activations_in_floats(&mut self) {
        let producers = self.producers();
        self.rewrite_nodes(&mut |file, node| {
            let Product { op, node: source, x, weight, rest, bias } =
                Finder { file, producers: &producers }.product(node)?;
            let floats = Some(file.add_name(format!("the weight of {}", source.label)));
            let dequantize = source.part("DequantizeLinear", &weight, &[floats]);
            let inputs = [&[Some(x), floats], &rest[..]].concat();
            let mut product = source.part(op, &inputs, &node.outputs);
            product.attributes.clone_from(&source.attributes);
            Some([vec![dequantize], file.with_bias(product, bias)].concat())
        });
    }

    /// Spells out the rounding that is inside ONNX Runtime's ops. Unless it is to be `everywhere`, that is only for a
    /// small `MatMulNBits`: a recurrent layer that rounds has to be unrolled.
    pub(crate) fn spell_out_rounding(&mut self, everywhere: bool) {
        self.rewrite_nodes(&mut |file, node| match &*node.op {
            "com.microsoft.DynamicQuantizeLSTM" if everywhere => {
                Some(vec![Node { op: ROUNDING_LSTM.to_owned(), ..Node::clone(node) }])
            }
            "com.microsoft.MatMulNBits" if node.int("accuracy_level") == Some(4) => {
                // ONNX Runtime has kernels of bytes for these alone, and takes floats for the rest.
                let sizes = if node.int("bits") == Some(2) { 32..=128 } else { 16..=256 };
                let block = node.int("block_size").filter(|size| sizes.contains(size))?;
                let weights = node.int("N")?.saturating_mul(node.int("K")?);
                (everywhere || weights < LEAST_WEIGHTS as i64).then_some(())?;

                let rounded = Some(file.add_name(format!("the rounded input of {}", node.label)));
                let mut rounding = node.part(ROUND_BLOCKS, &[Some(node.input(0)?)], &[rounded]);
                rounding.attributes.push(("block_size".to_owned(), Attribute::Int(block)));
                let mut product = Node::clone(node);
                product.inputs[0] = rounded;
                Some(vec![rounding, product])
            }
            _ => None,
        });
    }
}

impl Finder<'_> {
    fn made_by(&self, name: Option<Name>, op: &str) -> Option<&Arc<Node>> {
        self.producers.get(&name?).filter(|node| node.op == op)
    }

    /// The floats that a `DynamicQuantizeLinear` turns into these codes, scale and zero point.
    fn unrounded(&self, parts: [Option<Name>; 3]) -> Option<Name> {
        self.made_by(parts[0], "DynamicQuantizeLinear").filter(|it| it.outputs == parts)?.input(0)
    }

    /// The large product that ends with `node`.
    fn product(&self, node: &Arc<Node>) -> Option<Product> {
        let inputs = |at: [usize; 3]| at.map(|at| node.input(at));
        let of = |op, x, weight, rest: &[usize], bias| {
            let rest = rest.iter().map(|&at| node.input(at)).collect();
            Some(Product { op, node: node.clone(), x, weight: inputs(weight), rest, bias })
        };
        let product = match &*node.op {
            "Mul" => [[0, 1], [1, 0]].into_iter().find_map(|at| self.spelt_out(node, at)),
            "com.microsoft.DynamicQuantizeMatMul" => {
                of("MatMul", node.input(0)?, [1, 2, 3], &[], node.input(4))
            }
            "com.microsoft.MatMulIntegerToFloat" => {
                of("MatMul", self.unrounded(inputs([0, 2, 4]))?, [1, 3, 5], &[], node.input(6))
            }
            "com.microsoft.QAttention" => {
                let x = self.unrounded(inputs([0, 3, 6]))?;
                of("com.microsoft.Attention", x, [1, 4, 7], &[2, 5, 8], None)
            }
            _ => None,
        }?;
        let [codes, scales, zeros] = product.weight;
        let stored = self.made_by(codes, "Transpose").map_or(codes, |turn| turn.input(0));
        let [codes, scales] = [stored, scales].map(|name| self.file.weights.get(&name?));
        let (codes, scales) = (codes?, scales?);
        // A product has a scale and a zero point for each column, or one for all.
        let is_matrix = product.op != "Conv" && codes.shape.len() == 2;
        let is_plain = |name: Name| {
            let each = self.file.weights.get(&name);
            each.is_some_and(|it| it.shape.len() <= 1 && (is_matrix || it.shape.numel() == 1))
        };
        let fits = [product.weight[1], zeros].into_iter().flatten().all(is_plain);
        (fits && scales.ty == F32 && codes.shape.numel() >= LEAST_WEIGHTS).then_some(product)
    }

    /// `scaling` multiplies integer sums by the product of two scales, which are its inputs at these positions.
    fn spelt_out(&self, scaling: &Node, [sums, scales]: [usize; 2]) -> Option<Product> {
        let cast =
            self.made_by(scaling.input(sums), "Cast").filter(|it| it.int("to") == Some(1))?;
        let biased = self.made_by(cast.input(0), "Add");
        let sums = biased.map_or(cast.input(0), |add| add.input(0));
        let (op, node) = [("MatMul", "MatMulInteger"), ("Conv", "ConvInteger")]
            .into_iter()
            .find_map(|(op, integer)| Some((op, self.made_by(sums, integer)?.clone())))?;
        let rest = match biased {
            Some(add) if op == "Conv" => {
                vec![Some(self.unrounded_bias(add.input(1), scaling.input(scales))?)]
            }
            Some(_) => return None,
            None => Vec::new(),
        };
        let scales = self.made_by(scaling.input(scales), "Mul")?;
        let (x, scale) = [[0, 1], [1, 0]].into_iter().find_map(|[own, weights]| {
            let x = self.unrounded([node.input(0), scales.input(own), node.input(2)])?;
            Some((x, scales.input(weights)))
        })?;
        let weight = [node.input(1), scale, node.input(3)];
        Some(Product { op, node, x, weight, rest, bias: None })
    }

    /// The bias of a convolution, from its codes: `Reshape(Cast(Floor(Div(bias, scale))), [1, -1, 1, …])`.
    fn unrounded_bias(&self, codes: Option<Name>, scale: Option<Name>) -> Option<Name> {
        let reshape = self.made_by(codes, "Reshape")?;
        let sizes = self.file.weights.get(&reshape.input(1)?)?;
        let is_per_channel =
            sizes.numbers().enumerate().all(|(at, size)| at == 1 || size.int() == 1);
        let steps = ["Cast", "Floor"]
            .into_iter()
            .try_fold(reshape.input(0), |name, op| Some(self.made_by(name, op)?.input(0)))?;
        let division = self.made_by(steps, "Div").filter(|it| it.input(1) == scale)?;
        let channels = self.file.weights.get(&division.input(0)?)?.shape;
        division
            .input(0)
            .filter(|_| is_per_channel && sizes.shape.numel() > 2 && channels.len() == 1)
    }
}
