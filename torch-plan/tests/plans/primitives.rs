//! Every primitive on made-up devices gets a legal plan, whose kernels are valid WGSL.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use naga::valid::{Capabilities, ValidationFlags, Validator};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use torch_plan::prims::*;
use torch_plan::{
    Code, FastPaths, Invocation, Layout, PlanError, ReduceShape, Shader, Shape, Target,
};
use torch_shaders::{Blocks, Coding, DType, KernelSpec, MapOp, ReduceOp, TexelAccess};

use crate::graph::{Graph, Value};
use crate::random::targets;

/// Adds a result, from a size and a small number that picks among the primitive's forms.
type Example = fn(&mut Graph, usize, usize) -> Value;

const EXAMPLES: &[Example] = &[
    attention,
    attention_gradient,
    blocks,
    branches,
    check,
    conv,
    custom,
    draw,
    fft,
    gather,
    join,
    linalg,
    live_rows,
    mlp,
    pool,
    pooled_layers,
    recurrent,
    rows,
    scan,
    scatter,
    sort,
    training,
    transposed,
];

fn indices(graph: &mut Graph, shape: impl Into<Shape>) -> Value {
    graph.in_dtype(DType::I32, |graph| graph.input(shape))
}

fn heads(graph: &mut Graph, size: usize, form: usize) -> Vec<Value> {
    let (queries, width) = (if form == 0 { 1 } else { size }, [16, 64, 128, 260][form % 4]);
    let mut operands =
        [queries, 8 * size, 8 * size].map(|rows| graph.input([2, rows, width])).to_vec();
    operands.extend(
        (form % 2 == 1)
            .then(|| graph.input([queries, 8 * size]).expand([2, queries, 8 * size].into())),
    );
    operands
}

/// Half the forms have a window.
fn attention_in(form: usize) -> Attention {
    Attention::new(0.5, 0).within(std::num::NonZeroU32::new(form as u32 / 3 * 2000))
}

fn attention(graph: &mut Graph, size: usize, form: usize) -> Value {
    let operands = heads(graph, size, form);
    graph.push(attention_in(form), operands[0].shape(), &operands)
}

fn attention_gradient(graph: &mut Graph, size: usize, form: usize) -> Value {
    let (mut operands, of) = (heads(graph, size, form), attention_in(form));
    let [heads, queries, width] = operands[0].shape()[..] else { unreachable!() };
    operands.push(graph.input([heads, queries, width]));
    graph.dtype = DType::F32;
    let mean = graph.input([heads, queries, 1]);
    let first = graph.push(
        AttentionGradient { of, of_keys: false },
        [heads, queries, width + 4],
        &[&operands[..], &[mean]].concat(),
    );
    operands.push(first.view(|it| it.narrow(2, width, 4)));
    graph.push(AttentionGradient { of, of_keys: true }, [2, operands[1].shape().numel()], &operands)
}

fn blocks(graph: &mut Graph, size: usize, form: usize) -> Value {
    let (coding, high_bits, has_subscales) = [
        (Coding::Centred, 0, false),
        (Coding::Offset, 1, true),
        (Coding::Levels, 0, false),
        (Coding::Centred, 2, true),
    ][form % 4];
    let (inputs, outputs, length) = (1024, 1024, if has_subscales { 256 } else { 32 });
    let blocks = Blocks { bits: 4, high_bits, length: Some(length as u16), has_subscales, coding };
    let words = |graph: &mut Graph, count: usize| {
        graph.in_dtype(DType::U32, |graph| graph.weight([outputs, count]))
    };
    let scales =
        graph.weight([outputs, inputs / length * if coding == Coding::Offset { 2 } else { 1 }]);
    let mut planes = vec![words(graph, inputs / 8), scales];
    if has_subscales {
        planes.extend([
            words(graph, inputs * usize::from(high_bits) / 32),
            words(graph, inputs / 64),
        ]);
    }
    if form == 5 {
        return graph.in_dtype(DType::F32, |graph| {
            graph.push(Dequantize { blocks }, [outputs, inputs], &planes)
        });
    }
    planes[0] = planes[0].view(|_| Layout::contiguous([outputs, inputs].into()).transpose(0, 1));
    planes.insert(0, graph.input([size, inputs]));
    graph.push(Matmul::by_blocks(blocks), [size, outputs], &planes)
}

fn check(graph: &mut Graph, size: usize, _: usize) -> Value {
    let operands = [
        graph.input([size]),
        graph.in_dtype(DType::Bool, |graph| graph.input([size])),
        indices(graph, [size]),
    ];
    graph.push(Check(Reason::Other("it is wrong")), [size], &operands)
}

