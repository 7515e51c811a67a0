//! What only the GPU can see to be wrong is an error at the read, which names the node.

use torch::Tensor;

use super::*;

/// The output `y` of these nodes, for inputs `a` and `b` of `int64`. The weight `table` is `[3, 2]`, from 0 to 5.
fn run(all: impl Into<Vec<Node>>, a: &[i32], b: &[i32]) -> Result<Vec<f64>> {
    let weights = [
        floats("table", &[3, 2], (0..6).map(|it| it as f32)),
        floats("row", &[1, 2], [8.0, 9.0]),
        ints("zero", &[], &[0]),
        ints("tuple", &[2], &[1, -1]),
        ints("end", &[], &[i64::MAX]),
    ];
    let model =
        load(Graph { input: vec![port("a", 7), port("b", 7)], ..graph("-> y", all, weights) });
    let y: Tensor = model
        .run([("a", torch::tensor(a, [a.len()])), ("b", torch::tensor(b, [b.len()]))])?[0]
        .clone();
    Ok(match y.dtype().is_floating_point() {
        true => y.try_to_vec()?,
        false => y.try_to_vec::<i64>()?.into_iter().map(|int| int as f64).collect(),
    })
}

#[test]
fn an_index_out_of_range() {
    alone(|| {
        let scatter = |reduction| {
            vec![
                node("i = Reshape a tuple"),
                node("y = ScatterND table i row").text("reduction", reduction),
            ]
        };
        for (all, last, expected) in [
            (nodes("y = Gather table a"), &[-1][..], &[4.0, 5.0][..]),
            (nodes("i = Reshape a tuple; y = GatherElements table i"), &[-1], &[4.0]),
            (nodes("i = Reshape a tuple; y = GatherND table i"), &[-1], &[4.0, 5.0]),
            (scatter("none"), &[-1], &[0.0, 1.0, 2.0, 3.0, 8.0, 9.0]),
            (scatter("add"), &[-1], &[0.0, 1.0, 2.0, 3.0, 12.0, 14.0]),
            (scatter("max"), &[-1], &[0.0, 1.0, 2.0, 3.0, 8.0, 9.0]),
        ] {
            assert_eq!(run(all.clone(), last, &[]).unwrap(), expected);
            for bad in [3, -4] {
                assert_fails(run(all.clone(), &[bad], &[]), &["`y`", &bad.to_string()]);
            }
        }
        // The pair (0, 2) would be a position in the flattened table.
        assert_fails(run(nodes("y = GatherND table a"), &[0, 2], &[]), &["`y`", "out of range"]);
        assert_fails(run(nodes("y = ReverseSequence table a"), &[-1, 1], &[]), &["`y`", "-1"]);
        assert_fails(
            run(nodes("y = NegativeLogLikelihoodLoss table a"), &[0, 1, 2], &[]),
            &["`y`", "2"],
        );
    });
}

#[test]
fn an_integer_division_by_zero() {
    alone(|| {
        for op in ["Div", "Mod"] {
            assert_fails(
                run(nodes(&format!("y = {op} a b")), &[7, 7], &[2, 0]),
                &["`y`", "divided by zero"],
            );
            assert_fails(
                run(nodes(&format!("y = {op} tuple zero")), &[], &[]),
                &["\"y\"", "divided by zero"],
            );
        }
    });
}

#[test]
fn an_int64_that_leaves_32_bits() {
    const MAX: i32 = i32::MAX;
    alone(|| {
        let cast = |text, to| node(text).int("to", to);
        let through_floats =
            vec![cast("f = Cast a", 1), node("s = Mul f f"), cast("y = Cast s", 7)];
        // Each has inputs that just fit, their result, and inputs that do not.
        for (all, fitting, expected, leaving) in [
            (
                nodes("y = Mul a b"),
                [&[68_528][..], &[31_337]],
                2_147_461_936,
                [&[100_001][..], &[31_337]],
            ),
            (nodes("y = Add a b"), [&[MAX - 1], &[1]], MAX, [&[MAX], &[1]]),
            (nodes("y = Sub a b"), [&[-MAX], &[1]], i32::MIN, [&[-MAX], &[2]]),
            (nodes("y = Div a b"), [&[-MAX], &[-1]], MAX, [&[i32::MIN], &[-1]]),
            (nodes("y = Abs a"), [&[-MAX], &[]], MAX, [&[i32::MIN], &[]]),
            (nodes("y = Pow a b"), [&[-3], &[19]], -1_162_261_467, [&[2], &[32]]),
            (nodes("y = ReduceSum a"), [&[MAX - 1, 1], &[]], MAX, [&[MAX, 1], &[]]),
            (
                nodes("y = ReduceProd a"),
                [&[1 << 15, 1 << 15], &[]],
                1 << 30,
                [&[1 << 16, 1 << 16], &[]],
            ),
            (nodes("y = MatMul a b"), [&[1 << 15], &[1 << 15]], 1 << 30, [&[1 << 16], &[1 << 16]]),
            (
                vec![node("y = Einsum a b").text("equation", "i,i->")],
                [&[1 << 15], &[1 << 15]],
                1 << 30,
                [&[1 << 16], &[1 << 16]],
            ),
            (through_floats, [&[1 << 15], &[]], 1 << 30, [&[1 << 16], &[]]),
            (vec![cast("y = Cast a", 13)], [&[5], &[]], 5, [&[-1], &[]]),
        ] {
            assert_eq!(run(all.clone(), fitting[0], fitting[1]).unwrap(), [f64::from(expected)]);
            assert_fails(run(all, leaving[0], leaving[1]), &["`y`", "32 bits"]);
        }
        assert_fails(run(nodes("y = CumSum a zero"), &[MAX, 1], &[]), &["`y`", "32 bits"]);
        assert_fails(run(nodes("y = Sub end a"), &[1], &[]), &["\"y\"", "32 bits"]);
        assert_eq!(run(nodes("y = Min end a"), &[1], &[]).unwrap(), [1.0]);
        // A type that the GPU has whole wraps, as it does anywhere.
        assert_eq!(
            run([cast("i = Cast a", 6), node("y = ReduceSum i")], &[MAX, 1], &[]).unwrap(),
            [f64::from(i32::MIN)]
        );
    });
}
