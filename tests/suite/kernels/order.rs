//! Sorting and scans against their definitions, at the sizes where their passes change.

use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_says, assert_within, counted, on_both_paths, panic_of};

/// The first `count` positions of each row's stable order.
fn in_order(x: &Dense, count: usize, descending: bool) -> Vec<usize> {
    let start = |row: &[f64]| {
        let keys = row.iter().map(|&it| it as i64 * if descending { -1 } else { 1 });
        let mut order: Vec<_> = keys.zip(0..).collect();
        order.sort_unstable();
        order.into_iter().take(count).map(|(_, at)| at)
    };
    x.data.chunks(x.shape[1]).flat_map(start).collect()
}

fn flops(work: impl FnOnce() -> Tensor) -> u64 {
    torch::profiler::profile(work).1.kernels.iter().map(|kernel| kernel.flops).sum()
}

#[test]
fn rows_of_any_length_are_sorted_and_equals_keep_their_order() {
    let shapes =
        [[700, 1], [900, 3], [300, 5], [70, 33], [3, 1000], [2, 2048], [2, 2049], [3, 9001]];
    for (shape, dtype) in shapes.into_iter().zip([DType::F32, DType::I32, DType::F16].repeat(3)) {
        let mut rng = Rng::new(shape[1] as u64);
        let x = Dense::from_fn(&shape, |_| rng.below(shape[1].min(2000)) as f64 - 2.0);
        for descending in [false, true] {
            let expected = in_order(&x, shape[1], descending);
            on_both_paths(|| {
                let order = x.upload().to_dtype(dtype).argsort(1, descending);
                assert!(order.to_vec::<usize>() == expected, "{shape:?} of {dtype}");
            });
        }
    }
}

#[test]
fn the_largest_key_is_not_taken_for_padding() {
    for len in [6, 4099] {
        let all = torch::full([2, len], f32::NAN);
        let expected: Vec<_> = (0..len).chain(0..len).collect();
        assert_eq!(all.argsort(1, false).to_vec::<usize>(), expected);
        assert_eq!(all.topk(3, 1, false).1.to_vec::<usize>(), [0, 1, 2, 0, 1, 2]);
    }
}

#[test]
fn top_k_is_the_start_of_the_stable_order() {
    // One pass; tournaments of two and of three; and merges.
    let cases =
        [(100, 7, 50, 1), (50_021, 40, 3, 2), (50_021, 300, 1 << 20, 3), (5000, 601, 900, 3)];
    for (len, k, levels, passes) in cases {
        let mut rng = Rng::new(len as u64);
        let x = Dense::from_fn(&[2, len], |_| rng.below(levels) as f64);
        alone(|| {
            for largest in [true, false] {
                let (input, mut picks) = (x.upload(), None);
                let work = counted(|| {
                    picks = Some(scope!(<input> { escape!(input.topk(k, 1, largest).1) }))
                });
                assert_eq!(
                    picks.unwrap().to_vec::<usize>(),
                    in_order(&x, k, largest),
                    "{k} of {len}"
                );
                // Rows that are not whole quads are copied out.
                assert_eq!(work.dispatches, passes + u64::from(k % 4 != 0), "{k} of {len}");
            }
        });
    }
}

#[test]
fn sorting_and_ordered_sums_have_no_cliff() {
    alone(|| {
        let passes = |len: usize| {
            let x = torch::rand([len]);
            counted(|| drop(x.argsort(0, false))).dispatches
        };
        assert_eq!([2048, 4096, 4100, 40_960].map(passes), [1, 2, 3, 6]);
        let adding = |len: usize| {
            let (index, ones) = (torch::randint(0..len as i32, [len]), torch::ones([len]));
            flops(|| ones.scatter_add(0, &index, &ones))
        };
        assert!(adding(11_000) < 100 * 11_000);
    });
}

#[test]
fn an_ordered_sum_keeps_each_position_to_itself_and_has_gradients() {
    let (rows, count, width, mut rng) = (700, 3000, 3, Rng::new(5));
    let index: Vec<i32> = (0..count).map(|_| rng.below(rows + 20) as i32 - 10).collect();
    let (table, mut source) =
        (Dense::random(&[rows, width], &mut rng), Dense::random(&[count, width], &mut rng));
    (source.data[9], source.data[301]) = (f64::NAN, f64::INFINITY);
    let (mut sums, mut slopes) = (table.clone(), source.map(|_| 0.0));
    for (at, &row) in index.iter().enumerate().filter(|(_, row)| (0..rows as i32).contains(row)) {
        for col in 0..width {
            sums.data[row as usize * width + col] += source.data[at * width + col];
            slopes.data[at * width + col] = table.data[row as usize * width + col];
        }
    }
    on_both_paths(|| {
        let (table, source) = (table.upload(), source.upload());
        let (actual, slope) = scope!(<table, source> {
            let (index, source) = (torch::tensor(&index, [count, 1]), source.with_grad());
            let actual = table.scatter_add_or_skip(0, index.expand([count, width]), source);
            let [slope] = torch::autograd::grad((actual * table).sum(), [source]);
            escape!((actual.detach(), slope))
        });
        assert_within("sums", &actual.to_vec(), &sums.data, 1e-5);
        assert_eq!(slope.to_vec::<f64>(), slopes.data);
    });
}

