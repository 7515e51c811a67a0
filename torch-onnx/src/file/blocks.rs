//! Finds the quantised matrices that the library's products can take as they are.
//!
//! Each becomes a float weight in the graph, so `MatMul(x, DequantizeLinear(codes, scale))` is left as
//! `MatMul(x, weight)`. Whatever does not fit is left alone, for its op to unpack or to refuse.

use std::sync::Arc;

use prost::bytes::Bytes;
use torch::{BlockWeight, Quantization};

use super::{File, Name, Node, Raw};
use crate::ElementType::{self, F64, I4, I8, U4, U8};

/// What [`BlockWeight::affine`] takes.
pub(crate) struct Blocks {
    pub(crate) shape: [usize; 2],
    pub(crate) quantization: Quantization,
    pub(crate) codes: Bytes,
    pub(crate) scales: Raw,
    pub(crate) zero_points: Vec<u8>,
    /// The type of the graph's value, and whether that is the transpose of `shape`.
    pub(crate) ty: ElementType,
    pub(crate) transposed: bool,
}

impl Blocks {
    /// The ops that are taken out of a graph, or put into it.
    pub(crate) const OPS: &[&str] = &[
        "Add",
        "DequantizeLinear",
        "MatMul",
        "MatMulInteger",
        "QLinearMatMul",
        "com.microsoft.MatMulNBits",
    ];
}

/// Which scale and zero point each code of `[out, in]` has.
#[derive(Clone, Copy)]
enum Sharing {
    All,
    Row,
    Block(usize),
}

impl File {
    /// Takes out those of more than `least` elements, unless `is_fixed` says no to one of their parts.
    pub(crate) fn take_blocks(
        &mut self,
        least: usize,
        is_fixed: &dyn Fn(&str) -> bool,
    ) -> Vec<(Name, Blocks)> {
        let (matrices, mut found) = (self.matrices(), Vec::new());
        for node in std::mem::take(&mut self.graph.nodes) {
            // A part is left out, or it has to be a weight.
            let part = |at| match node.input(at) {
                None => Some(None),
                Some(name) => {
                    self.weights.get(&name).filter(|_| is_fixed(&self.names[name])).map(Some)
                }
            };
            let blocks = || match &*node.op {
                "DequantizeLinear" => dequantized(
                    &node,
                    [part(0)??, part(1)??],
                    part(2)?,
                    *matrices.get(&node.output(0)?)?,
                ),
                "MatMulInteger" => centred(part(1)??, part(3)?),
                "QLinearMatMul" => centred(part(3)??, part(5)?),
                "com.microsoft.MatMulNBits" if node.input(4).is_none() => {
                    in_bits(&node, [part(1)??, part(2)??], part(3)?)
                }
                _ => None,
            };
            match blocks().filter(|it| it.shape[0] * it.shape[1] > least) {
                Some(blocks) => found.push((self.rewrite(&node), blocks)),
                None => self.graph.nodes.push(node),
            }
        }
        self.prune();
        found
    }

    /// Adds the nodes that do the work of `node` with a float weight, and gives that weight's name.
    fn rewrite(&mut self, node: &Node) -> Name {
        if let ("DequantizeLinear", Some(output)) = (&*node.op, node.output(0)) {
            return output;
        }
        let weight = self.add_name(format!("the matrix of {}", node.label));
        let opset = self.opset;
        let plain = |op: &str, inputs: [Option<Name>; 2], outputs| {
            let (label, inputs) = (node.label.clone(), inputs.into());
            Arc::new(Node { label, op: op.into(), opset, inputs, outputs, attributes: Vec::new() })
        };
        let factors = [node.input(0), Some(weight)];
        match (&*node.op, node.input(5)) {
            ("com.microsoft.MatMulNBits", None) => {
                self.graph.nodes.push(plain("MatMul", factors, node.outputs.clone()));
            }
            ("com.microsoft.MatMulNBits", bias) => {
                let product = Some(self.add_name(format!("the product of {}", node.label)));
                self.graph.nodes.push(plain("MatMul", factors, vec![product]));
                self.graph.nodes.push(plain("Add", [product, bias], node.outputs.clone()));
            }
            (op, _) => {
                let zero = self.add_name(format!("the zero point of {}", node.label));
                self.weights.insert(zero, Raw::of_ints([0; 0].into(), &[0]));
                let [codes_at, zero_at] = if op == "MatMulInteger" { [1, 3] } else { [3, 5] };
                let mut inputs = node.inputs.clone();
                inputs.resize(inputs.len().max(zero_at + 1), None);
                (inputs[codes_at], inputs[zero_at]) = (Some(weight), Some(zero));
                self.graph.nodes.push(Arc::new(Node { inputs, ..node.clone() }));
            }
        }
        weight
    }
}