fn conv(graph: &mut Graph, size: usize, form: usize) -> Value {
    let (skip, low) =
        (graph.input([1, 3 + 13 * form, 2 * size, 2 * size]), graph.input([1, 16, size, size]));
    let grown = graph.upsample(low, if form == 5 { Sampling::Linear } else { Sampling::Nearest });
    let both = graph.cat(&[skip, grown], 1);
    let padded = graph.pad(
        both,
        [PadMode::Zeros, PadMode::Reflect, PadMode::Replicate, PadMode::Circular, PadMode::Number]
            [form % 5],
    );
    graph.conv(padded, 8 + 20 * form, 1 + form % 2, 0)
}

fn transposed(graph: &mut Graph, size: usize, form: usize) -> Value {
    let (x, weight) =
        (graph.input([1, 32, size, size]), graph.weight([4 * (1 + 9 * form), 32, 1, 1]));
    let conv = Conv {
        interleave: Interleave { steps: [2; 2], crop: [[1, 0], [0, 1]] },
        ..Conv::new([1; 2], [[0; 2]; 2], [1; 2])
    };
    graph.push(conv, [1, 1 + 9 * form, 2 * size - 1, 2 * size - 1], &[x, weight])
}

/// Adds a node of the class `Opaque`, and gives what it writes.
fn with_results(
    graph: &mut Graph,
    prim: impl Into<Prim>,
    read: &[Value],
    results: &[(DType, Shape)],
) -> Vec<Value> {
    let memory: Vec<_> = results
        .iter()
        .map(|&(dtype, shape)| graph.in_dtype(dtype, |graph| graph.push(Empty, shape, &[])))
        .collect();
    let kernel = graph.push(prim, [0; 0], &[read, &memory].concat());
    let result = |(&(dtype, shape), memory)| {
        graph.in_dtype(dtype, |graph| graph.push(ResultOf, shape, &[memory, kernel]))
    };
    results.iter().zip(memory).map(result).collect()
}

fn custom(graph: &mut Graph, size: usize, _: usize) -> Value {
    let (source, entry_point) = Default::default();
    let shader = Arc::new(Shader {
        id: 1,
        name: "own",
        source,
        entry_point,
        bindings: 2,
        has_resources: false,
        read_only: 0,
        arg_words: 64,
        racy: false,
    });
    let call = graph.invocations.push(Invocation { shader: &shader, grid: [1; 3], args: &[0; 64] });
    let x = graph.input([size]);
    with_results(graph, Custom { call }, &[x], &[(DType::F32, x.shape())])[0]
}

fn draw(graph: &mut Graph, size: usize, form: usize) -> Value {
    use torch_shaders::TexelFormat::{
        Bgra8UnormSrgb, Rg16Float, Rgb10a2Unorm, Rgba8Snorm, Rgba16Float,
    };
    let (from, to) = [
        (Rgba16Float, Bgra8UnormSrgb),
        (Bgra8UnormSrgb, Rgba16Float),
        (Rg16Float, Rgba8Snorm),
        (Rgb10a2Unorm, Rgba16Float),
    ][form % 4];
    let image = graph.texture(from, TexelAccess::Load, [size, 40]);
    let halved = graph.map(MapOp::Sqrt, &[image]);
    graph.draw(
        halved,
        to,
        if form.is_multiple_of(4) { TexelAccess::Render } else { TexelAccess::Store },
    )
}

fn sort(graph: &mut Graph, size: usize, form: usize) -> Value {
    let (len, mut given) = (100 * size as u32, vec![graph.input([2, 100 * size])]);
    for pass in Sort::passes([2, len, if form < 3 { len } else { 5 }], form.is_multiple_of(2)) {
        let results =
            [DType::I32, DType::U32].map(|dtype| (dtype, Shape::from([2, pass.pitch as usize])));
        given = with_results(graph, pass, &given, &results[..if pass.is_last { 1 } else { 2 }]);
        given.reverse();
    }
    given[0]
}

fn fft(graph: &mut Graph, size: usize, form: usize) -> Value {
    graph.dtype = DType::F32;
    let length = [60, 1000, 1024, 4096, 6000, 1 << 20][form];
    let signal = graph.input([size.min(3), length, 1 + form % 2]);
    graph.push(Fft { is_inverse: form > 2 }, [size.min(3), length / 2 + 1, 2], &[signal])
}

