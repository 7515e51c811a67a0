//! Block weights, against the formula that their constructor states.

use torch::prelude::*;
use torch::{BlockWeight, Quantization};

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_says, on_both_paths};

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
                BlockWeight::affine([rows, cols], format, &bytes, scales.upload(), &zeros).unwrap();
            values.assert_matches("dequantize", &weight.dequantize(), 1e-6);
            let picked = torch::tensor(&[36, 2], [2]).embedding_blocks(&weight);
            values.take(0, &[36, 2]).assert_matches("lookup", &picked, 1e-6);
            for x in &inputs {
                let expected = x.matmul(&values.transpose(0, 1));
                for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 1e-2)] {
                    let y = x.upload().to_dtype(dtype).linear_blocks(&weight);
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
            let _weight = BlockWeight::affine(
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
                BlockWeight::affine(shape, Quantization::Int4, &codes, torch::ones(scales), &zeros);
            weight.unwrap_err().to_string()
        };
        assert_says(&refusal([2, 16], 15, [2, 2], 4), &["16 bytes of codes, not 15"]);
        assert_says(&refusal([2, 16], 16, [2, 2], 3), &["4 scales and 3 zero points"]);
        assert_says(&refusal([2, 16], 16, [2, 3], 6), &["cannot have scales", "[2, 3]"]);
        assert_says(&refusal([2, 16], 16, [2, 8], 16), &["in blocks of 2"]);
        assert_says(&refusal([2, 12], 12, [2, 1], 2), &["[2, 12]"]);
    });
}
