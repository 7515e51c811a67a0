//! Work on the rows that a mask picks reads nothing back, unless it depends on their count or their order.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

/// `y = x`, with the rows whose first element is over 0 replaced by `out`, which `middle` computes from those `rows`.
/// If it is `counted`, their positions are an output too, so they are read and no row is dead.
fn replacing(middle: Vec<Node>, counted: bool) -> Model {
    let mut all = vec![node("first = Gather x i0").int("axis", 1)];
    all.extend(nodes("mask = Greater first zero; found = NonZero mask; at = Transpose found; rows = GatherND x at"));
    all.extend(middle);
    all.extend(nodes("again = NonZero mask; places = Transpose again; y = ScatterND x places out"));
    let weights = [
        floats("zero", &[], [0.0]),
        floats("table", &[4], [10.0, 20.0, 30.0, 40.0]),
        floats("six", &[6, 1], noise(5)),
        ints("i0", &[], &[0]),
        ints("i1", &[], &[1]),
        ints("v0", &[1], &[0]),
        ints("v1", &[1], &[1]),
        ints("v2", &[1], &[2]),
        ints("back", &[1], &[-1]),
        ints("far", &[1], &[-99]),
        ints("column", &[2], &[-1, 1]),
        ints("wide", &[2], &[-1, 3]),
    ];
    load(graph(if counted { "x -> y found" } else { "x -> y" }, all, weights))
}

/// Nodes as text, where `@N` after one is its `axis` and `>N` its `to`.
fn spelt(text: &str) -> Vec<Node> {
    let with = |text: &str, sign, name| {
        let (text, number) = text.split_once(sign)?;
        Some(node(text).int(name, number.trim().parse().unwrap()))
    };
    let one =
        |text| with(text, '@', "axis").or(with(text, '>', "to")).unwrap_or_else(|| node(text));
    text.split(';').map(one).collect()
}

/// Each with how many reads it needs.
const MIDDLES: [(&str, u64); 17] = [
    ("out = Softmax rows", 0),
    ("a = CumSum rows i1; b = ReduceSum rows v1; out = Sub a b", 0),
    ("a = Transpose rows; b = CumSum a i0; out = Transpose b", 0),
    ("a b c = Split rows @1; out = Concat c a b @1", 0),
    ("size = Shape rows; a = ConstantOfShape size; out = Sub a rows", 0),
    ("n = Shape at; m = Slice n v0 v1; a = Slice rows v0 m v0; out = Neg a", 0),
    // A dead row has an index that is out of range, and a divisor of 0.
    (
        "a = Sign rows; b = Cast a >7; c = Slice b v0 v1 v1; d = Div c c; e = Gather table d; out = Mul rows e",
        0,
    ),
    ("a = Exp rows; b = Cast a >7; c = Sub b b; d = GatherElements rows c @1; out = Add d rows", 0),
    // This is `rows[:, 2] = rows[:, 0]`, as PyTorch exports it.
    (
        "size = Shape rows; n = Gather size i0; numbers = Range i0 n i1; own = Reshape numbers column; \
         tall_shape = Shape own; twos = Expand v2 tall_shape; tuples = Concat own twos @1; \
         firsts = Gather rows i0 @1; out = ScatterND rows tuples firsts",
        0,
    ),
    ("out = CumSum rows i0", 1),
    ("out = Softmax rows @0", 1),
    ("a = ReduceSum rows v0; out = Sub rows a", 1),
    ("out = Slice rows back far v0 back", 1),
    ("a = Transpose rows; out = Reshape a wide", 1),
    ("size = Shape rows; n = Gather size i0; f = Cast n >1; out = Mul rows f", 1),
    (
        "size = Shape rows; n = Gather size i0; r = Range i0 n i1; c = Reshape r column; f = Cast c >1; out = Add rows f",
        1,
    ),
    ("size = Shape rows; n = Slice size v0 v1; out = Slice x v0 n v0", 1),
];