/// `y[t] = factors[t] * y[t - 1] + terms[t]` along the middle of three dimensions, or from its end.
fn recurrence(terms: &Dense, factors: &Dense, reverse: bool) -> Dense {
    let (mut results, len, inner) = (terms.clone(), terms.shape[1], terms.shape[2]);
    for step in 0..results.data.len() {
        let at = if reverse { results.data.len() - 1 - step } else { step };
        if step / inner % len > 0 {
            let before = results.data[if reverse { at + inner } else { at - inner }];
            results.data[at] += factors.data[at] * before;
        }
    }
    results
}

/// Short lines, lines side by side, and lines in one segment and in many, with and without quads.
const LINES: [[usize; 3]; 8] = [
    [600, 3, 1],
    [5, 1, 7],
    [3, 130, 1],
    [2, 77, 45],
    [1, 9000, 3],
    [2, 5001, 1],
    [1, 30_001, 1],
    [2, 40_000, 1],
];

#[test]
fn running_sums_of_integers_are_exact() {
    for shape in LINES {
        let mut rng = Rng::new(3);
        let x = Dense::from_fn(&shape, |_| rng.below(50_000) as f64 - 9.0);
        let expected = recurrence(&x, &x.map(|_| 1.0), false);
        on_both_paths(|| {
            let sums = x.upload().to_dtype(DType::I32).cumsum(1);
            assert!(crate::fixtures::values(&sums) == expected.data, "{shape:?}");
        });
    }
    alone(|| {
        let x = torch::ones([1 << 20]);
        assert_eq!(counted(|| assert_eq!(x.cumsum(0).to_vec::<f32>()[999_999], 1e6)).dispatches, 2);
    });
}

#[test]
fn a_linear_scan_and_its_gradients_follow_the_recurrence() {
    for (shape, reverse) in LINES.into_iter().zip([false, true, true, false].repeat(2)) {
        let mut rng = Rng::new(4);
        let [terms, weights] = [(); 2].map(|()| Dense::random(&shape, &mut rng));
        // Near 1, so that what one segment hands to the next matters.
        let factors = Dense::from_fn(&shape, |_| match rng.below(20_000) {
            0 => 0.0,
            draw => 1.0 - (draw % 3) as f64 / 4096.0,
        });
        let moved = |x: &Dense, by: isize| {
            Dense::from_fn(&shape, |at| match at[1].checked_add_signed(by) {
                Some(time) if time < shape[1] => x.get(&[at[0], time, at[2]]),
                _ => 0.0,
            })
        };
        let onward = if reverse { -1 } else { 1 };
        let results = recurrence(&terms, &factors, reverse);
        let of_terms = recurrence(&weights, &moved(&factors, onward), !reverse);
        let of_factors = of_terms.zip(&moved(&results, -onward), |a, b| a * b);
        on_both_paths(|| {
            let [terms, factors, weights] = [&terms, &factors, &weights].map(Dense::upload);
            let actual = scope!(<terms, factors> {
                let inputs = [terms.with_grad(), factors.with_grad()];
                let results = inputs[0].linear_scan(inputs[1], 1, reverse);
                let [of_terms, of_factors] = torch::autograd::grad((results * &weights).sum(), inputs);
                escape!([results.detach(), of_terms, of_factors])
            });
            let expected = [(&results, 1e-3), (&of_terms, 1e-3), (&of_factors, 5e-2)];
            for (actual, (expected, error)) in actual.iter().zip(expected) {
                assert_within(&format!("{shape:?}"), &actual.to_vec(), &expected.data, error);
            }
        });
    }
}

#[test]
fn a_factor_of_zero_forgets_even_a_nan() {
    let terms = torch::tensor(&[f32::NAN, 1.0, 2.0, f32::INFINITY, 3.0, 4.0], [6]);
    let factors = torch::tensor(&[1.0f32, 0.0, 2.0, 1.0, 0.0, 1.0], [6]);
    let results = terms.linear_scan(&factors, 0, false).to_vec::<f32>();
    assert_eq!(results[1..], [1.0, 4.0, f32::INFINITY, 3.0, 7.0]);
    assert_eq!(torch::ones([3]).linear_scan(0.5, 0, true).to_vec::<f32>(), [1.75, 1.5, 1.0]);
    let message = panic_of(|| terms.linear_scan(torch::ones([4]), 0, false));
    assert_says(&message, &["linear_scan", "[4]", "[6]"]);
}
