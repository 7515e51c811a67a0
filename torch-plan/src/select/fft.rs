//! Fourier transforms that are too long for one workgroup.

use std::f64::consts::TAU;

use torch_shaders::{DType, MapOp};

use super::join::cat;
use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::Fft;

pub(super) fn select(graph: &mut Graph, id: NodeId, fft: Fft) -> Option<Value> {
    let signal = graph.operands(id)[0];
    let [.., length, parts] = signal.shape()[..] else { return None };
    (length > Fft::max_length(graph.target)).then(|| {
        let lines = graph.reshape(signal, [signal.numel() / (length * parts), length, parts]);
        let bins = graph.node(id).numel as usize / (2 * lines.shape()[0]);
        by_factors(graph, lines, fft).narrow(1, 0, bins)
    })
}

/// Every bin of `[…, length, parts]`.
fn transform(graph: &mut Graph, signal: Value, fft: Fft) -> Value {
    let (mut shape, last) = (signal.shape(), signal.shape().len() - 1);
    let (length, parts) = (shape[last - 1], std::mem::replace(&mut shape[last], 2));
    if length <= Fft::max_length(graph.target) {
        return graph.push(fft, DType::F32, shape, &[signal]);
    }
    let lines = graph.reshape(signal, [signal.numel() / (length * parts), length, parts]);
    let spectra = by_factors(graph, lines, fft);
    graph.reshape(spectra, shape)
}

/// The four-step method, on `[lines, length, parts]`: as a matrix, transform the columns, turn each element by the
/// product of its row and column, and transform the rows.
fn by_factors(graph: &mut Graph, signal: Value, fft: Fft) -> Value {
    let [lines, length, parts] = signal.shape()[..] else { unreachable!("it has three axes") };
    let mut factors = (2..=length.isqrt().min(Fft::max_length(graph.target))).rev();
    let rows = factors.find(|&it| length.is_multiple_of(it)).expect("its primes are small");
    let matrices = graph.reshape(signal, [lines, rows, length / rows, parts]);
    let columns = transform(graph, matrices.transpose(1, 2), fft).transpose(1, 2);

    let [cos, sin] = twiddles(graph, [rows, length / rows], fft);
    let [real, imaginary] = [0, 1].map(|part| columns.narrow(3, part, 1));
    let turned = [(MapOp::Sub, cos, sin), (MapOp::Add, sin, cos)].map(|(op, first, second)| {
        let terms =
            [[real, first], [imaginary, second]].map(|factors| graph.map(MapOp::Mul, &factors));
        graph.map(op, &terms)
    });
    let turned = cat(graph, &turned, 3, DType::F32);
    let spectra = transform(graph, turned, fft).transpose(1, 2);
    graph.reshape(spectra, [lines, length, 2])
}

/// The real and imaginary parts of the twiddle factor for each row and column, as `[rows, cols, 1]`.
fn twiddles(graph: &mut Graph, [rows, cols]: [usize; 2], fft: Fft) -> [Value; 2] {
    let places = [0, 1].map(|axis| graph.positions([rows, cols, 1].into(), axis, DType::I32));
    let (counts, length) = (graph.map(MapOp::Mul, &places), (rows * cols) as u32);
    // The smaller an angle, the less it is rounded.
    let (is_near, behind) =
        (graph.map_with(MapOp::Le, counts, length / 2), graph.map_with(MapOp::Sub, counts, length));
    let counts = graph.map(MapOp::Where, &[is_near, counts, behind]);
    let counts = graph.cast(counts, DType::F32);
    let angles = graph.map_with(
        MapOp::Mul,
        counts,
        if fft.is_inverse { TAU } else { -TAU } / f64::from(length),
    );
    [MapOp::Cos, MapOp::Sin].map(|op| graph.map(op, &[angles]))
}
