//! What can be chosen at load.

use torch::Quantization;
use torch::prelude::*;

use super::*;

#[test]
fn halves_and_quantised_weights_take_less_memory() {
    let plain = Options::default;
    for (options, bits, error) in [
        (plain(), 32.0, 1e-4),
        (plain().half(true), 16.0, 0.03),
        (plain().quantize(Quantization::Int8), 8.5, 0.15),
        (plain().quantize(Quantization::Int4), 4.5, 2.5),
    ] {
        alone(|| {
            let model = load_with(&options, &file(layer())).unwrap();
            assert_eq!(active_bytes() as f64, 128.0 * 64.0 * bits / 8.0);
            let x = noisy(3, &[4, 128]);
            let y = &model.run([("x", &x)]).unwrap()["y"];
            assert_eq!(y.dtype(), DType::F32);
            assert_near(y, &layer_of(&x.to_vec()), error);
        });
    }
}

#[test]
fn a_files_own_bytes_stay_bytes_and_a_lookup_unpacks_only_its_rows() {
    alone(|| {
        let raw_data = (0..512 * 64).map(|at| (at % 251) as u8).collect();
        let table = proto::Tensor { data_type: 3, raw_data, ..floats("table", &[512, 64], []) };
        let nodes = ["rows = Gather table ids", "y = DequantizeLinear rows scale"].map(node);
        let lookup = graph("-> y", nodes, [table, floats("scale", &[], [0.5])]);
        let model = load(Graph { input: vec![port("ids", 7)], ..lookup });
        assert_eq!(active_bytes(), 512 * 64);

        let ids = torch::tensor(&[2, -1], [2]);
        let expected: Vec<_> = (128..192)
            .chain(511 * 64..512 * 64)
            .map(|at| f64::from((at % 251) as i8) / 2.0)
            .collect();
        assert_near(&model.run([("ids", &ids)]).unwrap()[0], &expected, 0.0);
        assert!(torch::dry_run(|| model.run([("ids", &ids)])).arena_bytes() < 4096);
        // One counts the indices from the start, and one does the rest.
        assert_eq!(dispatches(|| model.run([("ids", &ids)])), 2);
    });
}

#[test]
fn a_files_quantised_matrix_is_never_unpacked() {
    let per_column = graph(
        "x -> y",
        ["w = DequantizeLinear codes scales zeros", "y = MatMul x w"].map(node),
        [bytes("codes", &[256, 64]), floats("scales", &[64], noise(1)), bytes("zeros", &[64])],
    );
    let in_bits = node("y = com.microsoft.MatMulNBits x codes scales zeros");
    let in_bits = graph(
        "x -> y",
        [in_bits.int("K", 256).int("N", 64).int("block_size", 32)],
        [bytes("codes", &[64, 8, 16]), floats("scales", &[512], noise(1)), bytes("zeros", &[256])],
    );
    for graph in [per_column, in_bits] {
        alone(|| {
            let (model, x) = (load(graph), noisy(2, &[3, 256]));
            assert!(active_bytes() < 256 * 64 + 4096);
            assert_eq!(torch::dry_run(|| model.run([("x", &x)])).arena_bytes(), 0);
        });
    }
}

#[test]
fn a_sequence_of_a_new_length_builds_no_plan() {
    alone(|| {
        let weights = [floats("w", &[1, 32, 4], noise(1)), floats("r", &[1, 32, 8], noise(2))];
        let model = load(graph("x -> y", [node("y = LSTM x w r").int("hidden_size", 8)], weights));
        let plans = [20, 200].map(|steps| {
            model.run([("x", &noisy(3, &[steps, 2, 4]))]).unwrap();
            torch::counters().plans_built
        });
        assert_eq!(plans[0], plans[1]);
    });
}

#[test]
fn any_value_can_be_an_output() {
    alone(|| {
        let model = load_with(&Options::default().outputs(["sum", "b"]), &file(layer())).unwrap();
        let outputs = model.run([("x", torch::zeros([1, 128]))]).unwrap();
        let bias: Vec<_> = noise(2).take(64).map(f64::from).collect();
        outputs.iter().for_each(|(_, output)| assert_near(output, &bias, 0.0));
        assert_fails(
            load_with(&Options::default().outputs(["z"]), &file(layer())),
            &["no value \"z\""],
        );
    });
}

