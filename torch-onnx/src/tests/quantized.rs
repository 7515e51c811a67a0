//! A quantised file costs no more than its float twin.

use super::*;

const SCALE: f32 = 0.001;

/// What [`bytes`] holds at this position, less a zero point of 125 and times [`SCALE`].
fn weight(at: usize) -> f64 {
    ((at * 37 % 251) as f64 - 125.0) * f64::from(SCALE)
}

fn parts(dims: &[i64]) -> Vec<proto::Tensor> {
    let zero = proto::Tensor { raw_data: vec![125].into(), ..bytes("zero", &[]) };
    vec![bytes("codes", dims), floats("scale", &[], [SCALE]), zero]
}

#[test]
fn a_large_dynamic_product_is_one_dispatch() {
    let x: Vec<_> = noise(1).take(256).map(f64::from).collect();
    let expected: Vec<f64> =
        (0..256).map(|column| (0..256).map(|k| x[k] * weight(k * 256 + column)).sum()).collect();
    let mut spelt = nodes(
        "q s z = DynamicQuantizeLinear x; p = MatMulInteger q codes z zero; both = Mul s scale; y = Mul f both",
    );
    spelt.push(node("f = Cast p").int("to", 1));
    for form in [
        spelt,
        nodes("y = com.microsoft.DynamicQuantizeMatMul x codes scale zero"),
        nodes(
            "q s z = DynamicQuantizeLinear x; y = com.microsoft.MatMulIntegerToFloat q codes s scale z zero",
        ),
    ] {
        alone(|| {
            let (file, x) = (file(graph("x -> y", form, parts(&[256, 256]))), noisy(1, &[1, 256]));
            let [kept, rounded] = [false, true]
                .map(|it| load_with(&Options::default().round_activations(it), &file).unwrap());
            assert_near(&kept.run([("x", &x)]).unwrap()[0], &expected, 1e-5);
            assert_near(&rounded.run([("x", &x)]).unwrap()[0], &expected, 0.02);
            let counts = [kept, rounded].map(|model| dispatches(|| model.run([("x", &x)])));
            assert!(counts[0] == 1 && counts[1] > 1, "{counts:?}");
        });
    }
}

#[test]
fn a_large_dynamic_convolution_keeps_its_bias_in_floats() {
    alone(|| {
        let mut all = nodes(
            "q s z = DynamicQuantizeLinear x; p = ConvInteger q codes z zero; both = Mul s scale; d = Div bias both; \
             whole = Floor d; r = Reshape i sizes; sums = Add p r; y = Mul f both",
        );
        all.extend([node("i = Cast whole").int("to", 6), node("f = Cast sums").int("to", 1)]);
        let others = vec![floats("bias", &[256], noise(2)), ints("sizes", &[3], &[1, -1, 1])];
        let model = load(graph("x -> y", all, [parts(&[256, 256, 1]), others].concat()));
        let sum = |(row, bias): (usize, f32)| {
            let terms =
                noise(1).take(256).enumerate().map(|(k, x)| f64::from(x) * weight(row * 256 + k));
            terms.sum::<f64>() + f64::from(bias)
        };
        let expected: Vec<_> = noise(2).take(256).enumerate().map(sum).collect();
        assert_near(&model.run([("x", noisy(1, &[1, 256, 1]))]).unwrap()[0], &expected, 1e-5);
    });
}

#[test]
fn a_table_that_is_also_a_products_weight_is_stored_once_and_never_unpacked() {
    alone(|| {
        let text = "picked = Gather codes ids; rows = DequantizeLinear picked scale zero; turned = Transpose codes; \
                    head = DequantizeLinear turned scale zero; out = MatMul rows head";
        let branch = || graph("-> out", nodes(text), []);
        let choice =
            node("y = If yes").graph("then_branch", branch()).graph("else_branch", branch());
        let main = graph("-> y", [choice], [parts(&[512, 64]), vec![truth("yes")]].concat());
        let model = load(Graph { input: vec![port("ids", 7)], ..main });
        assert!(active_bytes() < 512 * 64 + 4096, "{}", active_bytes());

        let ids = torch::tensor(&[3], [1]);
        let score = |row: usize| (0..64).map(|k| weight(3 * 64 + k) * weight(row * 64 + k)).sum();
        assert_near(
            &model.run([("ids", &ids)]).unwrap()[0],
            &(0..512).map(score).collect::<Vec<_>>(),
            1e-5,
        );
        assert!(torch::dry_run(|| model.run([("ids", &ids)])).arena_bytes() < 4096);
    });
}

#[test]
fn integer_sums_past_the_digits_of_a_float_are_exact() {
    alone(|| {
        let main = graph("-> y", nodes("y = MatMulInteger x codes"), [bytes("codes", &[2048, 4])]);
        let model = load(Graph { input: vec![port("x", 2)], ..main });
        let x: Vec<_> = (0..2048).map(|at| 255 - at % 7).collect();
        let sum = |column| (0..2048).map(|k| x[k as usize] * ((k * 4 + column) * 37 % 251)).sum();
        let y = &model.run([("x", torch::tensor(&x, [1, 2048]))]).unwrap()[0];
        assert_eq!(y.to_vec::<i32>(), (0..4).map(sum).collect::<Vec<i32>>());
    });
}