#[test]
fn dead_rows_change_nothing_and_what_mixes_rows_reads_their_count_once() {
    alone(|| {
        let firsts = [[1.0, -1.0, 2.0, 0.0, -3.0, 0.5], [0.0; 6], [1.0; 6]];
        let inputs = firsts.map(|firsts| {
            let rows =
                firsts.into_iter().zip(noise(1)).flat_map(|(first, it)| [first, it, 0.5 - it]);
            torch::tensor(&rows.collect::<Vec<f32>>(), [6, 3])
        });
        for (text, needed) in MIDDLES {
            let [masked, counted] = [false, true].map(|it| replacing(spelt(text), it));
            for x in &inputs {
                let (ours, count) = reads(|| masked.run([("x", x)]));
                assert_eq!(count, needed, "{text}");
                // With no row, ONNX cannot infer a size of -1.
                if let Ok(expected) = counted.run([("x", x)]) {
                    assert_near(&ours.unwrap()["y"], &expected["y"].to_vec(), 1e-6);
                }
            }
        }
        assert!(Device::current().unwrap().take_faults().is_empty());
    });
}

/// Each makes `B` from `$`, which has any shape. Its other values end in `_`.
const LINKS: [&str; 22] = [
    "B = Transpose $",
    "B = Softmax $ @0",
    "B = Softmax $ @1",
    "B = CumSum $ i0",
    "B = CumSum $ i1",
    "B = ReduceSum $ v0",
    "B = ReduceSum $ v1",
    "B = Unsqueeze $ v0",
    "B = Unsqueeze $ v1",
    "B = Squeeze $",
    "B = Flatten $ @1",
    "B = Gather $ i0 @0",
    "B = Gather $ v0 @1",
    "B = Reshape $ column",
    "B = Reshape $ wide",
    "B = Slice $ back far v1 back",
    "B = Mul $ rows",
    "B = Add $ six",
    "B = Concat $ $ @0",
    "s_ = Shape rows; B = Expand $ s_",
    "s_ = Shape rows; B = Reshape $ s_",
    "s_ = Shape $; n_ = Gather s_ i0; r_ = Range i0 n_ i1; B = Gather $ r_",
];

#[test]
fn any_chain_of_nodes_that_reads_nothing_gives_what_it_would_with_the_count() {
    alone(|| {
        // With as many columns as rows, no axis can be told from another by its size.
        let mut numbers: Vec<_> = noise(2).take(36).collect();
        numbers
            .iter_mut()
            .step_by(6)
            .zip([1.0, -1.0, 0.5, 0.0, 2.0, -2.0])
            .for_each(|(it, first)| *it = first);
        let (x, compared) = (torch::tensor(&numbers, [6, 6]), std::cell::Cell::new(0));
        let check = |links: Vec<&str>| {
            let link = |(at, text): (usize, &&str)| {
                let named = text.replace('_', &at.to_string()).replace('$', &format!("t{at}"));
                named.replace("B =", &format!("t{} =", at + 1))
            };
            let chain: Vec<_> = links.iter().enumerate().map(link).collect();
            let text =
                format!("t0 = Identity rows; {}; out = Add rows t{}", chain.join(";"), links.len());
            let [masked, counted] = [false, true].map(|it| replacing(spelt(&text), it));
            if torch::dry_run(|| masked.run([("x", &x)])).result.is_ok() {
                let expected = counted.run([("x", &x)]).unwrap()["y"].to_vec();
                assert_near(&masked.run([("x", &x)]).unwrap()["y"], &expected, 1e-5);
                compared.set(compared.get() + 1);
            }
            Ok(())
        };
        runner(96)
            .run(&prop::collection::vec(prop::sample::select(&LINKS[..]), 1..5), check)
            .unwrap();
        assert!(compared.get() >= 8, "{compared:?}");
    });
}

