//! Block weights, against the formula that their constructor states.

use torch::prelude::*;
use torch::{Device, FastPath, Quantization, Quantized};

use crate::reference::Dense;
use crate::support::{
    Rng, alone, assert_says, assert_within, counted, on_both_paths, on_matrix_units,
};

#[test]
fn products_and_lookups_unpack_any_block() {
    let (rows, cols, mut rng) = (37, 96, Rng::new(5));
    let formats =
        [(Quantization::Int8, 8, 96), (Quantization::Int8, 8, 12), (Quantization::Int4, 4, 16)];
    for (format, bits, block) in formats {
        let mut draw = |count| (0..count).map(|_| rng.below(1 << bits) as u8).collect::<Vec<_>>();
        let (codes, zeros) = (draw(rows * cols), draw(rows * cols / block));
        let scales =
            Dense::random(&[rows, cols / block], &mut rng).map(|it| it / f64::from(1 << bits));
        let value = |at: usize| {
            (f64::from(codes[at]) - f64::from(zeros[at / block])) * scales.data[at / block]
        };
        let values = Dense::from_fn(&[rows, cols], |at| value(at[0] * cols + at[1]));
        let bytes: Vec<_> = match format {
            Quantization::Int8 => codes.clone(),
            _ => codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect(),
        };
        let inputs = [1, 5, 70].map(|count| Dense::random(&[count, cols], &mut rng));
        on_both_paths(|| {
            let weight =
                Quantized::affine([rows, cols], format, &bytes, scales.upload(), &zeros).unwrap();
            values.assert_matches("dequantize", &weight.dequantize(), 1e-6);
            let picked = torch::tensor(&[36, 2], [2]).embedding(&weight);
            values.take(0, &[36, 2]).assert_matches("lookup", &picked, 1e-6);
            for x in &inputs {
                let expected = x.matmul(&values.transpose(0, 1));
                for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 1e-2)] {
                    let y = x.upload().to_dtype(dtype).linear(&weight);
                    expected.assert_matches(
                        &format!("{format:?} in {block}s, {dtype}"),
                        &y,
                        tolerance,
                    );
                }
            }
        });
    }
}

#[test]
fn zero_points_take_memory_only_if_they_are_off_the_middle() {
    for (zero, bytes) in [(8, 0), (7, 2)] {
        alone(|| {
            let scales = torch::ones([64, 8]);
            let _weight = Quantized::affine(
                [64, 256],
                Quantization::Int4,
                &[0; 64 * 128],
                scales,
                &[zero; 512],
            );
            assert_eq!(torch::memory_stats().active_bytes, 64 * 128 + 512 * (4 + bytes));
        });
    }
}

#[test]
fn parts_that_do_not_fit_are_refused() {
    alone(|| {
        let refusal = |shape, codes, scales: [usize; 2], zeros| {
            let (codes, zeros) = (vec![0; codes], vec![0; zeros]);
            let weight =
                Quantized::affine(shape, Quantization::Int4, &codes, torch::ones(scales), &zeros);
            weight.unwrap_err().to_string()
        };
        assert_says(&refusal([2, 16], 15, [2, 2], 4), &["16 bytes of codes, not 15"]);
        assert_says(&refusal([2, 16], 16, [2, 2], 3), &["4 scales and 3 zero points"]);
        assert_says(&refusal([2, 16], 16, [2, 3], 6), &["cannot have scales", "[2, 3]"]);
        assert_says(&refusal([2, 16], 16, [2, 8], 16), &["in blocks of 2"]);
        assert_says(&refusal([2, 12], 12, [2, 1], 2), &["[2, 12]"]);
    });
}

/// A weight of 65,536 elements or more is read in cells. Its zero points are drawn, or all in the middle.
pub(super) fn large_weight(
    shape: [usize; 2],
    bits: usize,
    block: usize,
    rng: &mut Rng,
) -> (Dense, impl Fn() -> Quantized + use<>) {
    let ([rows, cols], is_centred) = (shape, rng.below(2) == 0);
    let codes: Vec<_> = (0..rows * cols).map(|_| rng.below(1 << bits) as u8).collect();
    let zero = |_| if is_centred { 1 << (bits - 1) } else { rng.below(1 << bits) as u8 };
    let zeros: Vec<_> = (0..rows * cols / block).map(zero).collect();
    let scales = Dense::random(&[rows, cols / block], rng).map(|it| it / f64::from(1 << bits));
    let values = Dense::from_fn(&shape, |at| {
        let at = at[0] * cols + at[1];
        (f64::from(codes[at]) - f64::from(zeros[at / block])) * scales.data[at / block]
    });
    let (format, bytes) = match bits {
        8 => (Quantization::Int8, codes),
        _ => (Quantization::Int4, codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect()),
    };
    let dtype = *rng.pick(&[DType::F16, DType::F32]);
    let upload = move || {
        Quantized::affine(shape, format, &bytes, scales.upload().to_dtype(dtype), &zeros).unwrap()
    };
    (values, upload)
}

