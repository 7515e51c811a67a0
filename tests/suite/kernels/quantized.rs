//! Quantised weights, against their stated format.

use torch::prelude::*;
use torch::{Quantization, Quantized};

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_says, assert_within, on_both_paths, panic_of};

const FORMATS: [(Quantization, usize); 2] = [(Quantization::Int8, 8), (Quantization::Int4, 4)];

/// The values, by the documented format alone.
fn decoded(weight: &Quantized, bits: usize) -> Dense {
    let (words, scales) = (weight.codes().to_vec::<u32>(), weight.scales().to_vec::<f64>());
    let value = |at: usize| {
        let code = (words[at * bits / 32] >> (at * bits % 32)) & ((1 << bits) - 1);
        (f64::from(code) - f64::from(1 << (bits - 1))) * scales[at / 32]
    };
    Dense { shape: weight.shape().to_vec(), data: (0..weight.shape().numel()).map(value).collect() }
}

#[test]
fn each_value_gets_its_nearest_code() {
    let mut weight = Dense::random(&[5, 96], &mut Rng::new(1));
    weight.data[..32].fill(0.0);
    for (format, bits) in FORMATS {
        on_both_paths(|| {
            let quantized = Quantized::new(&weight.upload(), format);
            let (values, scales) = (decoded(&quantized, bits), quantized.scales().to_vec::<f64>());
            values.assert_matches("dequantize", &quantized.dequantize(), 0.0);
            for (at, (value, exact)) in values.data.iter().zip(&weight.data).enumerate() {
                // The side that has one code fewer may be short by a whole step.
                let (step, most) = (scales[at / 32], f64::from(1 << (bits - 1)));
                let allowed = if exact / step > most - 1.0 { 1.1 } else { 0.501 };
                assert!(step.abs() <= 1.001 / most);
                assert!((value - exact).abs() <= allowed * step.abs(), "{exact} became {value}");
            }
        });
    }
}

#[test]
fn products_unpack_the_codes() {
    let mut rng = Rng::new(2);
    let weight = Dense::random(&[37, 160], &mut rng);
    let cases = [
        (&[160][..], DType::F32),
        (&[2, 3, 160], DType::F16),
        (&[50, 160], DType::F32),
        (&[70, 160], DType::F16),
    ];
    for (shape, dtype) in cases {
        let x = Dense::random(shape, &mut rng);
        for (format, bits) in FORMATS {
            on_both_paths(|| {
                let quantized = Quantized::new(&weight.upload(), format);
                let rows = x.reshape(&[x.data.len() / 160, 160]);
                let expected = rows.matmul(&decoded(&quantized, bits).transpose(0, 1));
                let y = x.upload().to_dtype(dtype).linear(&quantized);
                assert_eq!(y.dtype(), dtype);
                assert_eq!(y.shape(), [&shape[..shape.len() - 1], &[37]].concat());
                // Matrix units round each weight to a half, which shows where terms cancel.
                let error = if dtype == DType::F16 { 1e-2 } else { 1e-5 };
                assert_within(&format!("{format:?}"), &y.to_vec(), &expected.data, error);
            });
        }
    }
}

#[test]
fn a_product_holds_only_the_codes_and_has_a_gradient() {
    alone(|| {
        let weight = Quantized::new(&torch::randn([64, 128]), Quantization::Int4);
        assert_eq!(torch::memory_stats().num_bytes, 64 * 128 * 9 / 16);
        let x = Param::new(torch::randn([1, 128]));
        torch::reset_peak_memory_stats();
        let before = torch::memory_stats().active_bytes;
        drop(x.tensor().linear(&weight));
        assert_eq!(torch::memory_stats().peak_active_bytes - before, 256);

        scope!({ lift!(x).linear(&weight).sum().backward() });
        decoded(&weight, 4).sum(0).assert_matches("the gradient", &x.grad().unwrap(), 1e-5);
    });
}

#[test]
fn embeddings_and_parts() {
    for (format, bits) in FORMATS {
        on_both_paths(|| {
            let table = Quantized::new(&torch::randn([9, 64]), format);
            let (codes, scales) = (table.codes(), table.scales());
            let refusal = |scales| {
                Quantized::from_parts(codes.clone(), scales, format).unwrap_err().to_string()
            };
            assert_says(&refusal(scales.t()), &["do not fit", "[2, 9]"]);
            assert_says(&refusal(scales.to_dtype(DType::F32)), &["not u32 and f32"]);
            let again = Quantized::from_parts(codes, scales, format).unwrap();
            let rows = torch::tensor(&[8, 0, 8, 3], [2, 2]).embedding(&again);
            decoded(&table, bits)
                .take(0, &[8, 0, 8, 3])
                .reshape(&[2, 2, 64])
                .assert_matches("rows", &rows, 0.0);
            let outside = torch::tensor(&[9, -1], [2]).embedding_or_zero(&again);
            assert_eq!(outside.to_vec::<f32>(), [0.0; 128]);
        });
    }
}

#[cfg(feature = "files")]
#[test]
fn each_kind_of_weight_decides_the_dtype_of_the_result() {
    use DType::{F16, F32};
    use torch::weights::Weight;
    alone(|| {
        let (floats, rows) = (torch::full([8, 32], 0.5), torch::tensor(&[1], [1]));
        let quantized = Quantized::new(&floats, Quantization::Int8);
        // What a product of F32 gives, what it gives under `autocast`, and what a look-up gives.
        for (weight, dtypes) in [
            (Weight::Float(floats.to_dtype(F16)), [F16, F16, F32]),
            (Weight::Float(floats), [F32, F16, F32]),
            (Weight::Blocks(quantized), [F32, F16, F32]),
        ] {
            let product = || torch::ones([32]).linear(&weight);
            let results = [product(), torch::autocast(true, product), rows.embedding(&weight)];
            assert_eq!(results.each_ref().map(Tensor::dtype), dtypes);
            assert_eq!(results.map(|it| it.to_vec::<f32>()[0]), [16.0, 16.0, 0.5]);
        }
    });
}

#[test]
fn a_weight_can_be_rounded_and_used_inside_a_capture() {
    alone(|| {
        let product =
            |floats: &Tensor| torch::ones([32]).linear(Quantized::new(floats, Quantization::Int8));
        let mut capture =
            torch::capture(&[("floats", &torch::ones([2, 32]))], |it| [product(&it[0])]).unwrap();
        for value in [0.5, 2.0] {
            let sums = capture.replay(&[&torch::full([2, 32], value)]).unwrap()[0].to_vec::<f32>();
            assert_eq!(sums, [32.0 * value; 2]);
        }
    });
}

#[test]
fn wrong_shapes_are_named() {
    let message = panic_of(|| Quantized::new(&torch::ones([4, 33]), Quantization::Int8));
    assert_says(&message, &["multiple of 32", "[4, 33]"]);
    let weight = Quantized::new(&torch::ones([4, 32]), Quantization::Int8);
    assert_says(&panic_of(|| torch::ones([2, 64]).linear(&weight)), &["[2, 64]", "[4, 32]"]);
}
