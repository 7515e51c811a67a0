//! Searches, counts, medians, running products and views of bits, at sizes past those of the fixtures.

use proptest::prelude::*;
use torch::prelude::*;
use torch::{Error, f16};

use crate::support::{Rng, alone, assert_says, assert_within, on_both_paths, panic_of, seeded};

fn integers(count: usize, below: usize, rng: &mut Rng) -> Vec<i32> {
    (0..count).map(|_| rng.below(below) as i32).collect()
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn searches_and_medians_agree_with_a_sort(len in prop_oneof![1..9usize, 2040..5000usize], seed: u64) {
        let rng = &mut Rng::new(seed);
        let (mut line, values) = (integers(len, 300, rng), integers(90, 310, rng));
        let (median, position) = torch::tensor(&line, [len]).median_dim(0, false);
        prop_assert_eq!(line[position.item::<usize>()], median.item::<i32>());
        line.sort_unstable();
        prop_assert_eq!(median.item::<i32>(), line[(len - 1) / 2]);

        for right in [false, true] {
            let found = torch::tensor(&line, [len]).searchsorted(torch::tensor(&values, [9, 10]), right);
            let place = |&value: &i32| line.partition_point(|&it| it < value + i32::from(right));
            prop_assert_eq!(found.to_vec::<usize>(), values.iter().map(place).collect::<Vec<_>>());
        }
    }

    #[test]
    fn every_element_is_counted_once(len in 0..100_000usize, bins in 1..300usize, seed: u64) {
        let all = integers(len, bins, &mut Rng::new(seed));
        let mut counts = vec![0; bins];
        all.iter().for_each(|&bin| counts[bin as usize] += 1);
        on_both_paths(|| {
            let all = torch::tensor(&all, [len]);
            assert_eq!(all.bincount(bins).to_vec::<i32>(), counts);
            let histogram = all.to_dtype(DType::F32).histc(bins, 0, bins);
            assert_eq!(histogram.to_dtype(DType::I32).to_vec::<i32>(), counts);
        });
    }
}

#[test]
fn nan_is_searched_for_as_the_largest() {
    let sorted = torch::tensor(&[1.0, 2.0, f32::INFINITY, f32::NAN], [4]);
    assert_eq!(sorted.searchsorted(&sorted, false).to_vec::<i32>(), [0, 1, 2, 3]);
    assert_eq!(sorted.searchsorted(&sorted, true).to_vec::<i32>(), [1, 2, 3, 4]);
    assert_eq!(sorted.searchsorted(1.5, false).item::<i32>(), 1);
    assert_eq!(torch::zeros([0]).searchsorted(1.5, true).item::<i32>(), 0);
}

#[test]
fn equal_elements_get_a_range_around_them() {
    assert_eq!(torch::ones([3]).histc(4, 0, 0).to_vec::<f32>(), [0.0, 0.0, 3.0, 0.0]);
    assert_eq!(torch::full([3], 1e20).histc(4, 0, 0).sum().item::<f32>(), 3.0);
    assert_eq!(torch::zeros([0]).histc(2, 0, 0).to_vec::<f32>(), [0.0; 2]);
}

#[test]
fn a_long_running_product_keeps_its_digits() {
    let rng = &mut Rng::new(1);
    let factors: Vec<_> = (0..20_000).map(|_| 1.0 + rng.unit() / 64.0).collect();
    let mut products = factors.clone();
    (1..products.len()).for_each(|at| products[at] *= products[at - 1]);
    let actual = torch::tensor(&factors, [factors.len()]).cumprod(0);
    assert_within("cumprod", &actual.to_vec(), &products, 1e-4);
}

#[test]
fn every_half_but_nan_keeps_its_bits() {
    on_both_paths(|| {
        let bits: Vec<_> = (0..=u16::MAX).filter(|&it| !f16::from_bits(it).is_nan()).collect();
        let words: Vec<_> =
            bits.chunks(2).map(|pair| u32::from(pair[0]) | u32::from(pair[1]) << 16).collect();
        let halves = torch::tensor(&words, [words.len()]).view_dtype(DType::F16);
        assert!(halves.to_vec::<f16>().iter().map(|it| it.to_bits()).eq(bits.iter().copied()));
        assert_eq!(halves.view_dtype(DType::U32).to_vec::<u32>(), words);
    });
}

/// The planner lets elementwise work read halves in place of their widened copy.
#[test]
fn a_widened_half_has_the_bits_of_a_float() {
    let halves = torch::ones([2]).to_dtype(DType::F16);
    let (bits, _) = scope!(<halves> {
        let wide = halves.to_dtype(DType::F32);
        escape!((wide.view_dtype(DType::U32), wide.sum()))
    });
    assert_eq!(bits.to_vec::<u32>(), [1f32.to_bits(); 2]);
}

#[test]
fn what_has_no_answer_is_a_fault() {
    alone(|| {
        let large = torch::tensor(&[-65536, 32768, 0, 5], [4]);
        assert_eq!(large.cumprod(0).to_vec::<i32>(), [-65536, i32::MIN, 0, 0]);
        for (result, says) in [
            (large.abs().cumprod(0), "does not fit in 32 bits"),
            (torch::tensor(&[0, 3], [2]).bincount(3), "the index 3 is out of range"),
            (torch::tensor(&[-1, 0], [2]).bincount(3), "the index -1 is out of range"),
            (torch::tensor(&[1.0, f32::NAN], [2]).histc(3, 0, 0), "the elements is not finite"),
        ] {
            let Err(Error::Fault(fault)) = result.to_dtype(DType::F32).try_to_vec::<f32>() else {
                panic!("{says}")
            };
            assert_says(&fault.to_string(), &[says]);
        }
    });
}

#[test]
fn misuse_names_its_cause() {
    let x = torch::ones([2, 3]);
    let says = |message: String, part: &str| assert_says(&message, &[part]);
    says(panic_of(|| x.searchsorted(torch::ones([3, 3]), false)), "do not fit sequences");
    says(panic_of(|| x.bincount(3)), "bincount: indices must be i32 or u32");
    says(panic_of(|| torch::arange(2).bincount(0)), "there must be a bin");
    says(panic_of(|| x.histc(4, 2, 1)), "histc: the range from 2 to 1 is reversed");
    says(panic_of(|| torch::ones([2, 0]).median_dim(1, false)), "no elements to choose from");
    says(panic_of(|| x.to_dtype(DType::F16).view_dtype(DType::F32)), "ends in an odd size");
    says(panic_of(|| torch::meshgrid(&[&x, &x])), "meshgrid: it takes vectors");
    says(panic_of(|| x.view_dtype(DType::Bool)), "not bool");
}
