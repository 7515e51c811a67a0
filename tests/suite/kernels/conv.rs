//! Convolution, direct and as a product, against its definition.

use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, counted, on_both_paths, open};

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
        // Also with the channels last in memory, as a texture has them.
        for axis in [1, 3] {
            let (x, w) = (x.transpose(1, axis).upload(), w.upload());
            let y = scope!(<x> { escape!(x.transpose(1, axis).conv2d(&w, conv).maximum(-0.5)) });
            expected.assert_matches(&format!("{image:?} with {weight:?}, {conv:?}"), &y, 1e-4);
        }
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
fn one_pixel_and_patches_that_do_not_overlap() {
    on_both_paths(checker([2, 24, 1, 1], [10, 24, 1, 1], [1, 0, 1]));
    on_both_paths(checker([1, 5, 3, 3], [7, 5, 3, 3], [1, 0, 1]));
    on_both_paths(checker([1, 3, 16, 24], [40, 3, 4, 4], [4, 0, 1]));
    on_both_paths(checker([1, 72, 33, 36], [6, 72, 1, 1], [1, 0, 1]));
}

#[test]
fn narrow_convolutions_drawn_at_random() {
    for seed in 0..12 {
        let mut rng = Rng::new(seed);
        let (groups, inputs, outputs) = (1 + rng.below(4), 1 + rng.below(9), 1 + rng.below(4));
        let (window, options) = (
            [1 + rng.below(7), 1 + rng.below(9)],
            [1 + rng.below(3), rng.below(6), 1 + rng.below(2)],
        );
        let sides = window.map(|side| {
            (side * options[2] + rng.below(9)).next_multiple_of(1 + 3 * (seed as usize % 2))
        });
        let image = [1 + rng.below(2), groups * inputs, sides[0], sides[1]];
        checker(image, [groups * outputs, inputs, window[0], window[1]], options)();
    }
}

#[test]
fn many_channels_or_a_large_window() {
    on_both_paths(checker([1, 70, 6, 7], [40, 70, 3, 3], [1, 1, 1]));
    on_both_paths(checker([1, 2, 30, 30], [3, 2, 13, 13], [2, 3, 1]));
}

/// The numbers are small integers, so that every way of summing them is exact.
#[test]
fn winograd_reads_parts_and_borders_and_keeps_a_nan_inside_its_windows() {
    let mut rng = Rng::new(3);
    for (width, mode, dtype) in [
        (80, "reflect", DType::F32),
        (76, "reflect", DType::F16),
        (80, "zeros", DType::F16),
        (80, "replicate", DType::F16),
        (80, "circular", DType::F32),
    ] {
        let [small, mut large, weight] = [[1, 9, 36, width / 2], [1, 8, 72, width], [17, 17, 3, 3]]
            .map(|it| Dense::from_fn(&it, |_| rng.below(5) as f64 - 2.0));
        large.data[7 * 72 * width + 30 * width + 41] = f64::NAN;
        let both = Dense::from_fn(&[1, 17, 74, width + 2], |at| {
            let shown = |at: usize, size: usize| match mode {
                "reflect" => size - 1 - at.abs_diff(1).abs_diff(size - 1),
                "circular" => (at + size - 1) % size,
                _ => at.clamp(1, size) - 1,
            };
            let (y, x) = (shown(at[2], 72), shown(at[3], width));
            match at[1].checked_sub(9) {
                _ if mode == "zeros" && (y + 1, x + 1) != (at[2], at[3]) => 0.0,
                None => small.get(&[0, at[1], y / 2, x / 2]),
                Some(channel) => large.get(&[0, channel, y, x]),
            }
        });
        let expected =
            super::matrix_units::convolved(&both, &weight, [[1; 2], [0; 2], [0; 2], [1; 2]]);
        assert_eq!(expected.data.iter().filter(|it| it.is_nan()).count(), 9 * 17);
        open(torch::DeviceOptions::default().fusion(true).portable(true)).with(|| {
            let [small, large, weight] =
                [&small, &large, &weight].map(|it| it.upload().to_dtype(dtype));
            let layer = || {
                scope!(<small, large> {
                    let both = torch::cat(&[small.upsample_nearest2d([72, width]), large], 1);
                    let padded = match mode {
                        "reflect" => both.pad_reflect(&[1; 4]),
                        "replicate" => both.pad_replicate(&[1; 4]),
                        "circular" => both.pad_circular(&[1; 4]),
                        _ => both.pad(&[1; 4], 0),
                    };
                    escape!(padded.conv2d(&weight, Conv::default()))
                })
            };
            // The first transforms the weight.
            assert_eq!(counted(|| drop(layer())).dispatches, 2);
            expected.assert_matches(&format!("{width} of {dtype}, {mode}"), &layer(), 0.0);
        });
    }
}

