//! `#[derive(Escape)]`.

use std::fmt::Debug;

use torch::prelude::*;

#[derive(Debug, PartialEq)]
struct Label(&'static str);

#[derive(Escape)]
struct Pair<T: Clone>(T, T);

#[derive(Escape)]
enum Outcome<T, #[escape(plain)] E>
where
    T: Clone + Debug,
{
    Nothing,
    One(T, u8),
    Many { pairs: Vec<Pair<T>>, reason: E },
}

#[derive(Escape)]
struct Report<'a, A, B: Clone + Debug, const N: usize> {
    title: &'a str,
    label: Label,
    each: [A; N],
    outcomes: Vec<Outcome<B, Label>>,
}

#[test]
fn structs_and_enums_nested_and_mixed_with_plain_values() {
    let report: Report<Option<Tensor>, Tensor, 2> = scope!({
        let x = torch::scalar(1);
        let many = Outcome::Many { pairs: vec![Pair(x + 2, x + 3)], reason: Label("why") };
        let outcomes = vec![Outcome::Nothing, Outcome::One(x + 1, 7), many];
        escape!(Report { title: "title", label: Label("label"), each: [Some(x), None], outcomes })
    });
    let Report { title: "title", label: Label("label"), each: [Some(first), None], outcomes } =
        &report
    else {
        panic!("a field changed")
    };
    let [Outcome::Nothing, Outcome::One(second, 7), Outcome::Many { pairs, reason }] =
        &outcomes[..]
    else {
        panic!("a variant changed")
    };
    assert_eq!([first, second, &pairs[0].0, &pairs[0].1].map(Tensor::item::<i32>), [1, 2, 3, 4]);
    assert_eq!(*reason, Label("why"));
}