#[test]
fn few_rows_of_any_size_keep_fifteen_bits_of_each_eight_elements() {
    let mut rng = Rng::new(6);
    for case in 0..8 {
        let (m, k) = ([1, 1, 2, 7][case % 4], 32 * (2 + rng.below([12, 150][case / 4])));
        let (n, block) = (65_536 / k + 1 + rng.below(40), *rng.pick(&[32, k]));
        let (values, weight) = large_weight([n, k], [4, 8, 4][case % 3], block, &mut rng);
        // Each row has a size of its own, and some elements stand far out. One is just under a power of two.
        let sizes: Vec<_> = (0..m).map(|_| 2f64.powi(rng.below(160) as i32 - 80)).collect();
        let x = Dense::from_fn(&[m, k], |at| {
            let own = if at[1] == 9 {
                1023.99
            } else {
                rng.unit() * 1.2345 * 40f64.powi((rng.below(50) / 49) as i32)
            };
            f64::from((own * sizes[at[0]]) as f32)
        });
        let largest =
            x.map(f64::abs).reshape(&[m, k / 8, 8]).reduce(2, f64::max).expand(&[m, k / 8, 8]);
        let room = largest.reshape(&[m, k]).matmul(&values.map(f64::abs).transpose(0, 1));
        let expected = x.matmul(&values.transpose(0, 1));
        let check = || {
            let is_rounded =
                Device::current().unwrap().fast_paths().contains(&FastPath::IntegerProducts);
            let actual = x.upload().linear(weight()).to_vec::<f64>();
            for (at, actual) in actual.into_iter().enumerate() {
                let error = (actual - expected.data[at]).abs();
                let allowed = room.data[at] * 2f64.powi(if is_rounded { -15 } else { -20 });
                assert!(error <= allowed, "{m}x{k}x{n}: {error} at {at}, and not {allowed}");
            }
        };
        on_both_paths(check);
    }
}

#[test]
fn an_element_just_under_a_power_of_two_keeps_its_sign() {
    // In steps of a quarter of a unit, across the edge of what two digits hold.
    let sizes: Vec<f64> = (0..1024).map(|at| (32_512.0 + f64::from(at) / 4.0) / 16_384.0).collect();
    on_both_paths(|| {
        let (codes, scales) = (vec![129; 260 * 256], torch::ones([260, 8]));
        let weight =
            Quantized::affine([260, 256], Quantization::Int8, &codes, scales, &[128; 260 * 8]);
        let (weight, x) = (weight.unwrap(), torch::tensor(&sizes, [4, 256]));
        let x = x.unsqueeze(2).pad(&[0, 7], 0).reshape([32, 256]);
        for (rows, sizes) in x.chunk(8, 0).iter().zip(sizes.chunks(128)) {
            let sums = rows.linear(&weight).select(1, 0).to_vec::<f64>();
            for (sum, sizes) in sums.into_iter().zip(sizes.chunks(32)) {
                assert!((sum - sizes.iter().sum::<f64>()).abs() < 0.01, "{sum} from {sizes:?}");
            }
        }
    });
}

#[test]
fn what_is_not_finite_spoils_its_own_row_alone() {
    let mut rng = Rng::new(7);
    let (values, weight) = large_weight([260, 256], 4, 32, &mut rng);
    let mut x = Dense::random(&[4, 256], &mut rng);
    x.data[256..512].fill(0.0);
    let expected = x.narrow(0, 1, 2).matmul(&values.transpose(0, 1));
    (x.data[77], x.data[3 * 256]) = (f64::NAN, f64::NEG_INFINITY);
    on_both_paths(|| {
        let product = x.upload().linear(weight());
        expected.assert_matches("the finite rows", &product.narrow(0, 1, 2), 1e-5);
        for row in [0, 3] {
            assert!(
                product.select(0, row).to_vec::<f32>().iter().all(|it| !it.is_finite()),
                "row {row}"
            );
        }
    });
}

#[test]
fn a_product_of_codes_computes_its_own_vector() {
    let mut rng = Rng::new(8);
    for [n, k] in [[2100, 32], [30, 2208]] {
        let (values, weight) = large_weight([n, k], 4, 32, &mut rng);
        let [x, gain] = [&[1, k][..], &[k]].map(|shape| Dense::random(shape, &mut rng));
        let squares = x.map(|it| it * it / k as f64).sum(1);
        let normal =
            x.zip(&squares, |x, mean| x / (mean + 1e-5).sqrt()).zip(&gain, |x, gain| x * gain);
        let expected = normal.matmul(&values.transpose(0, 1));
        let check = || {
            let (x, gain, weight) = (x.upload(), gain.upload(), weight());
            torch::synchronize();
            let work = counted(|| {
                let y = scope!(<x> { escape!(x.rms_norm(&gain, 1e-5).linear(&weight)) });
                assert_within(&format!("{n}x{k}"), &y.to_vec(), &expected.data, 2e-3);
            });
            work.dispatches
        };
        on_both_paths(|| _ = check());
        assert!(alone(check) <= 1 + u64::from(k > 2048));
    }
}

#[test]
fn few_rows_of_halves_on_matrix_units() {
    let mut rng = Rng::new(9);
    for (m, [n, k], bits) in
        [(8, [70, 1056], 4), (3, [2130, 32], 4), (16, [2130, 64], 8), (9, [33, 2048], 4)]
    {
        let (values, weight) = large_weight([n, k], bits, 32, &mut rng);
        let x = Dense::random(&[m, k], &mut rng);
        let expected = x.matmul(&values.transpose(0, 1));
        on_matrix_units(|| {
            let y = x.upload().to_dtype(DType::F16).linear(weight());
            assert_within(&format!("{m}x{k}x{n}"), &y.to_vec(), &expected.data, 2e-2);
        });
    }
}
