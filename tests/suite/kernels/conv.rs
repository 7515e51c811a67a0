//! Convolution, direct and as a product, against its definition.

use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, counted, on_both_paths};

/// Gives what checks a convolution on the default device. The options are the stride, padding and dilation.
pub(super) fn checker(
    image: [usize; 4],
    weight: [usize; 4],
    [stride, padding, dilation]: [usize; 3],
) -> impl Fn() {
    let mut rng = Rng::new(17);
    let (x, w) = (Dense::random(&image, &mut rng), Dense::random(&weight, &mut rng));
    let (groups, [outputs, inputs, rows, cols]) = (image[1] / weight[1], weight);
    let side =
        |axis: usize| (image[axis] + 2 * padding - dilation * (weight[axis] - 1) - 1) / stride + 1;
    let expected = Dense::from_fn(&[image[0], outputs, side(2), side(3)], |at| {
        let first = at[1] / (outputs / groups) * inputs;
        let products = (0..inputs * rows * cols).filter_map(|tap| {
            let (input, row, col) = (tap / (rows * cols), tap / cols % rows, tap % cols);
            let place = |axis: usize, tap: usize| {
                (at[axis] * stride + tap * dilation)
                    .checked_sub(padding)
                    .filter(|&at| at < image[axis])
            };
            Some(
                x.get(&[at[0], first + input, place(2, row)?, place(3, col)?])
                    * w.get(&[at[1], input, row, col]),
            )
        });
        products.sum::<f64>().max(-0.5)
    });
    let conv = Conv::default().stride(stride).padding(padding).dilation(dilation).groups(groups);
    move || {
        // With the channels last in memory, as a texture has them.
        let (x, w) = (x.transpose(1, 3).upload(), w.upload());
        let y = scope!(<x> { escape!(x.transpose(1, 3).conv2d(&w, conv).maximum(-0.5)) });
        expected.assert_matches(&format!("{image:?} with {weight:?}, {conv:?}"), &y, 1e-4);
    }
}

#[test]
fn few_channels() {
    on_both_paths(checker([2, 3, 19, 24], [16, 3, 3, 3], [1, 1, 1]));
    on_both_paths(checker([1, 37, 9, 11], [3, 37, 3, 3], [1, 0, 1]));
    on_both_paths(checker([1, 3, 23, 21], [19, 3, 5, 2], [2, 2, 2]));
    on_both_paths(checker([3, 2, 1, 1], [1, 2, 1, 1], [1, 2, 1]));
}

#[test]
fn groups_and_depthwise() {
    on_both_paths(checker([2, 6, 40, 52], [6, 1, 3, 3], [1, 1, 1]));
    on_both_paths(checker([1, 6, 13, 10], [15, 2, 3, 3], [2, 1, 1]));
}

#[test]
fn many_channels_or_a_large_window() {
    on_both_paths(checker([1, 70, 6, 7], [40, 70, 3, 3], [1, 1, 1]));
    on_both_paths(checker([1, 2, 30, 30], [3, 2, 13, 13], [2, 3, 1]));
}

#[test]
fn padding_takes_no_copy() {
    alone(|| {
        let (x, weight) = (torch::randn([1, 3, 32, 32]), torch::randn([8, 3, 3, 3]));
        let work = counted(|| drop(x.conv2d(&weight, Conv::default().padding(1))));
        assert_eq!(work.dispatches, 1);
    });
}
