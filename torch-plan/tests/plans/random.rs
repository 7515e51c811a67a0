//! Random programs on made-up devices always get a legal plan, or an error that says why not.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use torch_plan::prims::Standardise;
use torch_plan::{
    FastPath, FastPaths, Layout, Passes, PlanError, Profile, ReduceShape, Rules, Target,
};
use torch_shaders::MatrixUnits::{Tiles8, Tiles16, Tiles16InPairs};
use torch_shaders::{DType, MapOp, ReduceOp};

use crate::graph::{Graph, Value};

prop_compose! {
    pub(crate) fn targets()(
        max_bindings in 4u32..=16,
        page_bits in 14..28u32,
        buffer_pages in 1..16u64,
        workgroup_kib in 16..=64u32,
        max_immediate_bytes in prop::sample::select(vec![0, 128, 256]),
        fast_paths in prop::collection::vec(prop::bool::weighted(0.7), u16::BITS as usize),
        cores in 1..200u32,
        kind_of_matrix_units in prop::sample::select(vec![Tiles16, Tiles16InPairs, Tiles8]),
        [has_rules, merge, fuse, combine, reorder, reuse_slots] in prop::array::uniform6(prop::bool::weighted(0.8)),
    ) -> Target {
        let mut fast_paths = FastPaths::of(FastPaths(u16::MAX).iter().zip(fast_paths));
        if !fast_paths.has(FastPath::NativeHalves) || !fast_paths.has(FastPath::Subgroups) {
            fast_paths = fast_paths.without(FastPath::MatrixUnits.into());
        }
        let rules = if has_rules { Rules::ALL } else { Rules::NONE };
        Target {
            max_bindings,
            page_bytes: 1 << page_bits,
            buffer_bytes: buffer_pages << page_bits,
            max_workgroup_bytes: workgroup_kib << 10,
            max_threads: if workgroup_kib > 16 { 1024 } else { 256 },
            max_immediate_bytes,
            fast_paths,
            profile: Profile { cores },
            passes: Passes { rules, merge, fuse, combine, reorder, reuse_slots },
            bounds_checks: false,
            forces_matrix_units: false,
            kind_of_matrix_units,
        }
    }
}

/// Every value is all of a square matrix.
fn apply(graph: &mut Graph, op: u8, [a, b]: [Value; 2]) -> Value {
    let (shape, side) = (a.shape(), a.shape()[0]);
    let top = |it: Layout| it.narrow(0, 0, side.div_ceil(2));
    match op {
        0 => graph.map(MapOp::Exp, &[a]),
        1 => graph.map(MapOp::Add, &[a, b]),
        2 => graph.map(MapOp::Mul, &[a, b.t()]),
        3 | 4 => {
            let sums = graph.reduce(ReduceOp::Sum, a, usize::from(op - 3));
            graph.map(MapOp::Sub, &[b, sums])
        }
        5 => graph.matmul(a, b.t()),
        6 => {
            let row = graph.map(MapOp::Exp, &[a.view(|it| it.narrow(0, side - 1, 1))]);
            let product = graph.matmul(row, b);
            graph.map(MapOp::Add, &[a, product])
        }
        7 => {
            let rows = ReduceShape { outer: side as u32, cols: side as u32, inner: 1 };
            graph.in_dtype(DType::F32, |graph| {
                graph.push(Standardise::new(rows, true, 0.0), shape, &[a])
            })
        }
        8 => graph.write(Some(a), shape, a.layout, b),
        _ => graph.write(Some(a), shape, top(a.layout), b.view(top)),
    }
}

proptest! {
    #![proptest_config(Config { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn plans_are_legal(
        target in targets(),
        side in prop::sample::select(vec![1, 3, 16, 40, 64, 129, 600]),
        is_half: bool,
        ops in prop::collection::vec((0..10u8, any::<[Index; 2]>(), prop::bool::weighted(0.2)), 1..40),
    ) {
        let mut graph = Graph::new(target);
        graph.dtype = if is_half { DType::F16 } else { DType::F32 };
        let mut values = vec![graph.input([side; 2]), graph.state([side; 2]), graph.state([side; 2])];
        let count = ops.len();
        for (at, (op, operands, is_output)) in ops.into_iter().enumerate() {
            let recent = &values[values.len().saturating_sub(6)..];
            let value = apply(&mut graph, op, operands.map(|index| *index.get(recent)));
            let value = if op == 7 { graph.map(MapOp::Cast, &[value]) } else { value };
            if is_output || at + 1 == count {
                graph.output(value);
            }
            values.push(value);
        }
        match graph.try_plan() {
            Ok((trace, plan)) => prop_assert_eq!(plan.validate(&trace, &target), Ok(())),
            Err(PlanError::TooLarge { needed, .. }) => prop_assert!(needed > target.buffer_bytes),
            Err(PlanError::TooManyBindings { .. }) => prop_assert!(target.pages(side * side, graph.dtype) > 1),
        }
    }
}
