//! Ops at the edges where a value once went wrong, or cost too much.

use super::*;

#[test]
fn nearest_resizing_takes_the_pixels_that_a_scale_means() {
    alone(|| {
        let resize = node("y = Resize x - scales")
            .text("coordinate_transformation_mode", "asymmetric")
            .text("nearest_mode", "floor");
        let model = load(graph("x -> y", [resize], [floats("scales", &[1], [0.8])]));
        let expected: Vec<_> = (0..24).map(|at| f64::from(at * 5 / 4)).collect();
        assert_near(&model.run([("x", torch::arange(0.0..30.0))]).unwrap()[0], &expected, 0.0);
    });
}

#[test]
fn a_table_that_a_model_makes_of_its_own_constants_is_made_once() {
    alone(|| {
        let steps = nodes("s = ScatterND w rows two; t = MatMul s w; u = MatMul t w; y = Add x u");
        let [w, two] = [("w", 128), ("two", 2)]
            .map(|(name, rows)| floats(name, &[rows, 128], vec![0.25; 128 * rows as usize]));
        let model = load(graph("x -> y", steps, [w, two, ints("rows", &[2, 1], &[5, -1])]));
        let x = torch::ones([128, 128]);
        let run = || assert_near(&model.run([("x", &x)]).unwrap()[0], &[257.0; 128 * 128], 0.0);
        let counts = [(); 3].map(|()| dispatches(run));
        assert!(counts[0] > 1 && counts[2] == 1, "{counts:?}");
    });
}

#[test]
fn a_cubic_of_bytes_does_not_wrap() {
    alone(|| {
        let main = graph(
            "-> y",
            [node("y = Resize x - scales").text("mode", "cubic")],
            [floats("scales", &[1], [2.0])],
        );
        let model = load(Graph { input: vec![port("x", 2)], ..main });
        let y =
            model.run([("x", torch::tensor(&[0u8, 0, 255, 255], [4]))]).unwrap()[0].to_vec::<u8>();
        // The weights at a quarter of a pixel are -27, 225, 67 and -9 in 256.
        assert_eq!(y, [0, 0, 0, 58, 197, 255, 255, 255]);
    });
}

#[test]
fn a_scatter_by_the_largest_takes_many_positions_and_indices() {
    const COUNT: usize = 50_000;
    alone(|| {
        let main =
            graph("x v -> y", [node("y = ScatterElements x at v").text("reduction", "max")], []);
        let model =
            load(Graph { input: [main.input.clone(), vec![port("at", 7)]].concat(), ..main });
        let (at, v): (Vec<_>, Vec<_>) =
            noise(1).take(COUNT).enumerate().map(|(n, v)| (n * n % COUNT, v)).unzip();
        let mut expected = vec![0.0_f64; COUNT];
        at.iter().zip(&v).for_each(|(&at, &v)| expected[at] = expected[at].max(v.into()));
        let inputs = [
            ("x", torch::zeros([COUNT])),
            ("at", torch::tensor(&at, [COUNT])),
            ("v", torch::tensor(&v, [COUNT])),
        ];
        assert_near(&model.run(inputs).unwrap()[0], &expected, 0.0);
    });
}

#[test]
fn a_loop_that_reads_back_can_grow_a_sequence() {
    alone(|| {
        let steps = nodes(
            "next = Add state state; more = Less next limit; longer = SequenceInsert list next",
        );
        let repeat = node("last all = Loop - yes x none")
            .graph("body", graph("round go state list -> more next longer", steps, []));
        let all = [
            node("none = SequenceEmpty"),
            repeat,
            node("y = ConcatFromSequence all").int("axis", 0).int("new_axis", 1),
        ];
        let with =
            |ports| load(graph(ports, all.clone(), [floats("limit", &[], [20.0]), truth("yes")]));
        assert_near(
            &with("x -> y").run([("x", torch::scalar(3.0))]).unwrap()[0],
            &[6.0, 12.0, 24.0],
            0.0,
        );
        let outputs = with("x -> all").run([("x", torch::scalar(3.0))]).unwrap();
        let items = outputs.sequence("all").unwrap().iter().map(|item| item.item::<f32>());
        assert_eq!(items.collect::<Vec<_>>(), [6.0, 12.0, 24.0]);
        let misused =
            load(graph("x -> y", nodes("list = SequenceConstruct x; y = Shape list"), []));
        assert_fails(misused.run([("x", torch::scalar(3.0))]), &["(Shape)", "no tensor"]);
    });
}

#[test]
fn attention_of_groups_is_the_librarys_own() {
    alone(|| {
        let attend =
            node("y keys values = com.microsoft.GroupQueryAttention q k v old_k old_v last total");
        let main = graph(
            "q k v old_k old_v -> y keys",
            [attend.int("num_heads", 2).int("kv_num_heads", 1)],
            [ints("last", &[1], &[1]), ints("total", &[], &[2])],
        );
        // Equal keys, so each head gives the mean of the old value and the new one.
        let sizes: [(_, &[usize], f32); 5] = [
            ("q", &[1, 1, 8], 1.0),
            ("k", &[1, 1, 4], 1.0),
            ("v", &[1, 1, 4], 5.0),
            ("old_k", &[1, 1, 1, 4], 1.0),
            ("old_v", &[1, 1, 1, 4], 2.0),
        ];
        let (model, inputs) =
            (load(main), sizes.map(|(name, shape, value)| (name, torch::full(shape, value))));
        let (outputs, profile) = torch::profiler::profile(|| model.run(inputs).unwrap());
        assert_near(&outputs["y"], &[3.5; 8], 1e-6);
        assert_eq!(outputs["keys"].shape(), [1, 1, 2, 4]);
        let has = |op| profile.kernels.iter().any(|kernel| kernel.ops.contains(&op));
        assert!(has("scaled_dot_product_attention") && !has("matmul"));
    });
}