#[test]
fn a_product_in_bits_rounds_its_activations_if_it_is_small_or_the_option_says_so() {
    const DEPTH: usize = 256;
    let x: Vec<_> = noise(1).take(DEPTH).map(f64::from).collect();
    let in_bytes = |block: &[f64]| {
        let step = block.iter().fold(0.0, |all, it| it.abs().max(all)) / 127.0;
        block.iter().map(|it| (it / step).round() * step).collect::<Vec<_>>()
    };
    let rounded: Vec<_> = x.chunks(32).flat_map(in_bytes).collect();
    let code = |at: usize| ((at / 2 * 37 % 251) >> (at % 2 * 4) & 15) as f64 - 8.0;
    for (columns, level, option, seen) in [
        (256, 4, false, &x),
        (256, 4, true, &rounded),
        (256, 0, true, &x),
        (32, 4, false, &rounded),
    ] {
        alone(|| {
            let product = node("y = com.microsoft.MatMulNBits x codes scales");
            let sizes = [
                ("K", DEPTH as i64),
                ("N", columns),
                ("block_size", 32),
                ("accuracy_level", level),
            ];
            let product =
                sizes.into_iter().fold(product, |node, (name, size)| node.int(name, size));
            let weights = [
                bytes("codes", &[columns, 8, 16]),
                floats("scales", &[columns, 8], std::iter::repeat(0.5)),
            ];
            let options = Options::default().round_activations(option);
            let model = load_with(&options, &file(graph("x -> y", [product], weights))).unwrap();
            let sum = |column| (0..DEPTH).map(|k| seen[k] * code(column * DEPTH + k) / 2.0).sum();
            let expected: Vec<_> = (0..columns as usize).map(sum).collect();
            assert_near(&model.run([("x", noisy(1, &[1, DEPTH]))]).unwrap()[0], &expected, 1e-3);
        });
    }
}

/// Nodes from `x#` to `x@`, and their weights. In a name, `#` is the layer's number and `@` the next one's.
type Layer = (Vec<Node>, Vec<proto::Tensor>);

/// The memory that the weights and the arena of two such layers take.
fn bytes_of_two(layer: Layer, input: &[usize]) -> u64 {
    let numbered = |at: usize| {
        let (mut all, mut weights) = layer.clone();
        let values = all.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output));
        for name in values.chain(weights.iter_mut().map(|weight| &mut weight.name)) {
            *name = name.replace('#', &at.to_string()).replace('@', &(at + 1).to_string());
        }
        (all, weights)
    };
    let (all, weights): (Vec<_>, Vec<_>) = (0..2).map(numbered).unzip();
    let mut bytes = 0;
    alone(|| {
        let (model, x) =
            (load(graph("x0 -> x2", all.concat(), weights.concat())), torch::zeros(input));
        bytes = active_bytes() + torch::dry_run(|| model.run([("x0", &x)]).unwrap()).arena_bytes();
    });
    bytes
}

#[test]
fn layers_whose_weights_a_run_unpacks_take_less_memory_than_their_float_twins() {
    let weight = |name, dims: &[i64]| floats(name, dims, noise(1));
    let coded =
        |dims: &[i64]| vec![bytes("w#", dims), floats("s#", &[], [SCALE]), bytes("z#", &[])];
    let filters = [256, 256, 3];
    let convolution = (nodes("x@ = Conv x# w#"), vec![weight("w#", &filters)]);
    let in_codes = "q# = QuantizeLinear x# s# z#; c# = QLinearConv q# s# z# w# s# z# s# z#; x@ = DequantizeLinear c# s# z#";

    let squeezed = |text: &str| nodes(&format!("y# = {text}; x@ = Squeeze y# axis#"));
    let (axis, gates, turned) = (ints("axis#", &[1], &[1]), [1, 1024, 256], [1, 256, 1024]);
    let lstm =
        (squeezed("LSTM x# w# r#"), vec![weight("w#", &gates), weight("r#", &gates), axis.clone()]);
    let quantized_lstm = (
        squeezed("com.microsoft.DynamicQuantizeLSTM x# w# r# - - - - - s# z# s# z#"),
        [coded(&turned), vec![bytes("r#", &turned), axis]].concat(),
    );

    let product = (nodes("x@ = MatMul x# w#"), vec![weight("w#", &[512, 512])]);
    let bnb4 = node("x@ = com.microsoft.MatMulBnb4 x# w# s#").int("K", 512).int("N", 512);
    let bnb4 = (
        vec![bnb4.int("block_size", 64).int("quant_type", 1)],
        vec![bytes("w#", &[512 * 256]), weight("s#", &[4096])],
    );

    for (twin, quantized, input) in [
        (
            convolution.clone(),
            (nodes("f# = DequantizeLinear w# s# z#; x@ = Conv x# f#"), coded(&filters)),
            &[1, 256, 32][..],
        ),
        (convolution, (nodes(in_codes), coded(&filters)), &[1, 256, 32]),
        (lstm, quantized_lstm, &[4, 1, 256]),
        (product, bnb4, &[1, 512]),
    ] {
        let ops: Vec<_> = quantized.0.iter().map(|node| node.op_type.clone()).collect();
        let [twin, quantized] = [twin, quantized].map(|layer| bytes_of_two(layer, input));
        assert!(quantized < twin, "{ops:?} take {quantized} bytes, and their twin {twin}");
    }
}
