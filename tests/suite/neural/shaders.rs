//! A shader's function against the closure that it was made of, run as tensors.

use torch::prelude::*;
use torch::{Error, Kernel, ShaderFn, ShaderFnOptions, wgpu};

use crate::fixtures::values;
use crate::support::{Rng, alone, assert_says, assert_within, counted};

pub(super) fn noise(rng: &mut Rng, shape: &[usize]) -> Tensor {
    torch::tensor(&(0..shape.iter().product()).map(|_| rng.unit()).collect::<Vec<_>>(), shape)
}

/// Calls the function `net` on each row of `inputs`, in a kernel. `widths` are those of its results.
pub(super) fn drawn(shader: &ShaderFn, inputs: &[&Tensor], widths: &[usize]) -> Vec<f64> {
    let (mut source, mut arguments, rows) = (shader.wgsl(0, 0), Vec::new(), inputs[0].size(0));
    for (at, input) in inputs.iter().enumerate() {
        let (width, scalar) = (input.numel() / rows, input.dtype().to_string().replace("16", "32"));
        source += &format!("@group(1) @binding({at}) var<storage> in{at}: array<{scalar}>;\n");
        let elements: Vec<_> =
            (0..width).map(|it| format!("in{at}[id.x * {width} + {it}]")).collect();
        let kind = match width {
            1 => scalar,
            2..=4 => format!("vec{width}"),
            _ => "array".to_owned(),
        };
        arguments.push(format!("{kind}({})", elements.join(", ")));
    }
    let (total, mut stores) = (widths.iter().sum::<usize>(), Vec::new());
    for (field, &width) in ["a", "b", "c"].iter().zip(widths) {
        let result = if widths.len() == 1 { "y".to_owned() } else { format!("y.{field}") };
        for at in 0..width {
            let element = if width == 1 { result.clone() } else { format!("{result}[{at}]") };
            stores.push(format!("out[id.x * {total} + {}] = f32({element});\n", stores.len()));
        }
    }
    source += &format!(
        "@group(0) @binding(1) var<storage, read_write> out: array<f32>;
        @compute @workgroup_size(1)
        fn main(@builtin(global_invocation_id) id: vec3u) {{ let y = net({}); {} }}",
        arguments.join(", "),
        stores.concat()
    );
    let kernel = Kernel::new("net", &source).unwrap_or_else(|error| panic!("{error}\n{source}"));
    values(&scope!({
        let mut call = kernel.on(torch::zeros([]).scope()).input("net_weights", shader.weights());
        for (at, &input) in inputs.iter().enumerate() {
            let dtype = if input.dtype() == DType::F16 { DType::F32 } else { input.dtype() };
            call = call.input(&format!("in{at}"), lift!(input).to_dtype(dtype));
        }
        let [out] = call.output("out", [rows, total]).run([rows]);
        escape!(out)
    }))
}

/// The results of `f` side by side, and their widths.
fn as_tensors<const N: usize>(
    inputs: &[&Tensor],
    f: impl for<'s> Fn(&[Temp<'s>]) -> [Temp<'s>; N],
) -> (Vec<f64>, [usize; N]) {
    let (all, widths) = scope!({
        let inputs: Vec<_> = inputs.iter().map(|&it| lift!(it)).collect();
        let results =
            f(&inputs).map(|it| it.detach().to_dtype(DType::F32).reshape([it.size(0) as i32, -1]));
        escape!((torch::cat(&results[..], 1), results.map(|it| it.size(1))))
    });
    (values(&all), widths)
}

#[track_caller]
pub(super) fn compare<const N: usize>(
    inputs: &[&Tensor],
    tolerance: f64,
    f: impl for<'s> Fn(&[Temp<'s>]) -> [Temp<'s>; N],
) -> ShaderFn {
    let named: Vec<_> = ["x", "y", "z"].into_iter().zip(inputs.iter().copied()).collect();
    let shader = torch::shader_fn("net", &named, &f).unwrap_or_else(|error| panic!("{error}"));
    let (expected, widths) = as_tensors(inputs, f);
    assert_within(&shader.wgsl(0, 0), &drawn(&shader, inputs, &widths), &expected, tolerance);
    shader
}