/// The result of a `DequantizeLinear`, if its scales run the way that a product needs.
fn dequantized(
    node: &Node,
    [codes, scales]: [&Raw; 2],
    zeros: Option<&Raw>,
    transposed: bool,
) -> Option<Blocks> {
    let is_along_rows = matches!(node.int("axis").unwrap_or(1), 1 | -1) != transposed;
    let sharing = match usize::try_from(node.int("block_size").unwrap_or(0)).ok()? {
        _ if scales.shape.numel() == 1 => Sharing::All,
        0 if !is_along_rows => Sharing::Row,
        block @ 1.. if is_along_rows => Sharing::Block(block),
        _ => return None,
    };
    let is_plain = node.int("output_dtype").unwrap_or(0) == 0
        && (-2..2).contains(&node.int("axis").unwrap_or(1))
        && scales.ty.is_float();
    is_plain.then(|| affine(codes, scales, zeros, sharing, transposed))?
}

/// The right matrix of a product of integers, less its zero points.
fn centred(codes: &Raw, zeros: Option<&Raw>) -> Option<Blocks> {
    let count = zeros.map_or(1, |it| it.shape.numel());
    let ones = Raw::of_floats([count].into(), std::iter::repeat_n(1.0, count));
    let sharing = if count == 1 { Sharing::All } else { Sharing::Row };
    let is_for_columns = zeros.is_none_or(|it| it.shape.last().is_none_or(|&last| last == count));
    Some(Blocks {
        ty: F64,
        ..affine(codes, &ones, zeros, sharing, true).filter(|_| is_for_columns)?
    })
}

fn affine(
    codes: &Raw,
    scales: &Raw,
    zeros: Option<&Raw>,
    sharing: Sharing,
    transposed: bool,
) -> Option<Blocks> {
    let quantization = match codes.ty {
        I8 | U8 => Quantization::Int8,
        I4 | U4 => Quantization::Int4,
        _ => return None,
    };
    let turned = |[rows, cols]: [usize; 2]| if transposed { [cols, rows] } else { [rows, cols] };
    let shape @ [rows, cols] = turned(codes.shape[..].try_into().ok()?);
    let (block, fits) = match sharing {
        Sharing::All => (cols, true),
        Sharing::Row => (cols, scales.shape == [rows]),
        Sharing::Block(block) => (block, scales.shape == turned([rows, cols / block])),
    };
    let are_alike =
        zeros.is_none_or(|it| (it.ty, it.shape.numel()) == (codes.ty, scales.shape.numel()));
    (fits && are_alike && rows > 0 && BlockWeight::takes(quantization, cols, block))
        .then_some(())?;

    // Where a matrix of the file has each element of `[rows, width]`.
    let places = |width: usize| {
        (0..rows * width)
            .map(move |at| if transposed { at % width * rows + at / width } else { at })
    };
    let shared = || places(cols / block).map(|at| at % scales.shape.numel());
    // Codes with a sign are moved up, and their zero points with them.
    let shift = -codes.ty.range()[0].int();
    let unsigned = |raw: &Raw, at| (raw.number(at).int() + shift) as u8;
    let mut bytes = places(cols).map(|at| unsigned(codes, at));
    Some(Blocks {
        shape,
        quantization,
        codes: match quantization {
            Quantization::Int8 => bytes.collect(),
            _ => std::iter::from_fn(|| Some(bytes.next()? | bytes.next()? << 4)).collect(),
        },
        scales: Raw::of_floats(
            [rows, cols / block].into(),
            shared().map(|at| scales.number(at).float()),
        ),
        zero_points: shared().map(|at| zeros.map_or(shift as u8, |it| unsigned(it, at))).collect(),
        ty: scales.ty,
        transposed,
    })
}

/// The weight of a `MatMulNBits`, whose codes already lie as the library takes them.
fn in_bits(node: &Node, [codes, scales]: [&Raw; 2], zeros: Option<&Raw>) -> Option<Blocks> {
    let size =
        |name| usize::try_from(i32::try_from(node.int(name)?).ok()?).ok().filter(|&it| it > 0);
    let (rows, cols, block) = (size("N")?, size("K")?, size("block_size")?);
    let (quantization, ty) = match node.int("bits").unwrap_or(4) {
        4 => (Quantization::Int4, U4),
        8 => (Quantization::Int8, U8),
        _ => return None,
    };
    let (blocks, per_byte) = (cols / block, 8 / ty.bits() as usize);
    let has = |raw: &Raw, each: usize| rows.checked_mul(each) == Some(raw.shape.numel());
    let fits = BlockWeight::takes(quantization, cols, block)
        && (codes.ty == U8 && has(codes, cols / per_byte))
        && (scales.ty.is_float() && has(scales, blocks))
        && zeros.is_none_or(|it| it.ty == U8 && has(it, blocks.div_ceil(per_byte)));
    fits.then_some(())?;

    // Each row's zero points start a byte.
    let zeros =
        zeros.map(|it| Raw { ty, shape: [it.shape.numel() * per_byte].into(), ..it.clone() });
    let zero = |at: usize| match &zeros {
        Some(zeros) => {
            zeros.number(at / blocks * blocks.next_multiple_of(per_byte) + at % blocks).int() as u8
        }
        None => 1 << (ty.bits() - 1),
    };
    Some(Blocks {
        shape: [rows, cols],
        quantization,
        codes: codes.bytes.clone(),
        scales: Raw { shape: [rows, blocks].into(), ..scales.clone() },
        zero_points: (0..rows * blocks).map(zero).collect(),
        ty: scales.ty,
        transposed: true,
    })
}
