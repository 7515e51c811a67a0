//! Files as they come, and as they should not.

use std::fs;

use super::*;

fn with_external_weight(location: &str) -> proto::Model {
    let entry = |(key, value): (&str, &str)| proto::Entry { key: key.into(), value: value.into() };
    let external_data = [("location", location), ("offset", "4")].map(entry).into();
    let weight = proto::Tensor { is_external: true, external_data, ..floats("w", &[2], []) };
    file(graph("x -> y", [node("y = Mul x w")], [weight]))
}

#[test]
fn external_data_is_read_from_the_models_folder_alone() {
    alone(|| {
        let root = tempfile::tempdir().unwrap();
        let (folder, data) = (root.path().join("model"), bytemuck::cast_slice(&[9.0f32, 2.0, 3.0]));
        fs::create_dir(&folder).unwrap();
        let outside = root.path().join("outside");
        for (path, data) in
            [(&folder.join("data"), data), (&folder.join("short"), &data[..8]), (&outside, data)]
        {
            fs::write(path, data).unwrap();
        }
        let open = |location: &str| {
            fs::write(folder.join("model.onnx"), with_external_weight(location).encode_to_vec())
                .unwrap();
            Model::open(folder.join("model.onnx"))
        };
        assert_eq!(
            open("data").unwrap().run([("x", torch::ones([2]))]).unwrap()[0].to_vec::<f32>(),
            [2.0, 3.0]
        );
        assert_fails(open("short"), &["\"w\"", "has 8 bytes and needs 12"]);
        assert_fails(open("absent"), &["\"absent\" cannot be read"]);
        for location in ["../outside", "..\\outside", outside.to_str().unwrap()] {
            assert_fails(open(location), &["outside the model's folder"]);
        }
        #[cfg(unix)]
        {
            std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
            assert_fails(open("link"), &["no file inside the model's folder"]);
        }
    });
}

#[test]
fn one_error_lists_every_unsupported_op_and_inspecting_still_works() {
    let nodes = [
        node("a = Det x"),
        node("b = com.example.Blur a"),
        node("c = Det b"),
        node("y = Relu c").int("leak", 1),
        node("unused = Other x"),
    ];
    let model = file(graph("x -> y", nodes, []));
    let lines = [
        "Det in [\"a\", \"c\"]",
        "com.example.Blur in [\"b\"]",
        "Relu with the attribute leak in [\"y\"]",
    ];
    assert_fails(load_with(&Options::default(), &model), &lines);

    let path = tempfile::NamedTempFile::new().unwrap();
    fs::write(&path, model.encode_to_vec()).unwrap();
    let summary = Options::default().inspect(&path).unwrap();
    assert_eq!((summary.unsupported.len(), summary.ops["Det"], summary.opset), (3, 2, 17));
}

#[test]
fn inspecting_tells_shapes_from_data() {
    let nodes =
        ["shape = Shape x", "a = Reshape x shape", "b = NonZero a", "y = Reshape x b"].map(node);
    let path = tempfile::NamedTempFile::new().unwrap();
    fs::write(&path, file(graph("x -> y", nodes, [])).encode_to_vec()).unwrap();
    let reads = Options::default().inspect(&path).unwrap().reads;
    assert_eq!(reads.iter().map(|(node, _)| node).collect::<Vec<_>>(), ["b", "y"]);
}

#[test]
fn a_file_that_is_no_model_says_what_it_is() {
    let whole = file(layer()).encode_to_vec();
    for (bytes, cause) in [
        (&b""[..], "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04\0\0", "torch.onnx.export"),
        (b"\x14\0\0\0ORTM\0\0", "`.ort` format"),
        (&whole[..whole.len() / 2], "truncated"),
    ] {
        assert_fails(Model::from_bytes("net.onnx", bytes), &["net.onnx: ", cause]);
    }
}

/// Functions `F0` to `F{depth}`, each of which calls the next `calls` times. The last flattens at its `axis`.
fn with_functions(depth: usize, calls: usize) -> proto::Model {
    let forwarded = |node: Node| {
        node.with("axis", Attribute { ref_attr_name: "axis".into(), ..Attribute::default() })
    };
    let function = |level: usize| proto::Function {
        name: format!("F{level}"),
        domain: "own".into(),
        input: vec!["a".into()],
        output: vec!["b".into()],
        node: match level == depth {
            true => vec![forwarded(node("b = Flatten a"))],
            false => vec![forwarded(node(&format!("b = own.F{} a", level + 1))); calls],
        },
        ..Default::default()
    };
    let main = graph("x -> y", [node("y = own.F0 x").int("axis", 2)], []);
    proto::Model { functions: (0..=depth).map(function).collect(), ..file(main) }
}