/// A hash grid and two layers of 64, whose weights are all exact as halves.
fn material(rng: &mut Rng, features: usize) -> nn::Sequential {
    let options = nn::HashGridOptions::default().levels(4).log2_rows(7).resolutions(4, 50);
    let net = nn::Sequential::new()
        .then(nn::HashGrid::with_options(2, options.features(features)))
        .then(nn::Linear::new(4 * features, 64))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(64, 64))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(64, 3));
    net.parameters().iter().for_each(|it| it.assign(noise(rng, &it.shape()) * 0.25));
    net
}

#[test]
fn a_hash_grid_and_its_layers_draw_what_they_compute_in_floats_and_in_halves() {
    let mut rng = Rng::new(1);
    for features in [1, 2, 4] {
        let (net, uv) = (material(&mut rng, features), noise(&mut rng, &[64, 2]) * 0.6 + 0.5);
        let floats = compare(&[&uv], 1e-5, |x| [net.forward(x[0])]);
        let options = ShaderFnOptions::default().half(true);
        let halves =
            torch::shader_fn_with("net", &[("uv", &uv)], options, |x| [net.forward(x[0])]).unwrap();
        assert_within("halves", &drawn(&halves, &[&uv], &[3]), &drawn(&floats, &[&uv], &[3]), 1e-5);
        assert!(100 * halves.weights().numel() < 52 * floats.weights().numel());

        // A load for each corner, products of whole blocks, and the levels' sizes as literals.
        let source = floats.wgsl(0, 0);
        assert_eq!(source.matches("net_weights.table_a[").count(), 4 * 4, "{source}");
        assert!(!source[..source.find("    return").unwrap()].contains("select("), "{source}");
        assert_eq!(source.matches("array<mat4x4f, ").count(), 3, "{source}");
        assert_eq!(source.matches("    table_").count(), 1 + 3, "{source}");
    }
}

#[test]
fn infinities_and_nans_of_either_sign_come_out_as_they_do_of_tensors() {
    let edges = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0, -1.5, 2.0];
    // Each meets each other one, in a whole quad and in a part of one.
    let rows: Vec<_> = (0..7 * 7).map(|at| edges[(at / 7 + at % 7) % 7]).collect();
    let (x, y) = (torch::tensor(&rows, [7, 7]), torch::tensor(&edges.repeat(7), [7, 7]));
    compare(&[&x, &y], 1e-6, |it| {
        let (x, y) = (it[0], it[1]);
        let unary = [x.relu(), x.exp(), x.exp2(), x.clamp(-1, 1)];
        [torch::cat(&unary, 1), torch::cat(&[x.maximum(y), x.minimum(y)], 1), x.max_dim(1, true)]
    });
}

#[test]
fn two_layers_share_a_loop_unless_their_quads_differ_or_are_needed_elsewhere() {
    let mut rng = Rng::new(3);
    let (x, bias) = (noise(&mut rng, &[5, 14]), noise(&mut rng, &[24]));
    let [first, second] = [[24, 14], [7, 24]].map(|shape| noise(&mut rng, &shape) * 0.25);
    for (kind, loops) in [1, 1, 1, 0, 0, 0, 1].into_iter().enumerate() {
        let shader = compare(&[&x], 1e-5, |x| {
            let (h, own) = (x[0].linear(&first) + &bias, x[0].narrow(1, 0, 1));
            let between = match kind {
                0 => h.silu() * &bias,
                1 => h.leaky_relu(0.1) * own.sin(),
                2 | 3 => h.tanh(),
                4 => h * h.narrow(1, 0, 1),
                5 => h.flip(1).relu(),
                _ => h * h.scope().lift(&bias).narrow(0, 0, 1),
            };
            [between.linear(&second), if kind == 3 { h.narrow(1, 9, 1) } else { own }]
        });
        let source = shader.wgsl(0, 0);
        assert_eq!(source.matches("    for (var quad").count(), loops, "{kind}: {source}");
    }
    // A layer that is too long to write out, and that no other follows.
    let wide = noise(&mut rng, &[134, 14]);
    compare(&[&x], 1e-5, |x| [x[0].linear(&wide)]);
}

