//! A plan that each rule makes, and the same program with that rule off.

use expect_test::expect_file;
use torch_plan::prims::{Conv, Map, PadMode, Reduce, Sampling, Standardise, WhereRows};
use torch_plan::{FastPath, FastPaths, Passes, ReduceShape, Rules, Shape, Target};
use torch_shaders::MapOp::{Add, Cast, Div, Mul, Sigmoid, Sqrt, Sub};
use torch_shaders::{DType, ReduceOp, TexelAccess, TexelFormat};

use crate::graph::{Graph, Value};

fn example(rule: &str, graph: &mut Graph) -> Value {
    match rule {
        "conv_padding" => {
            let image = graph.input([1, 3, 64, 64]);
            let padded = graph.pad(image, PadMode::Reflect);
            graph.conv(padded, 8, 1, 0)
        }
        "conv_parts" => {
            let [colour, depth, low] = [[3, 64], [1, 64], [8, 32]]
                .map(|[channels, side]| graph.input([1, channels, side, side]));
            let grown = graph.upsample(low, Sampling::Nearest);
            let all = graph.cat(&[colour, depth, grown], 1);
            graph.conv(all, 8, 1, 1)
        }
        "folded_norm" => {
            let x = graph.input([1, 8, 32, 32]);
            let [mean, variance, weight, bias] =
                [0; 4].map(|_| graph.weight([8, 1, 1]).expand(x.shape()));
            let deviation = graph.map(Sqrt, &[variance]);
            let steps = [(Sub, mean), (Div, deviation), (Mul, weight), (Add, bias)];
            steps.into_iter().fold(x, |x, (op, other)| graph.map(op, &[x, other]))
        }
        "fused_mlp" => {
            let (x, [first, bias, second]) = (
                graph.input([8192, 16]),
                [&[16, 32][..], &[32], &[32, 4]].map(|it| graph.input(it)),
            );
            let product = graph.matmul(x, first);
            let sum = graph.map(Add, &[bias.expand(product.shape()), product]);
            let gate = graph.map(Sigmoid, &[sum]);
            let hidden = graph.map(Mul, &[sum, gate]);
            graph.matmul(hidden, second)
        }
        "fused_training" => {
            let [x, target, first, second] =
                [[8192, 8], [8192, 4], [8, 16], [16, 4]].map(|it| graph.input(it));
            let product = graph.matmul(x, first);
            let hidden = graph.map(Sigmoid, &[product]);
            let result = graph.matmul(hidden, second);
            let error = graph.map(Sub, &[result, target]);
            let of_second = graph.matmul(hidden.t(), error);
            graph.output(of_second);
            let of_hidden = graph.matmul(error, second.t());
            let of_product = graph.map(Mul, &[of_hidden, hidden]);
            graph.matmul(x.t(), of_product)
        }
        "live_rows" => {
            let mask = graph.in_dtype(DType::Bool, |graph| graph.input([8192, 1]));
            let [x, weight, others] = [[8192, 8], [8, 4], [8192, 4]].map(|it| graph.input(it));
            let product = graph.matmul(x, weight);
            graph.push(WhereRows, [8192, 4], &[mask.expand(others.shape()), product, others])
        }
        "pooled_layers" => {
            let (x, [first, bias, second]) = (
                graph.input([24, 49]),
                [&[24, 6][..], &[1, 6], &[6, 24]].map(|it| graph.input(it)),
            );
            let sums = graph.reduce(ReduceOp::Sum, x, 1);
            let product = graph.matmul(sums.t(), first);
            let hidden = graph.map(Add, &[product, bias]);
            let product = graph.matmul(hidden, second);
            let gates = graph.map(Sigmoid, &[product]);
            graph.map(Mul, &[x, gates.t()])
        }
        "all_pairs" => {
            let (points, pairs) = (graph.input([512, 3]), Shape::from([512, 512, 3]));
            let apart =
                graph.map(Sub, &[points.view(|it| it.insert(1, 512)), points.expand(pairs)]);
            let squares = graph.map(Mul, &[apart, apart]);
            let shape = ReduceShape { outer: 512 * 512, cols: 3, inner: 1 };
            let distances = graph.push(Reduce { op: ReduceOp::Sum, shape }, [512, 512], &[squares]);
            graph.reduce(ReduceOp::Max, distances, 1)
        }
        "short_axis" => {
            let (points, two) = (graph.input([1000, 2]), graph.number(2.0));
            let turn = |graph: &mut Graph, it: Value| {
                let [x, y] = [0, 1].map(|at| it.view(|it| it.narrow(1, at, 1)));
                let parts = [Sub, Add].map(|op| graph.map(op, &[x, y]));
                let turned = graph.cat(&parts, 1);
                graph.map(Div, &[turned, two])
            };
            let once = turn(graph, points);
            turn(graph, once)
        }
        "indexed_reads" => {
            let image = graph.input([1, 1, 64, 64]);
            let padded = graph.pad(image, PadMode::Zeros);
            let [left, right] = [0, 2].map(|at| padded.view(|it| it.narrow(3, at, 64)));
            graph.map(Sub, &[right, left])
        }
        "widened_reads" => {
            let (halves, floats) =
                (graph.in_dtype(DType::F16, |graph| graph.input([64, 64])), graph.input([64, 64]));
            let wide = graph.push(Map(Cast), halves.shape(), &[halves]);
            graph.matmul(floats, wide)
        }
        "permuted_results" => {
            let [x, weight, bias, skip] =
                [&[96, 16][..], &[16, 64], &[64], &[64, 96]].map(|it| graph.input(it));
            let product = graph.matmul(x, weight);
            let sum = graph.map(Add, &[product, bias]);
            graph.map(Add, &[sum.t(), skip])
        }
        "paired_results" => {
            let (x, weight, bias) =
                (graph.input([4, 64]), graph.input([64, 256]), graph.input([256]));
            let product = graph.matmul(x, weight);
            let sum = graph.map(Add, &[product, bias]);
            let [gate, up] = [0, 1].map(|at| sum.view(|it| it.narrow(1, at, 255).step(1, 2)));
            let gate = graph.map(Sigmoid, &[gate]);
            graph.map(Mul, &[gate, up])
        }
        "normed_heads" => {
            let (heads, weight) = (graph.input([6, 64]), graph.input([64]));
            let norm = Standardise::new(ReduceShape { outer: 6, cols: 64, inner: 1 }, false, 1e-6);
            let normal = graph.push(norm, [6, 64], &[heads]);
            let scaled = graph.map(Mul, &[normal, weight]);
            graph.map(Sub, &[scaled, scaled.view(|it| it.flip(1))])
        }
        "shared_input" => {
            let (x, weights) = (graph.input([4, 64]), [0; 2].map(|_| graph.input([64, 64])));
            let [queries, keys] = weights.map(|weight| graph.matmul(x, weight));
            graph.matmul(queries, keys.t())
        }
        "parallel_convs" => {
            let image = graph.input([1, 96, 8, 8]);
            let branch = |graph: &mut Graph| {
                let first = graph.conv(image, 96, 1, 1);
                graph.conv(first, 96, 2, 1)
            };
            let branches = [branch(graph), branch(graph)];
            graph.cat(&branches, 1)
        }
        "unseen_taps" => {
            let (image, weight) = (graph.input([1, 96, 8, 8]), graph.weight([96, 96, 3, 3]));
            graph.push(Conv::new([1; 2], [[9; 2]; 2], [9; 2]), [1, 96, 8, 8], &[image, weight])
        }
        "texel_channels" => {
            let image = graph.texture(TexelFormat::Rgba16Float, TexelAccess::Load, [64, 64]);
            let brighter = graph.map(Sqrt, &[image]);
            graph.draw(brighter, TexelFormat::Bgra8UnormSrgb, TexelAccess::Render)
        }
        "long_sums" => {
            let (x, weight) = (graph.input([1 << 16, 64]), graph.input([64, 64]));
            let hidden = graph.map(Sigmoid, &[x]);
            let gradient = graph.matmul(hidden.t(), x);
            graph.map(Sub, &[weight, gradient])
        }
        "input_work" => {
            let (image, scale) = (graph.input([1, 3, 64, 64]), graph.input([3, 1, 1]));
            let scaled = graph.map(Mul, &[image, scale]);
            graph.conv(scaled, 4, 1, 1)
        }
        "channels_last" => graph.in_dtype(DType::F16, |graph| {
            let image = graph.input([1, 32, 64, 63]);
            let first = graph.conv(image, 32, 1, 1);
            let hidden = graph.map(Sigmoid, &[first]);
            graph.conv(hidden, 32, 1, 1)
        }),
        _ => panic!("{rule} has no example"),
    }
}

#[test]
fn each_rule_has_a_snapshot_and_a_switch() {
    for rule in Rules::names() {
        let [with, without] = [Rules::ALL, Rules::ALL.without(rule).unwrap()].map(|rules| {
            let halves = [FastPath::MatrixUnits, FastPath::NativeHalves, FastPath::Subgroups];
            let halves = FastPaths::of(halves.map(|path| (path, rule == "channels_last")));
            let mut graph = Graph::new(Target {
                fast_paths: Target::portable().fast_paths.with(halves),
                passes: Passes { rules, ..Passes::all(true) },
                ..Target::portable()
            });
            let result = example(rule, &mut graph);
            graph.output(result);
            let (trace, plan) = graph.plan();
            plan.display(&trace)
        });
        assert_eq!(
            [&with, &without].map(|plan| plan.contains(&format!("rule {rule}:"))),
            [true, false]
        );
        expect_file![format!("snapshots/rules/{rule}.txt")]
            .assert_eq(&format!("{with}\nWithout it:\n{without}"));
    }
}
