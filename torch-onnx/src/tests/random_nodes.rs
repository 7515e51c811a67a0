//! No node may panic, whatever its inputs and attributes are. Dry runs record and plan, and compile nothing.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use torch::DType;

use super::*;
use crate::ElementType;
use crate::ops::{FAMILIES, Op};

const TEXTS: &[&str] = &[
    "SAME_UPPER",
    "SAME_LOWER",
    "VALID",
    "reflect",
    "wrap",
    "edge",
    "linear",
    "cubic",
    "nearest",
    "max",
    "add",
    "sum",
    "bidirectional",
    "tf_crop_and_resize",
    "align_corners",
    "not_larger",
    "CRD",
    "ij,jk",
    "...ii->...i",
    "i...,...->",
    "é",
];

fn int() -> impl Strategy<Value = i64> {
    prop_oneof![12 => 1..=3_i64, 5 => -2..=8_i64, 1 => select(&[i64::MIN, i64::MAX, 1 << 31, (1 << 31) - 1, 1 << 16, -1 << 31][..])]
}

fn float() -> impl Strategy<Value = f32> {
    select(&[0.0, 0.5, 1.0, 1.0, 2.0, 2.0, -1.0, 1e-30, 3e38, f32::NAN, f32::INFINITY][..])
}

/// It has a value of each kind, and its name chooses among them.
fn attribute() -> impl Strategy<Value = Option<Attribute>> {
    let lists = (
        prop::collection::vec(int(), 4),
        select(&[0, 1, 1, 2, 2, 2, 3, 4][..]),
        prop::collection::vec(float(), 0..5),
    );
    prop::option::of((int(), float(), select(TEXTS), lists).prop_map(
        |(i, f, text, (mut ints, length, floats))| {
            ints.truncate(length);
            Attribute { i, f, s: text.into(), ints, floats, ..Attribute::default() }
        },
    ))
}

/// ONNX's number for the kind of an attribute.
fn kind_of(op: &Op, name: &str) -> i32 {
    let kinds = [("a float", 1), ("text", 3), ("a list of floats", 6), ("a list of integers", 7)];
    let kind = crate::ops::attributes::kind_of(op.name, name);
    kinds.into_iter().find(|&(known, _)| known == kind).map_or(2, |(_, code)| code)
}

#[derive(Clone, Debug)]
enum Operand {
    Absent,
    /// With ONNX's number for its type.
    Input(i32, Vec<usize>),
    /// One like the node's first input, or with a dimension fewer.
    Alike(bool),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
}

fn input() -> impl Strategy<Value = Operand> {
    let size = prop_oneof![24 => 1..=3_usize, 2 => Just(4), 2 => Just(0), 1 => Just(70)];
    let rank = select(&[0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 8][..]);
    let shape =
        (prop::collection::vec(size, 8), rank).prop_map(|(sizes, rank)| sizes[..rank].to_vec());
    (select(&[1, 1, 1, 1, 1, 1, 10, 7, 7, 2, 9, 12][..]), shape)
        .prop_map(|(code, shape)| Operand::Input(code, shape))
}

fn operand() -> impl Strategy<Value = Operand> {
    prop_oneof![
        1 => Just(Operand::Absent),
        3 => input(),
        3 => any::<bool>().prop_map(Operand::Alike),
        4 => prop::collection::vec(int(), 0..5).prop_map(Operand::Ints),
        1 => prop::collection::vec(float(), 0..5).prop_map(Operand::Floats),
    ]
}

/// Whether the node was taken.
fn try_node(
    op: &Op,
    operands: &[Operand],
    attributes: Vec<Option<Attribute>>,
    opset: i64,
    outputs: usize,
) -> bool {
    let names = &"y z w"[..2 * outputs - 1];
    let (mut node, mut main, mut inputs) = (
        node(&format!("{names} = {}", op.name)),
        graph(&format!("-> {names}"), [], []),
        Vec::new(),
    );
    let names = op.attributes().filter_map(|(name, only)| only.is_none().then_some(name));
    for (name, attribute) in names.zip(attributes) {
        node.attribute.extend(attribute.map(|it| Attribute {
            name: name.into(),
            kind: kind_of(op, name),
            ..it
        }));
    }
    for (at, operand) in operands.iter().enumerate() {
        let name = if let Operand::Absent = operand { String::new() } else { format!("x{at}") };
        let dims =
            |length: usize| if length == 1 && at % 2 == 0 { vec![] } else { vec![length as i64] };
        let input = match (operand, &operands[0]) {
            (Operand::Input(code, shape), _) => Some((*code, &shape[..])),
            (Operand::Alike(fewer), Operand::Input(code, shape)) => {
                Some((*code, &shape[usize::from(*fewer).min(shape.len())..]))
            }
            _ => None,
        };
        main.input.extend(input.map(|(code, _)| port(&name, code)));
        inputs.extend(input.map(|(code, shape)| {
            (name.clone(), ElementType::from_code(code.into()).unwrap().dtype(), shape)
        }));
        match operand {
            Operand::Ints(list) => main.initializer.push(ints(&name, &dims(list.len()), list)),
            Operand::Floats(list) => {
                main.initializer.push(floats(&name, &dims(list.len()), list.clone()))
            }
            _ => {}
        }
        node.input.push(name);
    }
    main.node.push(node);
    let opset_import = vec![proto::Opset { domain: String::new(), version: opset }];
    let Ok(model) = load_with(&Options::default(), &proto::Model { opset_import, ..file(main) })
    else {
        return false;
    };
    let mut is_taken = false;
    torch::dry_run(|| {
        let input = |(name, dtype, shape): &(String, DType, &[usize])| {
            torch::try_scope!({ torch::escape!(torch::zeros(*shape).to_dtype(*dtype)) })
                .map(|it| (name.clone(), it))
        };
        is_taken = inputs
            .iter()
            .map(input)
            .collect::<torch::Result<Vec<_>>>()
            .is_ok_and(|inputs| model.run(inputs).is_ok());
    });
    is_taken
}

#[test]
fn no_node_panics() {
    let cases = std::env::var("PROPTEST_CASES").map_or(64, |cases| cases.parse().unwrap());
    let (tried, taken, mut failures) =
        (std::cell::Cell::new(0), std::cell::Cell::new(0), Vec::new());
    alone(|| {
        for (seed, op) in (0..).zip(FAMILIES.iter().flat_map(|(_, ops)| *ops)) {
            let count = *op.inputs.start()..=*op.inputs.end().min(&(op.inputs.start() + 9));
            let operands = (
                prop_oneof![5 => input(), 1 => operand()],
                prop::collection::vec(operand(), count),
            );
            let strategy = (
                operands,
                prop::collection::vec(attribute(), 16),
                select(&[9, 12, 21, 29][..]),
                select(&[1, 1, 1, 2, 3][..]),
            );
            let config = Config {
                cases,
                rng_seed: RngSeed::Fixed(seed),
                failure_persistence: None,
                max_shrink_iters: 64,
                ..Config::default()
            };
            let outcome = TestRunner::new(config).run(
                &strategy,
                |((first, mut operands), attributes, opset, outputs)| {
                    operands.iter_mut().take(1).for_each(|it| *it = first.clone());
                    taken.set(
                        taken.get()
                            + usize::from(try_node(op, &operands, attributes, opset, outputs)),
                    );
                    tried.set(tried.get() + 1);
                    Ok(())
                },
            );
            failures.extend(outcome.err().map(|failure| format!("{}: {failure}", op.name)));
        }
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(
        taken.get() > tried.get() / 10,
        "only {} of {} nodes were valid",
        taken.get(),
        tried.get()
    );
}