#[test]
fn the_other_encodings_and_the_slopes_of_a_field_can_be_drawn() {
    let mut rng = Rng::new(2);
    let options = nn::HashGridOptions::default().levels(2).log2_rows(6).resolutions(2, 9);
    let (hashed, dense) =
        (nn::HashGrid::with_options(3, options), nn::LatentGrid::new([3, 5, 4], 3));
    [&hashed.weight, &dense.weight].iter().for_each(|it| it.assign(noise(&mut rng, &it.shape())));
    let (layer, points) =
        (nn::Linear::new(4 + 3 + 12 + 9, 5), noise(&mut rng, &[9, 3]) * 0.5 + 0.5);
    compare(&[&points], 1e-4, |x| {
        let x = x[0].with_grad();
        let turned = nn::SphericalHarmonics::new(3).forward(x.normalize(1, 1e-6));
        let features =
            [hashed.forward(x), dense.forward(x), nn::Frequencies::new(2).forward(x), turned];
        let field = layer.forward(torch::cat(&features, 1)).softplus().sum_dim(1, true);
        [field, torch::autograd::grad(field.sum(), [x])[0]]
    });
}

#[test]
fn inputs_and_results_are_scalars_vectors_arrays_and_structs_of_any_dtype() {
    let mut rng = Rng::new(3);
    let (time, wide) = (noise(&mut rng, &[5, 1]), noise(&mut rng, &[5, 7]));
    let kinds = torch::tensor(&[0, 3, 2, 2, 1, 0, 3, 3, 1, 2], [5, 2]);
    let (looks, remap) = (nn::Embedding::new(4, 3), torch::tensor(&[2, -1, 0, 16_777_217], [4]));
    let shader = compare(&[&time, &wide, &kinds], 1e-6, |x| {
        let remapped = x[2].scope().lift(&remap).gather(0, x[2].flatten(0, 1)).reshape([5, 2]);
        let looks = looks.forward(x[2]).flatten(1, 2)
            + remapped.embedding_or_zero(&looks.weight).flatten(1, 2);
        [looks * x[0], x[1].argmax(1, true), remapped & 255]
    });
    let declared = [
        "fn net(x: f32, y: array<f32, 7>, z: vec2i) -> net_results",
        "a: array<f32, 6>",
        "b: i32",
        "c: vec2i",
    ];
    assert_says(&shader.wgsl(0, 0), &declared);

    let options = ShaderFnOptions::default().results(["albedo", "gloss"]);
    let named =
        torch::shader_fn_with("rock", &[("t", &time)], options, |x| [x[0].sin(), x[0].log2()])
            .unwrap();
    let source = named.wgsl(2, 7);
    assert_says(&source, &["@group(2) @binding(7)", "albedo: f32", "gloss: f32"]);
    let module = naga::front::wgsl::parse_str(&source).unwrap();
    let names = module
        .functions
        .iter()
        .map(|it| &it.1.name)
        .chain(module.types.iter().map(|it| &it.1.name));
    let names: Vec<_> =
        names.chain(module.global_variables.iter().map(|it| &it.1.name)).flatten().collect();
    let is_own = |name: &&String| {
        name.starts_with("rock") && !name.ends_with(|it: char| it.is_ascii_digit())
    };
    assert!(names.len() > 6 && names.iter().all(is_own), "{names:?}");
}

#[test]
fn an_index_that_is_clamped_too_little_still_reads_zeros() {
    let (table, rows) = (torch::ones([8, 2]), torch::tensor(&[2u32, 3, 9], [3, 1]));
    for most in [2, 3] {
        compare(&[&rows], 0.0, |x| {
            [x[0].clamp_max(most).embedding_or_zero(x[0].scope().lift(&table).narrow(0, 0, 3))]
        });
    }
}