#[test]
fn winograd_gives_an_infinite_pixel_the_sign_of_each_weight() {
    let mut rng = Rng::new(5);
    let [mut x, weight] = [[2, 16, 45, 60], [20, 16, 3, 3]].map(|it| Dense::random(&it, &mut rng));
    let last = x.data.len() - 1;
    (x.data[0], x.data[3 * 2700 + 1234], x.data[last]) =
        (f64::INFINITY, f64::NEG_INFINITY, f64::INFINITY);
    let expected = super::matrix_units::convolved(&x, &weight, [[1; 2]; 4]);
    assert!(expected.data.iter().filter(|it| it.is_infinite()).count() > 300);
    alone(|| {
        let (x, weight) = (x.upload(), weight.upload());
        let layer = || x.conv2d(&weight, Conv::default().padding(1));
        assert_eq!(counted(|| drop(layer())).dispatches, 2);
        expected.assert_matches("infinite pixels", &layer(), 1e-4);
    });
}

#[test]
fn winograd_with_uneven_padding() {
    let mut rng = Rng::new(4);
    let [x, weight] = [[2, 16, 45, 60], [20, 16, 3, 3]].map(|it| Dense::random(&it, &mut rng));
    for (before, after) in [([0, 1], [3, 0]), ([2, 1], [0, 5]), ([1, 0], [1, 2])] {
        let expected = super::matrix_units::convolved(&x, &weight, [[1; 2], before, after, [1; 2]]);
        alone(|| {
            let (x, weight) = (x.upload(), weight.upload());
            let layer = || x.conv2d(&weight, Conv::default().uneven_padding(before, after));
            assert_eq!(counted(|| drop(layer())).dispatches, 2);
            expected.assert_matches(&format!("{before:?}, {after:?}"), &layer(), 1e-4);
        });
    }
}

#[test]
fn padding_takes_no_copy() {
    alone(|| {
        let (x, weight) = (torch::randn([1, 3, 32, 32]), torch::randn([8, 3, 3, 3]));
        let work = counted(|| drop(x.conv2d(&weight, Conv::default().padding(1))));
        assert_eq!(work.dispatches, 1);
    });
}

#[test]
fn padding_cat_and_upsampling_before_it_are_not_stored() {
    type Input = for<'s> fn(Temp<'s>, Temp<'s>) -> Temp<'s>;
    fn grown(small: Temp) -> Temp {
        small.upsample_nearest2d([12, 20])
    }
    // Each with the dispatches that are left.
    let cases: [(Input, u64); 9] = [
        (|small, large| torch::cat(&[grown(small), large], 1), 1),
        (|small, large| torch::cat(&[large.flip(3), grown(small)], 1).pad(&[2, 0, 1, 3], 0), 1),
        (|small, _| grown(small), 1),
        (|_, large| large.pad(&[0, 1, 0, 1], 0), 1),
        (|_, large| large.pad(&[0, 1, 0, 1], 1), 3),
        (|_, large| large.pad(&[1, 1, 0, 0, 1, 0], 0), 3),
        (|_, large| torch::cat(&[large, large], 2), 2),
        (|_, large| torch::cat(&[large, large, large], 1), 1),
        (|small, _| small.upsample_nearest2d([18, 10]), 2),
    ];
    let conv = Conv::default().padding(1);
    for (at, (input, dispatches)) in cases.into_iter().enumerate() {
        let run = || {
            let (small, large) = (torch::randn([2, 37, 6, 5]), torch::randn([2, 3, 12, 20]));
            let stored = scope!(<small, large> { escape!(input(small, large)) });
            let (weight, mut folded) = (torch::randn([5, stored.size(1), 3, 3]), None);
            let work = counted(|| {
                folded = Some(
                    scope!(<small, large> { escape!(input(small, large).conv2d(&weight, conv)) }),
                )
            });
            assert_eq!(
                folded.unwrap().to_vec::<f32>(),
                stored.conv2d(&weight, conv).to_vec::<f32>(),
                "case {at}"
            );
            work.dispatches
        };
        assert_eq!(alone(run), dispatches, "case {at}");
        if dispatches == 1 {
            on_both_paths(|| _ = run());
        }
    }
}

#[test]
fn the_last_level_of_a_denoiser_at_1080p_fits_the_default_limits() {
    open(torch::DeviceOptions::default().portable(true).fusion(true)).with(|| {
        let dry = torch::dry_run(|| {
            let [low, skip, weight] = [[1, 48, 540, 960], [1, 32, 1080, 1920], [32, 80, 3, 3]]
                .map(|shape| scope!({ escape!(torch::zeros(shape).to_dtype(DType::F16)) }));
            scope!(<low, skip> {
                let both = torch::cat(&[low.upsample_nearest2d([1080, 1920]), skip], 1);
                escape!(both.conv2d(&weight, Conv::default().padding(1)))
            })
        });
        // That is the weight as Winograd's method needs it.
        assert_eq!(dry.arena_bytes(), 32 * 80 * 16 * 4);
    });
}
