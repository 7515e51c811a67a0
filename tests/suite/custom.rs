//! Users' own WGSL as ops of a scope: values, planning, memory and gradients.

use torch::Kernel;
use torch::prelude::*;

use crate::support::{Rng, alone, assert_says, counted, on_both_paths, panic_of};

pub(crate) const AXPY: &str = "
struct Params { a: f32 }
@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&y) {
        y[id.x] += params.a * x[id.x];
    }
}";

/// Gives `y + a * x`.
pub(crate) fn axpy<'s>(kernel: &Kernel, a: f32, x: Temp<'s>, y: Temp<'s>) -> Temp<'s> {
    let [y] = kernel.on(x.scope()).uniform("a", a).input("x", x).update("y", y).run([y.numel()]);
    y
}

/// Gives the sums and the differences of `a` and `b`.
const BUTTERFLY: &str = "
@group(0) @binding(0) var<storage> a: array<f32>;
@group(0) @binding(1) var<storage> b: array<f32>;
@group(1) @binding(0) var<storage, read_write> sum: array<f32>;
@group(1) @binding(7) var<storage, read_write> difference: array<f32>;

@compute @workgroup_size(8)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&a) {
        sum[id.x] = a[id.x] + b[id.x];
        difference[id.x] = a[id.x] - b[id.x];
    }
}";

fn butterfly<'s>(kernel: &Kernel, a: Temp<'s>, b: Temp<'s>) -> [Temp<'s>; 2] {
    let call = kernel.on(a.scope()).input("a", a).input("b", b);
    call.output_uninit("sum", a.shape()).output_uninit("difference", a.shape()).run([a.numel()])
}

#[test]
fn a_kernel_runs_between_ops_and_is_replayed() {
    alone(|| {
        let kernel = Kernel::new("axpy", AXPY).unwrap();
        let frame = |a: f32, len: usize| {
            let x = torch::arange(len as f32);
            let out = scope!(<x> { escape!(axpy(&kernel, a, x + 1.0, x * 2.0).square()) });
            let expected = (0..len).map(|at| (2.0 * at as f32 + a * (at as f32 + 1.0)).powi(2));
            assert_eq!(out.to_vec::<f32>(), expected.collect::<Vec<_>>());
        };
        frame(1.0, 100);
        let same_size = counted(|| frame(-3.0, 100));
        assert_eq!((same_size.plans_built, same_size.layouts_built), (0, 0));
        let other_size = counted(|| frame(0.5, 333));
        assert_eq!((other_size.plans_built, other_size.pipelines_compiled), (0, 0));
        assert_eq!(counted(|| drop(Kernel::new("axpy", AXPY))).pipelines_compiled, 0);

        let x = torch::ones([4]);
        let run = || scope!(<x> { escape!(axpy(&kernel, 2.0, x, x.exp())) });
        let (_, profile) = torch::profiler::profile(run);
        assert_says(&profile.key_averages().table(), &["axpy"]);
        assert_eq!(counted(|| scope!(<x> { _ = axpy(&kernel, 2.0, x, x); })).dispatches, 0);
    });
}

#[test]
fn an_update_is_in_place_unless_the_old_contents_are_needed() {
    alone(|| {
        let kernel = Kernel::new("axpy", AXPY).unwrap();
        let (x, mut y) = (torch::ones([1000]), torch::zeros([1000]));
        let step = |y: &mut Tensor| {
            scope!(<x> {
                let once = axpy(&kernel, 1.0, x, lift!(y));
                y.assign(axpy(&kernel, 2.0, x, once));
            })
        };
        let allocations = torch::memory_stats().total_allocs;
        assert_eq!(counted(|| step(&mut y)).dispatches, 2);
        assert_eq!(torch::memory_stats().total_allocs, allocations);

        let kept = y.clone();
        assert_eq!(counted(|| step(&mut y)).dispatches, 3);
        assert_eq!((kept.to_vec::<f32>(), y.to_vec::<f32>()), (vec![3.0; 1000], vec![6.0; 1000]));

        let failed =
            try_scope!(budget = 0, <x> { y.assign(axpy(&kernel, 1.0, x.exp(), lift!(y))) });
        assert!(failed.is_err());
        assert_eq!(y.to_vec::<f32>(), [6.0; 1000]);
    });
}

