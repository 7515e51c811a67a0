//! Images that only pass from convolutions to convolutions lie with their channels last, which is how matrix units take
//! them. Each pixel's channels then move in packets of 16 bytes, whatever the picture's width.
//!
//! ```text
//! conv(relu(conv(x, w₁) + b), w₂)      becomes      conv(relu(conv(x, w₁)ᵀ + bᵀ)ᵀ, w₂)
//! ```
//!
//! A *region* is some convolutions' results with all the elementwise work on them. It changes as a whole or not at all, so
//! that no value is ever transposed by a kernel of its own.

use torch_shaders::DType;

use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::{Conv, Interleave, Method, Prim};

#[derive(Clone, Copy)]
struct Region {
    /// The region that this one has joined, or itself.
    joined: usize,
    /// The images, their channels, and the pixels of each.
    sizes: [usize; 3],
    /// Whether matrix units read it, and whether anything needs it as it is.
    gains: bool,
    is_fixed: bool,
}

struct Regions {
    all: Vec<Region>,
    of_node: Vec<Option<usize>>,
}

pub(super) fn apply(graph: &mut Graph) {
    if !graph.target.has_matrix_units_for(DType::F16) {
        return;
    }
    let mut regions = Regions { all: Vec::new(), of_node: vec![None; graph.len()] };
    graph.order().iter().for_each(|&id| regions.add(graph, id));

    let mut turned = vec![None::<Value>; graph.len()];
    graph.visit(|graph, id| {
        let mut operands = graph.operands_of(id);
        let region = regions.of(id).map(|at| regions.all[at]).filter(|it| it.gains && !it.is_fixed);
        if let (Prim::Conv(_), Some(images)) = (graph.prim(id), operands.first().and_then(|it| turned[it.node as usize])) {
            operands[0] = images.transpose(1, 2).reshape(operands[0].shape()).expect("only pixels are split");
            graph.set_operand(id, 0, operands[0]);
        }
        let Some(Region { sizes: sizes @ [images, channels, pixels], .. }) = region else { return };
        let prim = match graph.prim(id) {
            Prim::Conv(conv) => Conv { has_channels_last: true, ..conv }.into(),
            work => {
                let outside = |it: Value| it.reshape(sizes).expect("the region has tried this").transpose(1, 2);
                operands.iter_mut().for_each(|it| *it = turned[it.node as usize].unwrap_or_else(|| outside(*it)));
                work
            }
        };
        turned[id as usize] = Some(graph.push(prim, graph.node(id).dtype, [images, pixels, channels], &operands));
    });
}

impl Regions {
    fn of(&mut self, id: NodeId) -> Option<usize> {
        let mut at = self.of_node[id as usize]?;
        while self.all[at].joined != at {
            self.all[at].joined = self.all[self.all[at].joined].joined;
            at = self.all[at].joined;
        }
        Some(at)
    }

    fn add(&mut self, graph: &Graph, id: NodeId) {
        let (node, operands) = (graph.node(id), graph.operands(id));
        let method = method_for_channels_last(graph, id);
        let is_work = matches!(node.prim, Prim::Map(_) | Prim::Check(_));
        let mut own = None;
        for (position, &operand) in operands.iter().enumerate() {
            let Some(at) = self.of(operand.node) else { continue };
            let is_images = position == 0 && method.is_some() && operand.shape()[..2] == self.all[at].sizes[..2];
            if !graph.is_whole(operand) || !(is_work || is_images) {
                self.all[at].is_fixed = true;
            } else if is_work {
                self.join(*own.get_or_insert(at), at);
            } else {
                self.all[at].gains |= method == Some(Method::Cooperative);
            }
        }
        if let Some(own) = own {
            // Another whole image would be read across its rows.
            let sizes = self.all[own].sizes;
            let fits = |it: &Value| it.reshape(sizes).is_some_and(|it| it.layout.strides[2] == 0);
            let is_fixed = operands.iter().any(|it| self.of_node[it.node as usize].is_none() && !fits(it));
            self.all[own].is_fixed |= is_fixed || operands.iter().any(|it| !fits(it) && !graph.is_whole(*it));
        } else if method.is_some() && node.shape[1].is_multiple_of(8) && node.shape[1] > 8 {
            let sizes = [node.shape[0], node.shape[1], node.shape[2] * node.shape[3]];
            own = Some(self.all.len());
            self.all.push(Region { joined: self.all.len(), sizes, gains: false, is_fixed: false });
        }
        self.of_node[id as usize] = own;
        own.inspect(|&own| self.all[own].is_fixed |= graph.is_output(id));
    }

    fn join(&mut self, into: usize, other: usize) {
        let Region { sizes, gains, is_fixed, .. } = self.all[other];
        self.all[other].joined = into;
        self.all[into].gains |= gains;
        self.all[into].is_fixed |= is_fixed || sizes != self.all[into].sizes;
    }
}

/// The method of a convolution that can read and write either layout.
fn method_for_channels_last(graph: &Graph, id: NodeId) -> Option<Method> {
    let (Prim::Conv(conv), &[images, weight]) = (graph.prim(id), graph.operands(id)) else { return None };
    let (shapes, dtype) = ([images.shape(), weight.shape()], graph.node(id).dtype);
    let is_plain = dtype == DType::F16 && conv.interleave == Interleave::NONE && shapes[0][1] == shapes[1][1];
    // A product of few pixels has kernels of its own.
    let has_pixels = graph.node(id).shape[2] * graph.node(id).shape[3] > 16;
    let method = (is_plain && has_pixels).then(|| conv.likeliest_method(shapes, 2, dtype, graph.target))?;
    matches!(method, Method::Cooperative | Method::Product).then_some(method)
}