#[test]
fn a_user_can_supply_an_op() {
    alone(|| {
        let options = Options::default().op("com.example.Powers", |call| {
            let (x, most) = (call.input(1)?, call.int("most").ok_or("it has no most")?);
            Ok((2..=most).map(|power| x.pow(power)).collect())
        });
        let model = |powers: Node| {
            load_with(&options, &file(graph("x -> y", [powers, node("y = Add a b")], []))).unwrap()
        };
        let (powers, x) =
            (node("a b = com.example.Powers - x"), torch::tensor(&[2.0f32, 3.0], [2]));
        assert_eq!(
            model(powers.clone().int("most", 3)).run([("x", &x)]).unwrap()[0].to_vec::<f32>(),
            [12.0, 36.0]
        );
        assert_fails(
            model(powers).run([("x", &x)]),
            &["\"a\" (com.example.Powers): it has no most"],
        );
    });
}

#[test]
fn chosen_weights_learn() {
    alone(|| {
        let model =
            load_with(&Options::default().learn(|name| name == "b"), &file(layer())).unwrap();
        let [(name, bias)] = model.params() else { panic!("one weight was chosen") };
        assert_eq!(name, "b");
        let (x, mut optimizer) = (torch::zeros([3, 128]), optim::Sgd::new(bias, 0.5));
        scope!(<x> {
            model.run([("x", x)]).unwrap()["y"].sum().backward();
            optimizer.step();
        });
        // Each of three rows gives a positive bias a gradient of 1.
        let stepped: Vec<_> =
            noise(2).take(64).map(|b| f64::from(if b > 0.0 { b - 1.5 } else { b })).collect();
        assert_near(&bias.tensor(), &stepped, 1e-6);
        assert_near(&model.run([("x", &x)]).unwrap()["y"], &[0.0; 3 * 64], 0.0);
    });
}

#[test]
fn weights_learn_from_tensors_in_a_scope_even_across_a_read() {
    alone(|| {
        let text = "scaled = Mul x w; mask = Greater x zero; kept = Compress scaled mask; y = Mul kept kept";
        let main =
            graph("x -> y", nodes(text), [floats("w", &[], [3.0]), floats("zero", &[], [0.0])]);
        let model = load_with(&Options::default().learn(|name| name == "w"), &file(main)).unwrap();
        let x = torch::tensor(&[1.0f32, -5.0, 2.0], [3]);
        let y = scope!({
            let y = model.run([("x", &x)]).unwrap()[0].clone();
            lift!(y).sum().backward();
            y
        });
        assert_eq!(model.params()[0].1.grad().unwrap().item::<f32>(), 2.0 * 3.0 * (1.0 + 4.0));
        // Once the scope has ended, the result is a tensor like any other.
        assert_eq!(scope!(<y> { escape!(y.sum()) }).item::<f32>(), 45.0);
    });
}

#[test]
fn a_run_is_made_to_fit() {
    alone(|| {
        let nodes = ["h = MatMul x up", "a = LogSoftmax h", "y = MatMul a down"].map(node);
        let weights = [("up", [4, 256]), ("down", [256, 4])];
        let weights = weights
            .map(|(name, shape)| floats(name, &shape, (0..1024).map(|at| (at as f32).sin())));
        let (wide, x) = (file(graph("x -> y", nodes, weights)), noisy(3, &[1000, 4]));
        let run = |options: Options| {
            let model = load_with(&options, &wide).unwrap();
            let needed = torch::dry_run(|| model.run([("x", &x)])).arena_bytes();
            model.run([("x", &x)]).map(|outputs| (outputs["y"].to_vec::<f64>(), needed))
        };
        let ((expected, whole), (actual, cut)) =
            (run(Options::default()).unwrap(), run(Options::default().fit(200_000)).unwrap());
        assert!(whole > 1_000_000 && cut < 200_000, "{whole} and {cut}");
        assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5 * b.abs().max(1.0)));
        assert!(run(Options::default().fit(100)).unwrap_err().to_string().contains("100"));
    });
}