#[test]
fn local_functions_are_inlined_up_to_the_limits() {
    alone(|| {
        let load = |depth, calls| load_with(&Options::default(), &with_functions(depth, calls));
        assert_eq!(
            load(3, 1).unwrap().run([("x", torch::ones([2, 3, 4]))]).unwrap()[0].shape(),
            [6, 4]
        );
        assert_fails(load(30, 1), &["nest past the limit of 24"]);
        assert_fails(load(8, 100), &["past the limit of 200000 nodes"]);
    });
}

#[test]
fn sizes_and_loops_past_the_limits_are_refused() {
    alone(|| {
        let huge = load(graph(
            "x -> y",
            [node("y = Expand x shape")],
            [ints("shape", &[2], &[1 << 20, 1 << 20])],
        ));
        assert_fails(huge.run([("x", torch::ones([1]))]), &["\"y\" (Expand)", "2³¹ elements"]);
        let body = graph("round go state -> go next", [node("next = Neg state")], []);
        let endless = load(graph(
            "x -> y",
            [node("y = Loop count - x").graph("body", body)],
            [ints("count", &[], &[1 << 40])],
        ));
        assert_fails(endless.run([("x", torch::ones([1]))]), &["(Loop)", "100000 rounds"]);
    });
}

#[test]
fn a_fault_before_a_cast_to_4_bits_is_an_error() {
    const INT4: i64 = 22;
    alone(|| {
        let quantize = node("y = QuantizeLinear x scale").int("output_dtype", INT4);
        let model = load(graph("x -> y", [quantize], [floats("scale", &[3], noise(1))]));
        assert_fails(model.run([("x", torch::ones([2, 5]))]), &["(QuantizeLinear)", "3"]);
    });
}

#[test]
fn an_output_that_no_node_makes_moves_no_other_and_is_an_error_to_read() {
    alone(|| {
        let (model, x) = (load(graph("x -> lost y", [node("y = Neg x")], [])), torch::ones([1]));
        assert_eq!(model.outputs()[0].to_string(), "lost: float32[..], which no node makes");
        let plain = model.run([("x", &x)]).unwrap();
        let scoped = torch::scope!(<x> { torch::escape!(model.run([("x", x)]).unwrap()) });
        let mut capture =
            torch::capture(&[("x", &x)], |x| model.run([("x", &x[0])]).unwrap()).unwrap();
        let replayed = capture.replay(&[&x]).unwrap().to_vec();
        torch::synchronize();
        assert!(Device::current().unwrap().take_faults().is_empty());

        for outputs in [plain.into_iter().collect(), scoped.into_iter().collect(), replayed] {
            assert_eq!(outputs[1].to_vec::<f32>(), [-1.0]);
            for used in [&outputs[0], &(&outputs[0] + &outputs[1])] {
                let read = used.try_to_vec::<f32>().map_err(Into::into);
                assert_fails(read, &["`lost`", "no node of the model makes this output"]);
            }
        }
    });
}

#[test]
#[cfg(unix)]
fn external_data_is_found_in_the_hubs_cache() {
    alone(|| {
        let root = tempfile::tempdir().unwrap();
        let (snapshot, model) = (root.path().join("snapshots/1"), with_external_weight("data"));
        fs::create_dir_all(&snapshot).unwrap();
        let data = bytemuck::cast_slice(&[9.0f32, 2.0, 3.0]).to_vec();
        for (name, blob, contents) in
            [("model.onnx", "ab", model.encode_to_vec()), ("data", "cd", data)]
        {
            let folder = root.path().join("blobs").join(blob);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("hash"), contents).unwrap();
            std::os::unix::fs::symlink(folder.join("hash"), snapshot.join(name)).unwrap();
        }
        let model = Model::open(snapshot.join("model.onnx")).unwrap();
        assert_near(&model.run([("x", torch::ones([2]))]).unwrap()[0], &[2.0, 3.0], 0.0);
    });
}

#[test]
fn nodes_may_come_in_any_order_but_not_in_a_cycle() {
    alone(|| {
        let branch = || graph("-> b", nodes("b = Neg c; c = Add a a"), []);
        let choice =
            node("d = If yes").graph("then_branch", branch()).graph("else_branch", branch());
        let mut all = [node("y = Sub d x"), choice, node("a = Mul x x")];
        for _ in 0..3 {
            let model = load(graph("x -> y", all.clone(), [truth("yes")]));
            assert_near(&model.run([("x", torch::scalar(3.0))]).unwrap()[0], &[-21.0], 0.0);
            all.rotate_left(1);
        }
        let cycle = file(graph("x -> y", nodes("y = Add x a; a = Neg y"), []));
        assert_fails(load_with(&Options::default(), &cycle), &["\"y\"", "cycle"]);
    });
}