fn gather(graph: &mut Graph, size: usize, form: usize) -> Value {
    let (table, index) =
        (graph.input([100, 8 * size]), indices(graph, [size, 1]).expand([size, 8 * size].into()));
    let (region, axis) = table.layout.indexed(0, index.shape());
    graph.push(
        Gather { dim: 0, axis, is_checked: form > 0 },
        index.shape(),
        &[table.view(|_| region), index],
    )
}

fn scatter(graph: &mut Graph, size: usize, form: usize) -> Value {
    graph.dtype = DType::F32;
    let (old, values, index) = (graph.state([100]), graph.input([size]), indices(graph, [size]));
    let (memory, (region, axis)) =
        (graph.push(Claim { keep: true }, [100], &[old]), old.layout.indexed(0, index.shape()));
    let writing = if form < 2 { Writing::Scatter } else { Writing::ScatterAdd };
    graph.push(
        Write { writing, picks: Gather { dim: 0, axis, is_checked: true } },
        [100],
        &[memory.view(|_| region), values, index],
    )
}

fn join(graph: &mut Graph, size: usize, form: usize) -> Value {
    let counts = graph.push(Iota, [4 * size], &[]).expand([4 * size, 4 * size].into());
    let parts: Vec<_> =
        (0..=form).map(|_| graph.input([4 * size, 4 * size]).t()).chain([counts]).collect();
    graph.cat(&parts, form % 2)
}

fn mlp(graph: &mut Graph, size: usize, form: usize) -> Value {
    let x = graph.input([4096 + size, 3 + 8 * form]);
    [64, 17, 1 + form].into_iter().fold(x, |x, outputs| {
        let (weight, slopes) = (graph.weight([x.shape()[1], outputs]), graph.weight([outputs]));
        let product = graph.matmul(x, weight);
        let scaled = graph
            .map(if form.is_multiple_of(2) { MapOp::Add } else { MapOp::Mul }, &[product, slopes]);
        graph.map(MapOp::Tanh, &[scaled])
    })
}

fn pool(graph: &mut Graph, size: usize, form: usize) -> Value {
    let (x, to) = (graph.input([3, 2 * size, 2 * size]), [size as u32; 2]);
    let (pooling, dtype) =
        [(Pooling::Max, graph.dtype), (Pooling::Sum, DType::F32), (Pooling::ArgMax, DType::I32)]
            [form % 3];
    let pool =
        Pool { pooling, size: [3; 2], stride: [2; 2], padding: [1; 2], dilation: [1; 2], to };
    graph.in_dtype(dtype, |graph| graph.push(pool, [3, size, size], &[x]))
}

fn pooled_layers(graph: &mut Graph, size: usize, form: usize) -> Value {
    let (x, [first, second]) =
        (graph.input([size, 7 + form]), [[size, 5], [5, 9]].map(|it| graph.weight(it)));
    let sums = graph.reduce(ReduceOp::Sum, x, 1);
    let product = graph.matmul(sums.t(), first);
    let hidden = graph.map(MapOp::Tanh, &[product]);
    graph.matmul(hidden, second)
}

fn branches(graph: &mut Graph, size: usize, form: usize) -> Value {
    let x = graph.input([1, 70, 8 + size / 4, 36 + form]);
    let [a, b, c] = [70, 40, 130].map(|outputs| graph.conv(x, outputs, 1 + form / 4, 1));
    graph.output(a);
    graph.output(b);
    c
}

fn recurrent(graph: &mut Graph, size: usize, form: usize) -> Value {
    let cell = [Cell::Tanh, Cell::Relu, Cell::Gru, Cell::Lstm][form % 4];
    let weight = graph.weight([cell.gates() * size, size]);
    let [added, states] = [[3, 2, cell.gates() * size], [2, 2, size]]
        .map(|shape| graph.in_dtype(DType::F32, |graph| graph.input(shape)));
    let shape = [if cell == Cell::Lstm { 5 } else { 4 }, 2, size];
    graph.push(Recurrent { cell, is_reversed: form > 3 }, shape, &[added, weight, states])
}

fn rows(graph: &mut Graph, size: usize, form: usize) -> Value {
    let (x, cols) = (graph.input([size, 30 << (2 * form)]), 30 << (2 * form));
    graph.dtype = DType::F32;
    let shape = ReduceShape { outer: size as u32, cols, inner: 1 };
    let normal = graph.push(Standardise::new(shape, form.is_multiple_of(2), 1e-5), x.shape(), &[x]);
    graph.reduce(ReduceOp::Max, normal, form % 2)
}