#[test]
fn a_module_of_halves_and_a_batch_of_one_row_can_be_drawn() {
    let mut rng = Rng::new(4);
    let net = nn::Sequential::new()
        .then(nn::Linear::new(3, 9))
        .then(nn::LayerNorm::new([9]))
        .then(nn::Linear::new(9, 1));
    compare(&[&noise(&mut rng, &[1, 3])], 1e-5, |x| [net.forward(x[0]), x[0].softmax(1)]);
    net.half();
    let x = noise(&mut rng, &[6, 3]).to_dtype(DType::F16);
    // A sum in another order may round to the next half.
    compare(&[&x], 2e-3, |x| [net.forward(x[0])]);
    compare(&[&x], 0.0, |x| [x[0] * x[0] + 0.1]);
}

#[test]
fn an_update_follows_parameters_statistics_and_settings_in_place() {
    alone(|| {
        let mut rng = Rng::new(5);
        let mut net = nn::Sequential::new().then(nn::Linear::new(2, 5)).then(nn::BatchNorm::new(5));
        let (gain, x) = (torch::Setting::new("the gain", 2.0), noise(&mut rng, &[8, 2]));
        net.eval();
        let both = |net: &nn::Sequential| {
            let tensors = as_tensors(&[&x], |x| [net.forward(x[0]) * gain.peek()]).0;
            (
                compare(&[&x], 1e-5, |x| [net.forward(x[0]) * gain.lift(x[0].scope(), |it| it)]),
                tensors,
            )
        };
        let (mut shader, before) = both(&net);

        net.visit("", &mut |_, it| it.assign(noise(&mut rng, &it.shape()).abs() + 0.5));
        gain.set(-3.0);
        assert_within("before", &drawn(&shader, &[&x], &[5]), &before, 1e-5);
        let work = counted(|| shader.update().unwrap());
        assert_eq!((work.pipelines_compiled, work.writes_not_in_place), (0, 0));
        let (_, after) = both(&net);
        assert_within("after", &drawn(&shader, &[&x], &[5]), &after, 1e-5);

        net.train();
        assert_says(&shader.update().unwrap_err().to_string(), &["mode"]);
        assert_within("refused", &drawn(&shader, &[&x], &[5]), &after, 1e-5);
    });
}

#[test]
fn an_update_goes_into_the_engines_encoder_and_a_dropped_one_changes_nothing() {
    alone(|| {
        let (device, x) = (torch::Device::current().unwrap(), torch::ones([2, 1]));
        let scale = Param::new(torch::full([1], 2.0));
        let mut shader = compare(&[&x], 0.0, |x| [x[0] * &scale]);
        scale.assign(5.0);
        for (is_submitted, expected) in [(false, 2.0), (true, 5.0)] {
            let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
            let work = counted(|| device.record(&mut encoder, || shader.update()).unwrap());
            assert_eq!(work.submits, 0);
            let commands: Option<wgpu::CommandBuffer> = is_submitted.then(move || encoder.finish());
            device.wgpu_queue().submit(commands);
            assert_eq!(drawn(&shader, &[&x], &[1]), [expected; 2]);
        }
    });
}

#[test]
fn a_weight_that_no_half_can_hold_is_a_fault_until_it_is_mended() {
    alone(|| {
        let (weight, x) = (Param::new(torch::full([2, 2], 1e5)), torch::ones([2, 2]));
        let options = ShaderFnOptions::default().half(true);
        let mut shader =
            torch::shader_fn_with("net", &[("x", &x)], options, |x| [x[0].linear(&weight)])
                .unwrap();
        let error = shader.weights().try_to_vec::<u32>().unwrap_err();
        assert_says(&error.to_string(), &["too large for a half", "100000"]);
        weight.assign(3.0);
        shader.update().unwrap();
        assert_eq!(drawn(&shader, &[&x], &[2]), [6.0; 4]);
    });
}

#[track_caller]
fn refusal(name: &str, input: &str, f: impl for<'s> Fn(Temp<'s>) -> Temp<'s>) -> String {
    // As many rows as columns, so that no shape gives a mistake away.
    let error =
        torch::shader_fn(name, &[(input, &torch::ones([4, 4]))], |x| [f(x[0])]).unwrap_err();
    assert!(matches!(error, Error::ShaderFn { .. }), "{error}");
    error.to_string()
}

