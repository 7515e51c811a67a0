//! Where `escape!`, `lift!` and the creators are found, and where they are left alone.

use std::fmt::Write;

use torch::prelude::*;

fn ints<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<i32> {
    tensors.into_iter().map(Tensor::item).collect()
}

#[test]
fn in_closures_match_arms_and_nested_scopes() {
    let ten = torch::scalar(10);
    let tensors = scope!({
        let make = move |value: i32| -> Temp { torch::scalar(value) };
        let shift = |value: i32| escape!(make(value) + lift!(ten));
        let armed = match ten.dim() {
            0 if lift!(ten).numel() == 1 => escape!(torch::scalar(2)),
            _ => unreachable!(),
        };
        let nested = scope!({
            scope! { escape!(torch::scalar(3) + make(1)) }
        });
        let early = || {
            if armed.dim() == 0 {
                return escape!(make(5));
            }
            escape!(make(6))
        };
        [shift(1), early(), nested, armed]
    });
    assert_eq!(ints(&tensors), [11, 5, 4, 2]);
}

#[test]
fn in_other_macros_arguments() {
    macro_rules! table {
        ($($key:literal => $value:expr;)*) => { [$($value),*] };
    }
    let (one, mut text) = (torch::scalar(1), String::new());
    let (listed, repeated, custom) = scope!({
        let (a, b) = (lift!(one), torch::scalar(2));
        assert!(escape!(a).dim() == 0, "with {}", "a message");
        assert_eq!(escape!(torch::scalar(7)).item::<i32>(), 7);
        assert!(matches!(escape!(b).item::<i32>(), 2 | 3 if lift!(one).dim() == 0));
        write!(text, "{} {named}", escape!(a + b), named = torch::scalar(4)).unwrap();
        let custom =
            table! { "a" => escape!(a); "b" => torch::escape!(torch::scalar(9).square()); };
        (vec![escape!(a), escape!(b)], vec![escape!(torch::scalar(3)); 2], custom)
    });
    assert_eq!(ints(listed.iter().chain(&repeated).chain(&custom)), [1, 2, 3, 3, 1, 81]);
    assert_eq!(text, "tensor(3) tensor(4)");
}

#[test]
fn quoted_code_reads_as_it_was_written() {
    assert_eq!(scope!({ stringify!(escape!(x)) }), "escape!(x)");
    let panic = std::panic::catch_unwind(|| scope!({ assert!(torch::ones([2]).numel() == 3) }))
        .unwrap_err();
    let message = panic
        .downcast_ref::<String>()
        .map_or_else(|| *panic.downcast_ref::<&str>().unwrap(), String::as_str);
    assert_eq!(message, "assertion failed: torch::ones([2]).numel() == 3");
}

#[scoped(try)]
fn with_items(x: &Tensor) -> torch::Result<Tensor> {
    struct Maker;
    impl Maker {
        fn owned(early: bool) -> Tensor {
            if early {
                return torch::scalar(1);
            }
            torch::scalar(2)
        }
    }
    #[scoped]
    fn inner() -> Tensor {
        escape!(torch::scalar(10))
    }
    let awaited = pollster::block_on(async { x.read::<i32>().await })?;
    Ok(escape!(x + Maker::owned(true) + inner() + awaited[0]))
}

#[test]
fn nested_items_and_async_blocks_are_left_alone() {
    assert_eq!(with_items(&torch::scalar(100)).unwrap().item::<i32>(), 211);
}