#[test]
fn no_attribute_or_input_is_ignored() {
    let in_bits = |inputs| node(&format!("y = com.microsoft.MatMulNBits {inputs}"));
    for (node, cause) in [
        (node("y = LeakyRelu x").int("alpha", 1), "an attribute alpha that is not a float"),
        (node("y = Softmax x").ints("axis", &[0]), "axis that is not an integer"),
        (node("y = Softmax x").int("axis", 0).int("axis", 1), "axis twice"),
        (node("y = GRU x x x").int("input_forget", 1), "the attribute input_forget"),
        (in_bits("x x x").int("weight_prepacked", 1), "weight_prepacked=1"),
        (in_bits("x x x x x"), "with its input 4"),
    ] {
        assert_fails(load_with(&Options::default(), &file(graph("x -> y", [node], []))), &[cause]);
    }
}

#[test]
fn of_two_imports_the_highest_counts_and_old_opsets_keep_their_meaning() {
    alone(|| {
        let load = |versions: &[i64], text| {
            let import = |&version| proto::Opset { domain: String::new(), version };
            let main = graph("x -> y", nodes(text), [floats("slopes", &[2], [2.0, 3.0])]);
            let model =
                proto::Model { opset_import: versions.iter().map(import).collect(), ..file(main) };
            load_with(&Options::default(), &model)
        };
        let x = [("x", &torch::full([1, 2, 2], -1.0))];
        assert_near(&load(&[11, 13], "y = Softmax x").unwrap().run(x).unwrap()[0], &[0.5; 4], 1e-6);
        assert_near(
            &load(&[6], "y = PRelu x slopes").unwrap().run(x).unwrap()[0],
            &[-2.0, -2.0, -3.0, -3.0],
            0.0,
        );
        assert_fails(load(&[3], "y = Concat x x"), &["Concat of opset 3"]);
    });
}

#[test]
fn a_weight_of_strings_matters_only_if_it_is_used() {
    alone(|| {
        let labels = proto::Tensor { data_type: 8, ..floats("labels", &[2], []) };
        let with = |text| file(graph("x -> y", nodes(text), [labels.clone()]));
        load_with(&Options::default(), &with("y = Neg x")).unwrap();
        assert_fails(
            load_with(&Options::default(), &with("y = Gather labels x")),
            &["\"labels\"", "strings"],
        );
    });
}

#[test]
fn an_input_with_an_initializer_may_be_given() {
    alone(|| {
        let main = graph("gain x -> y", nodes("y = Mul x gain"), [floats("gain", &[], [2.0])]);
        let model =
            load_with(&Options::default(), &proto::Model { ir_version: 8, ..file(main) }).unwrap();
        assert_eq!(
            [model.inputs(), model.optional_inputs()].map(|ports| &ports[0].name),
            ["x", "gain"]
        );
        let [x, gain] = [3.0, 5.0].map(torch::scalar);
        assert_near(&model.run([("x", &x)]).unwrap()[0], &[6.0], 0.0);
        assert_near(&model.run([("gain", &gain), ("x", &x)]).unwrap()[0], &[15.0], 0.0);
    });
}

/// A sequence of floats of any shape.
fn sequence_port(name: &str) -> ValueInfo {
    let sequence_type = Some(proto::SequenceType { elem_type: port(name, 1).ty.map(Box::new) });
    ValueInfo { name: name.into(), ty: Some(proto::Type { tensor_type: None, sequence_type }) }
}

#[test]
fn a_sequence_goes_in_and_comes_out_as_tensors_of_one_name() {
    alone(|| {
        // `NonZero` reads back, so the items have to outlive a stage.
        let text = "found = NonZero x; y = Neg x; log = SequenceInsert log y";
        let mut main = graph("x -> found log y", nodes(text), []);
        main.input.insert(0, sequence_port("log"));
        let model = load(main);
        assert_eq!(model.inputs()[0].to_string(), "log: a sequence of float32[..]");

        let mut log = Vec::new();
        for size in 1..=3 {
            let (x, items) = (torch::full([size], 2.0), log.iter().map(|item| ("log", item)));
            let outputs = model.run([("x", &x)].into_iter().chain(items)).unwrap();
            assert_eq!(outputs[2].to_vec::<f32>(), vec![-2.0; size]);
            let names: Vec<_> = outputs.iter().map(|(name, _)| name).collect();
            assert_eq!(names, [vec!["found"], vec!["log"; size], vec!["y"]].concat());
            assert!(outputs.get("log").is_none() && outputs.sequence("y").is_none());
            log = outputs.sequence("log").unwrap().to_vec();
        }
        let items: Vec<_> = log.iter().map(|item| item.to_vec::<f32>()).collect();
        assert_eq!(items, [1, 2, 3].map(|size| vec![-2.0; size]));
        let wrong = [("x", torch::ones([1])), ("log", torch::arange(2))];
        assert_fails(model.run(wrong), &["\"log\"", "must be float32"]);
    });
}
