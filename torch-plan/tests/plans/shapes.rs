//! The shape rules: what each gives, and that its error names the cause.

use std::fmt::Debug;

use torch_plan::prims::PadMode;
use torch_plan::shapes::{self, ShapeError, Slide};
use torch_plan::{Layout, Shape};

fn of(sizes: &[usize]) -> Shape {
    sizes.into()
}

#[track_caller]
fn refused<T: Debug>(outcome: Result<T, ShapeError>, cause: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

/// Every shape of up to three axes, with sizes up to 2.
fn small_shapes() -> Vec<Shape> {
    let sizes = |rank, number: usize| (0..rank).map(move |axis| number / 3usize.pow(axis) % 3);
    let of_rank =
        |rank| (0..3usize.pow(rank)).map(move |it| sizes(rank, it).collect::<Vec<_>>().into());
    (0..=3).flat_map(of_rank).collect()
}

/// The op relies on this: once the rule has passed, the view cannot fail.
#[test]
fn expanding_agrees_with_views_and_with_broadcasting() {
    for from in small_shapes() {
        for to in small_shapes() {
            let sizes: Vec<_> = to.iter().map(|&size| size as i64).collect();
            let expanded = shapes::expand(&from, &sizes).ok();
            assert_eq!(expanded, Layout::contiguous(from).expand(to).map(|it| it.shape));
            assert_eq!(expanded, shapes::broadcast(&from, &to).ok().filter(|&both| both == to));
        }
    }
}

#[test]
fn views_keep_their_elements() {
    let from = of(&[2, 1, 3]);
    assert_eq!(shapes::expand(&from, &[5, -1, 4, -1]), Ok(of(&[5, 2, 4, 3])));
    refused(shapes::expand(&from, &[-1, 2, 1, 3]), "cannot be expanded to [-1, 2, 1, 3]");
    refused(shapes::broadcast(&from, &of(&[2])), "[2, 1, 3] and [2] do not broadcast");
    assert_eq!(shapes::reshape(&from, &[3, -1]), Ok(of(&[3, 2])));
    for sizes in [&[4, -1][..], &[-1, -1], &[6, -2], &[0, -1]] {
        refused(shapes::reshape(&from, sizes), &format!("cannot become {sizes:?}"));
    }
    refused(shapes::reshape(&of(&[1]), &[1; 9]), "at most 8 dimensions");
    assert_eq!(shapes::permute(&from, &[2, 0, 1]), Ok(of(&[3, 2, 1])));
    for order in [&[0, 1][..], &[0, 1, 1], &[0, 1, 3], &[0, 1, 99]] {
        refused(shapes::permute(&from, order), "does not name every dimension");
    }
    assert_eq!(shapes::axis(&from, -3), Ok(0));
    refused(shapes::axis(&from, 3), "no dimension 3");
    assert_eq!(shapes::gather(&from, &of(&[1, 7, 3]), 1), Ok(()));
    refused(shapes::gather(&from, &of(&[1, 7, 4]), 1), "outside dimension 1");
    refused(shapes::gather(&of(&[0]), &of(&[1]), 0), "nothing to pick");
}

#[test]
fn joins_add_sizes_up() {
    assert_eq!(shapes::cat([of(&[2, 3]), of(&[2, 0]), of(&[2, 4])], 1), Ok(of(&[2, 7])));
    refused(shapes::cat([of(&[2, 3]), of(&[2, 4])], 0), "differ outside dimension 0");
    refused(shapes::cat([of(&[2])], 1), "no dimension 1");
    let from = of(&[2, 3]);
    assert_eq!(shapes::pad(&from, &[1, 2, 0, 1], PadMode::Reflect), Ok(of(&[3, 6])));
    assert_eq!(shapes::pad(&from, &[3, 0], PadMode::Circular), Ok(of(&[2, 6])));
    refused(shapes::pad(&from, &[3, 0], PadMode::Reflect), "too short to pad by 3");
    refused(shapes::pad(&from, &[1; 6], PadMode::Zeros), "is not a pair of counts");
}

#[test]
fn products_broadcast_batches_and_take_vectors() {
    let product = |a: &[usize], b: &[usize]| shapes::matmul(&of(a), &of(b)).map(|it| it.result);
    assert_eq!(product(&[5, 1, 2, 3], &[6, 3, 4]), Ok(of(&[5, 6, 2, 4])));
    assert_eq!(product(&[3], &[6, 3, 4]), Ok(of(&[6, 4])));
    assert_eq!(product(&[6, 2, 3], &[3]), Ok(of(&[6, 2])));
    assert_eq!(product(&[3], &[3]), Ok(of(&[])));
    for (a, b) in [(&[2, 3][..], &[2, 3][..]), (&[5, 2, 3], &[6, 3, 4]), (&[], &[1])] {
        refused(product(a, b), &format!("{a:?} and {b:?} cannot be multiplied"));
    }
    let (queries, keys) = (of(&[4, 5, 8]), of(&[2, 7, 8]));
    let sizes = shapes::attention(&queries, &keys, &of(&[2, 7, 3])).unwrap();
    assert_eq!([sizes.queries, sizes.keys, sizes.size], [5, 7, 8]);
    refused(shapes::attention(&queries, &keys, &queries), "do not fit each other");
}

#[test]
fn windows_are_counted_as_in_pytorch() {
    let slide = Slide { kernel: 2, stride: 2, dilation: 1, pads: [0; 2] };
    let count =
        |size, slide, rounds_up| shapes::window_count(&of(&[size]), -1, slide, rounds_up, &"it");
    assert_eq!([false, true].map(|up| count(5, slide, up).unwrap()), [2, 3]);
    // A fourth window would start in the padding.
    assert_eq!(count(5, Slide { pads: [1; 2], ..slide }, true), Ok(3));
    refused(count(5, Slide { dilation: 5, ..slide }, false), "is larger than the shape [5]");
    refused(count(5, Slide { stride: 0, ..slide }, false), "does not fit the shape [5]");
    refused(shapes::pooling(Slide { pads: [1, 2], ..slide }, &"it"), "more than half its size");
    assert_eq!([4, 5].map(|size| slide.same_padding(size)), [0, 1]);

    let grown = |extra| {
        shapes::transposed_size(&of(&[5]), 0, Slide { pads: [1; 2], ..slide }, extra, &"it")
    };
    assert_eq!(grown(1), Ok(9));
    refused(grown(2), "does not fit the shape [5]");

    let (input, weight) = (of(&[1, 6, 9]), of(&[4, 3, 2]));
    assert_eq!(shapes::convolution(&input, &weight, 1, 2, false), Ok(4));
    assert_eq!(shapes::convolution(&of(&[1, 4, 9]), &weight, 1, 2, true), Ok(6));
    for (axes, groups) in [(1, 0), (1, 1), (2, 2)] {
        refused(shapes::convolution(&input, &weight, axes, groups, false), "does not fit a weight");
    }
}
