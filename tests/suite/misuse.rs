//! A bug in the user's program panics at their line, and names the op and both sides.

use std::cell::Cell;
use std::sync::Once;

use torch::prelude::*;

use crate::support::{assert_says, panic_of};

thread_local! {
    /// The line of this file, if any, that this thread last panicked at.
    static LINE: Cell<Option<u32>> = const { Cell::new(None) };
}

#[track_caller]
fn check<R>(bug: impl FnOnce() -> R, parts: &[&str]) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            LINE.set(
                panic
                    .location()
                    .filter(|location| location.file() == file!())
                    .map(|location| location.line()),
            );
            report(panic);
        }));
    });
    assert_says(&panic_of(bug), parts);
    let call = std::panic::Location::caller().line();
    assert!(
        LINE.get().is_some_and(|line| (call..call + 3).contains(&line)),
        "the panic is not at the user's line"
    );
}

#[test]
fn wrong_shapes() {
    let (a, b) = (torch::ones([2, 3]), torch::ones([4, 5]));
    check(|| &a + &b, &["add:", "[2, 3]", "[4, 5]"]);
    check(|| scope!(<a> { (&b - a).dim() }), &["sub:", "[2, 3]", "[4, 5]"]);
    check(|| a.matmul(&b), &["matmul:", "[2, 3]", "[4, 5]"]);
    check(|| a.linear(&b), &["linear:", "[2, 3]", "[5, 4]"]);
    check(|| a.matmul(2.0), &["matmul:", "[2, 3]", "[]"]);
    check(|| a.reshape([4, -1]), &["reshape:", "[2, 3]", "[4, -1]"]);
    check(|| a.reshape([-1, -1]), &["reshape:", "[-1, -1]"]);
    check(|| a.reshape([1; 9]), &["at most 8 dimensions"]);
    check(|| a.expand([4, 3]), &["expand:", "[2, 3]", "[4, 3]"]);
    check(|| a.softmax(2), &["softmax:", "[2, 3]", "no dimension 2"]);
    check(|| a.sum_dim([1, -1], false), &["sum_dim:", "twice"]);
    check(|| a.permute([0]), &["permute:", "[2, 3]"]);
    check(|| a.narrow(1, 2, 2), &["narrow:", "2 positions from 2", "[2, 3]"]);
    check(|| a.select(0, -3), &["select:", "-3", "[2, 3]"]);
    check(|| a.layer_norm(&b, &b, 1e-5), &["layer_norm:", "[2, 3]", "[4, 5]"]);
    check(|| a.clone().assign(&b), &["assign:", "[2, 3]", "[4, 5]"]);
    check(|| a.clone().assign_at(0, 1, &a), &["assign_at:", "2 positions from 1"]);
    check(|| a.item::<f32>(), &["item:", "[2, 3]"]);
    check(|| torch::tensor(&[1.0; 5], [2, 3]), &["tensor:", "[2, 3]", "6", "5"]);
    check(|| a.clone().assign_at(1, 0, a.i(0)), &["assign_at:", "[3]", "[2]"]);
    check(|| a.grid_sample(&b, torch::GridPadding::Zeros, true), &["grid_sample:", "[4, 5]"]);
    check(|| torch::randint(3..3, [1]), &["randint:", "3..3 is empty"]);
    check(|| torch::randint(0..1i64 << 32, [1]), &["randint:", "not within i32"]);
    check(|| torch::arange((0, 5, 0)), &["arange:", "steps of 0"]);
}

#[test]
fn wrong_dtypes() {
    let (float, int) = (torch::ones([2, 2]), torch::full([2, 2], 1));
    check(|| float.matmul(&int), &["matmul:", "f32", "i32"]);
    check(|| &int + int.to_dtype(DType::U32), &["add:", "i32", "u32"]);
    check(|| int.softmax(0), &["softmax:", "floats", "i32"]);
    check(|| float.where_cond(1, 0), &["where_cond:", "bool", "f32"]);
    check(|| float.gather(0, &float), &["gather:", "i32", "f32"]);
    check(|| Attention::default().mask(&int), &["mask:", "not i32", "to_dtype(DType::Bool)"]);
    check(|| float.to_vec::<i32>(), &["to_vec:", "f32", "i32"]);
    check(|| &int + (1i64 << 40), &["add:", "1099511627776", "i32"]);
}

#[test]
fn wrong_devices() {
    let other = torch::Device::new().unwrap();
    let (here, there) = (torch::ones([1]), other.with(|| torch::ones([1])));
    let names = [format!("{:?}", here.device()), format!("{other:?}")];
    check(|| &here + &there, &[&names[0], &names[1]]);
    check(|| scope!(<there> { there.exp().dim() }), &[&names[0], &names[1]]);
}

#[test]
fn an_option_is_never_half_ignored() {
    let (x, weight) = (torch::ones([1, 1, 8]), torch::ones([1, 1, 2]));
    let conv = Conv::default();
    for (conv, name) in [
        (conv.stride([2, 3]), "stride"),
        (conv.dilation([2, 1]), "dilation"),
        (conv.padding([1, 0]), "padding"),
        (conv.uneven_padding(0, [1, 2]), "padding"),
    ] {
        assert_says(&panic_of(|| x.conv1d(&weight, conv)), &["conv1d:", name, "one number"]);
        assert_says(&panic_of(|| x.conv_transpose1d(&weight, conv)), &[name, "one number"]);
    }
    let uneven = conv.stride(3).output_padding([1, 2]);
    assert_says(&panic_of(|| x.conv_transpose1d(&weight, uneven)), &["output padding", "[1, 2]"]);
    assert_says(&panic_of(|| x.max_pool1d(Window::new([2, 3]))), &["size", "[2, 3]"]);
    assert_says(&panic_of(|| x.avg_pool1d(Window::new(2).stride([3, 1]))), &["stride", "[3, 1]"]);
    // A height that asks for nothing is fine.
    assert_eq!(x.conv1d(&weight, conv.stride([1, 3]).padding([0, 1])).shape(), [1, 1, 3]);

    let padded = conv.stride(2).output_padding(1);
    assert_says(&panic_of(|| x.conv1d(&weight, padded)), &["output_padding", "transposed"]);
    let (volume, kernel) = (torch::ones([1, 4, 4, 4]), torch::ones([1, 1, 1, 1, 1]));
    let deeper = torch::Conv3::default().stride(2).output_padding([1, 0, 0]);
    assert_says(&panic_of(|| volume.conv3d(&kernel, deeper)), &["output_padding", "transposed"]);
    let lone = nn::Rnn::default().dropout(0.5);
    assert_says(&panic_of(|| nn::Gru::new(2, 2, lone)), &["dropout", "between layers"]);
}