fn linalg(graph: &mut Graph, size: usize, form: usize) -> Value {
    let problem = match form {
        0 if size < 48 => Problem::Determinant,
        0 => Problem::Adjugate,
        _ => [Problem::Inverse, Problem::Solve, Problem::Cholesky, Problem::Eigh, Problem::Svd]
            [form - 1],
    };
    let on_failure = match form {
        1..=3 if size % 2 == 1 => OnFailure::Info,
        1..=3 => OnFailure::Fault,
        _ => OnFailure::Nothing,
    };
    let (prim, side) = (Linalg { problem, on_failure }, size.min(problem.max_side()));
    let operands = [graph.input([size, side, side]), graph.input([size, side, side])];
    graph.dtype = DType::F32;
    let operands = &operands[..=usize::from(problem == Problem::Solve)];
    graph.push(prim, [size, prim.width(side, side)], operands)
}

fn scan(graph: &mut Graph, size: usize, form: usize) -> Value {
    graph.dtype = DType::F32;
    let shape = [2, 40 * size, 1 + 20 * (form / 2)];
    let (operands, [outer, cols, inner]) =
        ([graph.input(shape), graph.input(shape)], shape.map(|it| it as u32));
    graph.push(Scan(ReduceShape { outer, cols, inner }), shape, &operands[..=form % 2])
}

/// A hidden layer, and the gradients of its weight, of its bias and of its input.
fn training(graph: &mut Graph, size: usize, form: usize) -> Value {
    let [inputs, hidden] = [[1, 3, 8, 13, 32, 64][form], size.min(64)];
    let (x, weight) = (graph.input([4100, inputs]), graph.input([inputs, hidden]));
    let product = graph.matmul(x, weight);
    let gradient = graph.map(MapOp::Tanh, &[product]);
    let others = [graph.reduce(ReduceOp::Sum, gradient, 0), graph.matmul(gradient, weight.t())];
    others.into_iter().for_each(|it| graph.output(it));
    graph.matmul(gradient.t(), x)
}

fn live_rows(graph: &mut Graph, size: usize, form: usize) -> Value {
    let mask = graph.in_dtype(DType::Bool, |graph| graph.input([4100, 1]));
    let [x, weight, others] =
        [[4100, 1 + form], [1 + form, size], [4100, size]].map(|it| graph.input(it));
    let product = graph.matmul(x, weight);
    graph.push(WhereRows, others.shape(), &[mask.expand(others.shape()), product, others])
}

fn validate(kernel: &KernelSpec) {
    let source = kernel.wgsl();
    let module = naga::front::wgsl::parse_str(&source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
    let outcome = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    outcome.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
}

#[test]
fn every_primitive_is_planned_and_every_fast_path_is_taken() {
    let (prims, paths, kernels) =
        (RefCell::new(BTreeSet::new()), RefCell::new(HashSet::new()), RefCell::new(HashSet::new()));
    let config = Config {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let cases = (targets(), prop::sample::select(vec![1, 5, 48, 130]), 0..6usize, any::<bool>());
    for example in EXAMPLES {
        let outcome =
            TestRunner::new(config.clone()).run(&cases, |(target, size, form, is_half)| {
                // Tensors of several pages are `random`'s.
                let mut graph =
                    Graph::new(Target { page_bytes: 1 << 28, buffer_bytes: 1 << 30, ..target });
                graph.dtype = if is_half { DType::F16 } else { DType::F32 };
                let result = example(&mut graph, size, form);
                graph.output(result);
                let (trace, plan) = graph
                    .try_plan()
                    .map_err(|error: PlanError| TestCaseError::fail(format!("{error:?}")))?;
                prop_assert_eq!(plan.validate(&trace, &graph.target), Ok(()));

                let selected = ["FusedMlp", "FusedTraining", "PooledMlp", "Stack"]
                    .into_iter()
                    .filter(|name| plan.display(&trace).contains(&format!("= {name} ")));
                prims.borrow_mut().extend(graph.prims().chain(selected.map(str::to_owned)));
                for launch in plan.steps.iter().flat_map(|step| &step.launches) {
                    prop_assert!(
                        launch.fast_paths.iter().all(|path| target.has(path)),
                        "{}",
                        launch.fast_paths
                    );
                    paths.borrow_mut().extend(launch.fast_paths.iter());
                    if let Code::Generated(kernel) = &launch.kernel
                        && kernels.borrow_mut().insert(kernel.clone())
                    {
                        validate(kernel);
                    }
                }
                Ok(())
            });
        outcome.unwrap_or_else(|error| panic!("{error}"));
    }
    assert_eq!(prims.take(), Prim::NAMES.iter().map(|&name| name.to_owned()).collect());
    assert_eq!(paths.take(), FastPaths(u16::MAX).iter().collect());
}