/// Kernels, ops, views, shared operands, unused results and reads in mid-scope, against the CPU.
#[test]
fn random_programs_match_the_cpu() {
    const LEN: usize = 21;
    on_both_paths(|| {
        let [add, cross] = [AXPY, BUTTERFLY].map(|source| Kernel::new("random", source).unwrap());
        for seed in 0..40 {
            let mut rng = Rng::new(seed);
            let first: Vec<f32> = (0..LEN).map(|_| rng.below(7) as f32 - 3.0).collect();
            let mut state = torch::tensor(&first, [LEN]);
            let (escaped, last) = scope!({
                let mut values =
                    vec![(lift!(state), first.clone()), (torch::ones([LEN]), vec![1.0; LEN])];
                for _ in 0..8 {
                    let [(a, x), (b, y)] = [(); 2].map(|()| rng.pick(&values).clone());
                    let each =
                        |f: fn(f32, f32) -> f32| x.iter().zip(&y).map(|(&x, &y)| f(x, y)).collect();
                    match rng.below(7) {
                        0..3 => values.push((axpy(&add, 2.0, a, b), each(|x, y| y + 2.0 * x))),
                        3 => values.extend(
                            butterfly(&cross, a, b)
                                .into_iter()
                                .zip([each(|x, y| x + y), each(|x, y| x - y)]),
                        ),
                        4 => values.push((a + b, each(|x, y| x + y))),
                        5 => values.push((a.flip(0), x.iter().rev().copied().collect())),
                        _ => assert_eq!(a.to_vec::<f32>(), x, "seed {seed}"),
                    }
                }
                let (value, last) = rng.pick(&values).clone();
                state.assign(value);
                let kept = values.into_iter().filter(|_| rng.below(3) == 0);
                (kept.map(|(value, expected)| (escape!(value), expected)).collect::<Vec<_>>(), last)
            });
            for (value, expected) in escaped.into_iter().chain([(state, last)]) {
                assert_eq!(value.to_vec::<f32>(), expected, "seed {seed}");
            }
        }
    });
}

/// Each read sweeps away the inner scope's calls, and must leave those of the outer one.
#[test]
fn calls_keep_their_uniforms_while_inner_scopes_come_and_go() {
    on_both_paths(|| {
        let kernel = Kernel::new("axpy", AXPY).unwrap();
        let sum = scope!({
            let one = torch::ones([3]);
            let mut sum = one;
            for round in 1..5 {
                sum = axpy(&kernel, round as f32, one, sum);
                let inner = scope!({
                    let x = torch::ones([5]);
                    escape!(axpy(&kernel, 100.0, x, axpy(&kernel, -round as f32, x, x)))
                });
                assert_eq!(inner.to_vec::<f32>(), [101.0 - round as f32; 5]);
            }
            escape!(sum)
        });
        assert_eq!(sum.to_vec::<f32>(), [11.0; 3]);
    });
}

#[test]
fn atomics_count_from_zero_and_run_once() {
    const FILTER: &str = "
    @group(0) @binding(0) var<storage> values: array<i32>;
    @group(0) @binding(1) var<storage, read_write> count: atomic<u32>;
    @group(0) @binding(2) var<storage, read_write> kept: array<i32>;
    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x < arrayLength(&values) && values[id.x] % 3 == 0 {
            kept[atomicAdd(&count, 1u)] = values[id.x];
        }
    }";
    alone(|| {
        let kernel = Kernel::new("filter", FILTER).unwrap();
        let values = torch::arange(1..1000);
        scope!(<values> {
            let call = kernel.on(values.scope()).input("values", values);
            let [count, kept] = call.output("count", []).output("kept", [999]).run([999]);
            assert_eq!((count.item::<u32>(), kept.dtype()), (333, DType::I32));
            // A second run could keep them in another order.
            let mut found = Vec::new();
            assert_eq!(counted(|| found = kept.to_vec::<i32>()).dispatches, 0);
            found[..333].sort_unstable();
            assert_eq!(found, (1..=333).map(|at| 3 * at).chain([0; 666]).collect::<Vec<_>>());
        });
    });
}

