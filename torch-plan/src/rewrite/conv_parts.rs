//! A convolution reads through a `cat` of channels and through upsampling, so that neither is stored.
//!
//! ```text
//! conv(cat(skip, upsample(low)), w)      becomes      conv(skip, low with each pixel doubled, w)
//! ```

use crate::graph::{Graph, Value, elements_after};
use crate::ir::NodeId;
use crate::prims::{Cat, Conv, Prim, Resize, Sampling};

/// Some of a convolution's input channels, and how often their height and width are doubled.
#[derive(Clone, Copy, PartialEq)]
struct Part {
    images: Value,
    growth: [u8; 2],
}

pub(super) fn apply(graph: &mut Graph) {
    // A value that something else needs is stored anyway, and its parts are best written straight into it.
    let mut convolved = vec![0; graph.len()];
    for &id in graph.order().iter().filter(|&&id| matches!(graph.prim(id), Prim::Conv(_))) {
        convolved[graph.operands(id)[0].node as usize] += 1;
    }
    graph.replace_each(|graph, id| {
        let Prim::Conv(conv) = graph.prim(id) else { return None };
        let (images, weight) = (graph.operands(id)[0], graph.operands(id)[1]);
        let (dtype, shape) = (graph.node(id).dtype, graph.node(id).shape);
        let is_for_convs = convolved.get(images.node as usize).is_some_and(|&it| it == graph.uses(images.node));
        if !is_for_convs || images.shape()[1] != weight.shape()[1] {
            return None;
        }
        let (whole, mut parts) = (Part { images, growth: [0; 2] }, Vec::new());
        split(graph, whole, &mut parts);
        let parts = within_limits(graph, id, parts)?;
        if parts.len() == 1 && parts[0].growth == [0; 2] {
            return None;
        }
        let growth = std::array::from_fn(|at| parts.get(at).map_or([0; 2], |part| part.growth));
        let conv = Conv { growth, ..conv };
        conv.has_own_kernel([images.shape(), weight.shape()], parts.len(), dtype, graph.target).then_some(())?;
        let mut operands: Vec<_> = parts.iter().map(|part| graph.in_memory(part.images)).collect();
        operands.insert(1, weight);
        Some(graph.push(conv, dtype, shape, &operands))
    });
}

/// Appends what `part` is made of.
fn split(graph: &Graph, part: Part, parts: &mut Vec<Part>) {
    /// Past this many parts, the rest are not split.
    const MOST: usize = 64;
    match pieces(graph, part).filter(|pieces| parts.len() + pieces.len() <= MOST) {
        Some(pieces) => pieces.into_iter().for_each(|piece| match is_unshared(graph, piece) {
            true => split(graph, piece, parts),
            false => parts.push(piece),
        }),
        None => parts.push(part),
    }
}

fn is_unshared(graph: &Graph, part: Part) -> bool {
    graph.uses(part.images.node) == 1
}

/// The operands of the `cat` or the upsampling that made `part`.
fn pieces(graph: &Graph, Part { images, growth }: Part) -> Option<Vec<Part>> {
    let (node, operands) = (graph.node(images.node), graph.operands(images.node));
    let [batch, channels, height, width] = images.shape()[..] else { return None };
    graph.is_whole(images).then_some(())?;
    match node.prim {
        Prim::Cat(Cat { axis }) => {
            let axis = usize::from(axis);
            let is_of_channels = node.shape[axis] * elements_after(node.shape, axis) == channels * height * width;
            let piece = |it: &Value| {
                let (own, rest) = (it.numel() / (batch * height * width), it.numel() % (batch * height * width));
                (is_of_channels && rest == 0).then_some(())?;
                Some(Part { images: it.reshape([batch, own, height, width])?, growth })
            };
            operands.iter().map(piece).collect()
        }
        Prim::Resize(Resize { sampling: Sampling::Nearest | Sampling::NearestCentre, is_adjoint: false, step, to, .. }) => {
            let small = operands[0].shape();
            let from = [small[small.len() - 2], small[small.len() - 1]];
            let doublings = |axis: usize| {
                let factor = to[axis] as usize / from[axis];
                let is_exact = factor * from[axis] == to[axis] as usize && f32::from_bits(step[axis]) * factor as f32 == 1.0;
                (is_exact && factor.is_power_of_two()).then(|| growth[axis] + factor.ilog2() as u8)
            };
            (to == [height as u32, width as u32] && graph.dtype(operands[0]) == node.dtype).then_some(())?;
            let images = operands[0].reshape([batch, channels, from[0], from[1]])?;
            Some(vec![Part { images, growth: [doublings(0)?, doublings(1)?] }])
        }
        _ => None,
    }
}

/// Joins the smallest neighbours until the kernel can bind them all. `None` if none can be joined.
fn within_limits(graph: &mut Graph, id: NodeId, mut parts: Vec<Part>) -> Option<Vec<Part>> {
    let (weight, dtype) = (graph.operands(id)[1], graph.node(id).dtype);
    loop {
        // A part that has no memory yet will get some.
        let virtuals = parts.iter().filter(|part| graph.prim(part.images.node).is_virtual()).count();
        let operands: Vec<_> = parts.iter().map(|part| part.images).chain([weight]).collect();
        if parts.len() <= Conv::MAX_PARTS && graph.spare_bindings(id, &operands) >= virtuals as i64 {
            return Some(parts);
        }
        let alike = (1..parts.len()).filter(|&at| parts[at - 1].growth == parts[at].growth);
        let at = alike.min_by_key(|&at| parts[at - 1].images.numel() + parts[at].images.numel())?;
        let both = [parts[at - 1].images, parts.remove(at).images];
        // A `cat` that this rule has just made is replaced by its own pieces, so that each piece is copied once.
        let pieces = both.iter().flat_map(|it| match graph.is_new(it.node) {
            true => graph.operands(it.node),
            false => std::slice::from_ref(it),
        });
        let pieces: Vec<_> = pieces.copied().collect();
        parts[at - 1].images = graph.cat(&pieces, 1, dtype);
    }
}