#[test]
fn an_op_that_mixes_rows_is_named_with_its_line() {
    let (order, weight) = (torch::tensor(&[1, 0, 3, 2], [4]), torch::ones([4, 4]));
    macro_rules! refused {
        ($($op:literal, $why:literal: $f:expr;)*) => {$(
            assert_says(&refusal("net", "x", $f), &[&format!("{} at {}:", $op, file!()), $why]);
        )*};
    }
    refused! {
        "mean_dim", "mixes rows": |x| x - x.mean_dim(0, true);
        "sum", "mixes rows": |x| x.sum();
        "softmax", "mixes rows": |x| x.softmax(0);
        "cumsum", "mixes rows": |x| x.cumsum(0);
        "matmul", "mixes rows": |x| x.matmul(x.t());
        "matmul", "mixes rows": |x| x.scope().lift(&weight).matmul(x);
        "add", "mixes rows": |x| x + x.t();
        "flip", "mixes rows": |x| x.flip(0).relu();
        "flip", "mixes rows": |x| x.flip(0);
        "select", "mixes rows": |x| x * x.select(0, 1);
        "roll", "mixes rows": |x| x.roll(1, 0);
        "index_select", "mixes rows": |x| x.index_select(0, &order);
        "cat", "mixes rows": |x| torch::cat(&[x, x], 0).reshape([4, 8]);
        "pad", "mixes rows": |x| x.pad(&[0, 0, 1, 0], 0).narrow(0, 0, 4);
        "add", "differ from row to row": |x| x + &weight;
        "dropout", "differ from row to row": |x| x.dropout(0.5, true);
        "sort", "no code": |x| x.sort(1, false).0;
    }
    assert_says(&refusal("net", "x", |x| x.t()), &["result 0", "mixes rows"]);
    assert_says(&refusal("net", "x", |x| x.flatten(0, 1)), &["result 0", "[16]", "[4, width]"]);
    let (norm, apart) = (
        nn::BatchNorm::new(4),
        refusal("net", "x", |x| {
            x.scope().lift(try_scope!({ escape!(torch::ones([4, 4]) + x) }).unwrap())
        }),
    );
    assert_says(&refusal("net", "x", |x| norm.forward(x)), &["mixes rows"]);
    assert_says(&apart, &["ran apart"]);
}

#[test]
fn names_and_examples_are_checked() {
    for (name, input, why) in [
        ("a() {} fn b", "x", "is no name"),
        ("net", "x: f32, y", "is no name"),
        ("", "x", "is no name"),
        ("net", "loop", "reserved"),
        ("var", "x", "reserved"),
        ("abs", "x", "clash"),
        ("net", "abs", "clash"),
        ("net", "net_weights", "clash"),
    ] {
        assert_says(&refusal(name, input, |x| x.abs()), &[why]);
    }
    let (two, three, none) = (torch::ones([2, 1]), torch::ones([3, 1]), torch::ones([0, 1]));
    let message =
        |inputs: &[_]| torch::shader_fn("net", inputs, |x| [x[0]]).unwrap_err().to_string();
    assert_says(&message(&[("x", &two), ("y", &three)]), &["\"y\"", "[3, 1]"]);
    assert_says(&message(&[("x", &none)]), &["\"x\"", "[0, 1]"]);
    assert_says(&message(&[("x", &two), ("x", &two)]), &["clash"]);
    assert_says(&message(&[]), &["needs an input"]);
    // An input may have the name that a variable would have had.
    let shader = torch::shader_fn("net", &[("relu_1", &two)], |x| [x[0].relu() + x[0]]).unwrap();
    assert_eq!(drawn(&shader, &[&two], &[1]), [2.0; 2]);
}

#[test]
fn a_function_can_be_kept_in_an_engines_resources() {
    fn is_a_resource<T: Send + Sync + 'static>(_: T) {}
    let layer = nn::Linear::new(2, 2);
    is_a_resource(compare(&[&torch::ones([2, 2])], 1e-6, |x| [layer.forward(x[0])]));
}