/// `PROPTEST_CASES` may ask for more `cases`.
fn runner(cases: u32) -> TestRunner {
    let asked = std::env::var("PROPTEST_CASES").ok().and_then(|it| it.parse().ok());
    let (cases, rng_seed) = (asked.unwrap_or(cases), RngSeed::Fixed(1));
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

#[test]
fn a_masked_update_is_what_the_host_computes() {
    alone(|| {
        let model =
            replacing(nodes("a = Slice rows v0 v1 v1; b = Sqrt a; out = Add rows b"), false);

        let check = |rows: Vec<[f32; 2]>| {
            let updated = |&[a, b]: &[f32; 2]| {
                [a, b].map(|it| f64::from(if a > 0.0 { it + a.sqrt() } else { it }))
            };
            let x = torch::tensor(rows.as_flattened(), [rows.len(), 2]);
            let expected: Vec<_> = rows.iter().flat_map(updated).collect();
            assert_near(&model.run([("x", x)]).unwrap()["y"], &expected, 1e-5);
            Ok(())
        };
        runner(24).run(&prop::collection::vec([-4f32..4.0, -4f32..4.0], 1..9), check).unwrap();
    });
}

#[test]
fn rows_that_only_happen_to_be_as_many_as_another_tensors_are_counted() {
    alone(|| {
        let model = replacing(nodes("out = Add rows six"), false);
        let x = torch::tensor(&[1.0f32, 1.0, 1.0, 0.0, 0.0, 0.0], [6, 1]);
        assert_fails(model.run([("x", x)]), &["\"out\" (Add)", "[3, 1]"]);
    });
}

#[test]
fn a_scatter_that_adds_skips_dead_rows_and_a_live_index_is_still_checked() {
    alone(|| {
        let mut steps = spelt("mask = Greater x zero; kept = Compress x mask; bins = Cast kept >7");
        steps.push(node("y = ScatterElements empty bins kept").text("reduction", "add"));
        let model = load(graph(
            "x -> y",
            steps,
            [floats("zero", &[], [0.0]), floats("empty", &[3], [0.0; 3])],
        ));
        let run = |x: [f32; 5]| reads(|| model.run([("x", torch::tensor(&x, [5]))]).unwrap());
        let (outputs, count) = run([1.5, -1e20, 1.25, -1.0, 2.0]);
        assert_eq!((outputs["y"].to_vec::<f32>(), count), (vec![0.0, 2.75, 2.0], 0));
        let outcome = run([3.0, 0.0, 0.0, 0.0, 0.0]).0["y"].try_to_vec::<f32>();
        assert_fails(outcome.map_err(Into::into), &["out of range"]);
    });
}

#[test]
fn a_nan_in_a_dead_row_reaches_no_gradient() {
    alone(|| {
        let text = "mask = Greater x zero; found = NonZero mask; at = Transpose found; rows = GatherND x at; \
                    less = Sub rows two; low = Sqrt less; out = Mul low w; y = ScatterND x at out";
        let weights =
            [floats("zero", &[], [0.0]), floats("two", &[], [2.0]), floats("w", &[1], [3.0])];
        let options = Options::default().learn(|name| name == "w");
        let model = load_with(&options, &file(graph("x -> y", nodes(text), weights))).unwrap();
        let x = torch::tensor(&[6.0f32, -1.0, 11.0], [3]);
        torch::scope!(<x> { model.run([("x", x)]).unwrap()["y"].sum().backward() });
        assert_near(&model.params()[0].1.grad().unwrap(), &[5.0], 1e-6);
    });
}

#[test]
fn a_read_among_dead_rows_counts_them_first_in_every_round_of_a_loop() {
    alone(|| {
        let text = "mask = Greater state zero; found = NonZero mask; at = Transpose found; rows = GatherND state at; \
                    top = ReduceMax state; n = Cast top >7; padding = ConstantOfShape n; size = Size padding; \
                    f = Cast size >1; out = Sub rows f; lower = ScatterND state at out; next = Add lower two; \
                    on = Identity go";
        let repeat = node("y = Loop rounds - x")
            .graph("body", graph("round go state -> on next", spelt(text), []));
        let weights =
            [floats("zero", &[], [0.0]), floats("two", &[], [2.0]), ints("rounds", &[], &[2])];
        let model = load(graph("x -> y", [repeat], weights));
        let (outputs, count) =
            reads(|| model.run([("x", torch::tensor(&[3.0f32, -2.0, 1.0], [3]))]).unwrap());
        assert_eq!((outputs["y"].to_vec::<f32>(), count), (vec![2.0, 2.0, 2.0], 4));
    });
}

#[test]
fn equal_values_are_read_once_and_random_ones_are_not_equal() {
    alone(|| {
        let count = |source: &str| {
            let twin =
                |n| format!("s{n} = {source}; m{n} = Greater s{n} zero{n}; y{n} = NonZero m{n}");
            let zeros = ["zero0", "zero1"].map(|name| floats(name, &[], [0.0]));
            let model = load(graph("x -> y0 y1", nodes(&[0, 1].map(twin).join(";")), zeros));
            let x = torch::tensor(&[1.0f32, -1.0, -2.0], [3]);
            let (outputs, count) = reads(|| model.run([("x", x)]).unwrap());
            (count, outputs["y1"].to_vec::<i32>())
        };
        assert_eq!(count("Neg x"), (1, vec![1, 2]));
        assert_eq!(count("RandomNormalLike x").0, 2);
    });
}
