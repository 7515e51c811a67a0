//! Selection: gives each node a kernel that the device has, or else a composition of nodes that have one.
//!
//! Ops record what was asked for, and know nothing of the device. Every choice that depends on the device is made here.

mod attention;
mod blocks;
mod checks;
mod conv;
mod fft;
mod join;
mod norm;
mod pool;

pub(crate) use self::norm::{inverse_rms, spelt_out as spelt_out_norm};
use crate::graph::Graph;
use crate::prims::Prim;

pub(crate) fn apply(graph: &mut Graph) {
    let mut slopes = attention::Slopes::default();
    let has_a_choice =
        |prim: &Prim| !matches!(prim, Prim::Input(_) | Prim::Constant(_) | Prim::Map(_));
    graph.replace_where(has_a_choice, |graph, id| match graph.prim(id) {
        Prim::Attention(prim) => attention::forward(graph, id, prim),
        Prim::AttentionGradient(gradient) => attention::gradient(graph, id, gradient, &mut slopes),
        Prim::Cat(cat) => {
            Some(join::cat(graph, &graph.operands_of(id), cat.axis.into(), graph.node(id).dtype))
        }
        Prim::Check(check) => checks::check(graph, id, check),
        Prim::Conv(conv) => conv::select(graph, id, conv),
        Prim::Dequantize(prim) => {
            Some(blocks::dequantize(graph, &graph.operands_of(id), prim.blocks))
        }
        Prim::Fft(fft) => fft::select(graph, id, fft),
        Prim::Gather(picks) => checks::gather(graph, id, picks),
        Prim::Matmul(matmul) => blocks::product(graph, id, matmul.blocks?),
        Prim::Pad(pad) => Some(join::pad(graph, id, pad)),
        Prim::Pool(pool) => pool::reduced(graph, id, pool),
        Prim::Standardise(rows) => norm::standardise(graph, id, rows),
        Prim::Write(write) => checks::scatter(graph, id, write),
        _ => None,
    });
}