#[test]
fn array_length_is_the_tensors_own_even_when_that_is_empty() {
    const LENGTHS: &str = "
    struct List { total: u32, items: array<vec2u> }
    // var<storage> arrayLength(&not_code) /* @binding(
    /* nor /* is */ this: @group(3 */
    @binding(0) @group(0) var<storage, read,> points: array<vec3f>;
    @group(0) @binding(0) var < storage > list: List;
    @group(0) @binding(2) var<storage, read_write> torch_lengths: vec2u;
    fn items() -> u32 { let all: ptr<storage, array<vec2u>> = &list.items; return arrayLength(all); }
    @compute @workgroup_size(1)
    fn main() { torch_lengths = vec2(arrayLength (&(points)), items()); }";
    on_both_paths(|| {
        let kernel = Kernel::new("lengths", LENGTHS).unwrap();
        for (points, items) in [(5, 3), (0, 0), (17, 1)] {
            let lengths = scope!({
                let (points, list) = (torch::ones([points, 4]), torch::full([2 + 2 * items], 1u32));
                let call = kernel.on(points.scope()).input("points", points);
                let call = call.input("list", list.to_dtype(DType::U32));
                let [lengths] = call.output_uninit("torch_lengths", [2]).run([1]);
                escape!(lengths)
            });
            assert_eq!(lengths.to_vec::<u32>(), [points as u32, items as u32]);
        }
        let add = Kernel::new("axpy", AXPY).unwrap();
        let none = torch::zeros([0]);
        assert_eq!(scope!(<none> { escape!(axpy(&add, 1.0, none, none)) }).shape(), [0]);
    });
}

#[test]
fn uniforms_follow_wgsls_layout_on_a_grid_of_three_axes() {
    const GRID: &str = "
    struct Params { bias: i32, scale: vec3f, turn: mat3x3f, size: vec2u }
    @group(0) @binding(0) var<uniform> params: Params;
    @group(0) @binding(1) var<storage, read_write> out: array<vec4f>;
    @compute @workgroup_size(2, 2, 1)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        if all(id.xy < params.size) {
            let at = (id.z * params.size.y + id.y) * params.size.x + id.x;
            out[at] = vec4(params.turn * vec3f(id) * params.scale, f32(params.bias));
        }
    }";
    on_both_paths(|| {
        let kernel = Kernel::new("grid", GRID).unwrap();
        let out = scope!({
            let [out] = kernel
                .on(torch::scalar(0).scope())
                .uniform("bias", -7)
                .uniform("scale", [1.0, 10.0, 100.0])
                .uniform("turn", [[0, 1, 0], [0, 0, 1], [1, 0, 0]])
                .uniform("size", [3usize, 5])
                .output_uninit("out", [2, 5, 3, 4])
                .run([3, 5, 2]);
            escape!(out)
        });
        let cell = |at: i32| [at / 15, at % 3 * 10, at / 3 % 5 * 100, -7].map(|int| int as f32);
        assert_eq!(out.to_vec::<f32>(), (0..30).flat_map(cell).collect::<Vec<_>>());
    });
}

#[test]
fn a_write_past_the_end_reaches_no_other_tensor() {
    const STRAY: &str = "
    @group(0) @binding(0) var<storage, read_write> out: array<f32>;
    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3u) { out[id.x] = 5.0; }";
    alone(|| {
        let kernel = Kernel::new("stray", STRAY).unwrap();
        let [mut first, second] = [1.0, 2.0].map(|value| torch::tensor(&[value; 4], [4]));
        scope!({
            let own = lift!(first);
            let [own] = kernel.on(own.scope()).update("out", own).run([4096]);
            first.assign(own);
        });
        assert_eq!((first.to_vec::<f32>(), second.to_vec::<f32>()), (vec![5.0; 4], vec![2.0; 4]));
    });
}

#[test]
fn gradients_follow_a_backward_rule_and_never_vanish_without_one() {
    on_both_paths(|| {
        let kernel = Kernel::new("axpy", AXPY).unwrap();
        let [x, y] =
            [[1.0f32, 2.0], [5.0, 7.0]].map(|values| Param::new(torch::tensor(&values, [2])));
        scope!(<x, y> {
            let backward = kernel.clone();
            let out = axpy(&kernel, 3.0, x, y).with_backward([x, y], move |grad, _, _| {
                [axpy(&backward, 3.0, grad, grad.zeros_like()), grad]
            });
            out.square().sum().backward();
        });
        // The sum of (y + 3x)² has the gradients 6(y + 3x) and 2(y + 3x).
        assert_eq!(x.grad().unwrap().to_vec::<f32>(), [48.0, 78.0]);
        assert_eq!(y.grad().unwrap().to_vec::<f32>(), [16.0, 26.0]);

        let message = panic_of(|| scope!(<x, y> { axpy(&kernel, 3.0, x, y).sum().backward() }));
        assert_says(&message, &["\"axpy\"", "custom.rs", "with_backward"]);
    });
}
