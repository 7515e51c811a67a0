//! Quantised weights in the files that the release 32476f7 wrote, and the manual's account of their format.
//!
//! `version1_blocks.safetensors` is a checkpoint of [`layers`]. Those in GGUF's formats came from `formats.gguf`, and
//! the others have the codes of [`code`]. `version1_parts.safetensors` has the `codes()` and `scales()` of two of them.

use std::collections::BTreeMap;

use torch::checkpoint::Checkpoint;
use torch::gguf::Gguf;
use torch::prelude::*;
use torch::safetensors::SafeTensors;
use torch::weights::{Loading, Storage, Weight};
use torch::{BlockFormat, Quantization, Quantized};

use crate::fixtures::values;
use crate::reference::Dense;
use crate::support::{Rng, alone, assert_within, on_both_paths};

const CHECKPOINT: &str = "tests/fixtures/files/version1_blocks.safetensors";
const INTEGERS: [(&str, Quantization, usize); 2] =
    [("int4", Quantization::Int4, 4), ("int8", Quantization::Int8, 8)];

fn code(at: usize, bits: usize) -> f64 {
    if at.is_multiple_of(32) { 0.0 } else { (at * 7 % (1 << bits)) as f64 }
}

/// A `[2, 64]` matrix of [`code`]s, whose block `n` has the scale `(n + 1) / 4`.
fn affine_values(bits: usize, block: usize, zero_point: impl Fn(usize) -> usize) -> Dense {
    let value =
        |at| (code(at, bits) - zero_point(at / block) as f64) * (at / block + 1) as f64 / 4.0;
    Dense { shape: vec![2, 64], data: (0..128).map(value).collect() }
}

/// The name of each layer, a weight of zeros in its format, and the values that were saved.
fn layers() -> Vec<(String, Quantized, Dense)> {
    use BlockFormat::*;
    let by_gguf_package = torch::npy::load("tests/fixtures/files/formats.npy").unwrap();
    let mut layers = Vec::new();
    for (at, format) in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4K, Q5K, Q6K, Iq4Nl].into_iter().enumerate()
    {
        let saved = Dense { shape: vec![3, 512], data: values(&by_gguf_package.select(0, at + 3)) };
        layers.push((format.to_string(), Quantized::zeros(format, [3, 512]).unwrap(), saved));
    }
    for (name, quantization, bits) in INTEGERS {
        let middle = 1 << (bits - 1);
        let affine = |scales, zero_points: &[u8]| {
            Quantized::affine([2, 64], quantization, &vec![0; 16 * bits], scales, zero_points)
        };
        let kinds = [
            (
                "zero_points",
                affine(torch::zeros([2, 4]), &[0; 8]),
                affine_values(bits, 16, |block| block + 1),
            ),
            (
                "rows",
                affine(torch::zeros([2, 1]).to_dtype(DType::F16), &[middle as u8; 2]),
                affine_values(bits, 64, |_| middle),
            ),
            (
                "rounded",
                Quantized::zeros(quantization.format(), [2, 64]),
                affine_values(bits, 32, |_| middle),
            ),
        ];
        for (kind, zeros, saved) in kinds {
            layers.push((format!("{name}_{kind}"), zeros.unwrap(), saved));
        }
    }
    layers
}

#[test]
fn a_released_checkpoint_of_each_format_opens_whole() {
    on_both_paths(|| {
        let (layers, mut rng) = (layers(), Rng::new(1));
        let model: BTreeMap<_, _> = layers
            .iter()
            .map(|(name, zeros, _)| (name.clone(), nn::QuantizedLinear::new(zeros.clone(), None)))
            .collect();
        Checkpoint::new(&model).load(CHECKPOINT).unwrap();
        for (name, _, saved) in &layers {
            saved.assert_matches(name, &model[name].weight.dequantize(), 1e-6);
            let x = Dense::random(&[2, saved.shape[1]], &mut rng);
            let product = scope!({ escape!(model[name].forward(lift!(x.upload()))) });
            x.matmul(&saved.transpose(0, 1)).assert_matches(name, &product, 1e-4);
        }

        // Saving it again gives the same tensors, so the format is still that of version 1.
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        Checkpoint::new(&model).save(&path).unwrap();
        let [released, saved] =
            [CHECKPOINT.as_ref(), &*path].map(|it| SafeTensors::open(it).unwrap());
        for name in released.names() {
            let [old, new] = [&released, &saved].map(|file| file.load(name).unwrap());
            assert_eq!((old.dtype(), values(&old)), (new.dtype(), values(&new)), "{name}");
        }
    });
}

#[test]
fn released_codes_and_scales_open() {
    alone(|| {
        let file = SafeTensors::open("tests/fixtures/files/version1_parts.safetensors").unwrap();
        for (name, quantization, bits) in INTEGERS {
            let [codes, scales] =
                ["codes", "scales"].map(|part| file.load(&format!("{name}.{part}")).unwrap());
            let weight = Quantized::from_parts(codes, scales, quantization).unwrap();
            let saved = affine_values(bits, 32, |_| 1 << (bits - 1));
            saved.assert_matches(name, &weight.dequantize(), 0.0);
        }
    });
}

/// A weight of `count` values, worked out from its tensors by the table in `docs/training.md`.
fn by_the_manual(file: &SafeTensors, layer: &str, count: usize) -> Vec<f64> {
    const LEVELS: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    let prefix = file.names().into_iter().find(|it| it.starts_with(&format!("{layer}."))).unwrap();
    let prefix = prefix.rsplit_once('.').unwrap().0;
    let plane = |name| file.load(&format!("{prefix}.{name}")).map_or(Vec::new(), |it| values(&it));
    let [codes, high, scales, subscales, zero_points] =
        ["codes", "high", "scales", "subscales", "zero_points"].map(plane);
    let field = |words: &[f64], bits: usize, at: usize| {
        words
            .get(at * bits / 32)
            .map_or(0, |&word| word as u32 >> (at * bits % 32) & ((1 << bits) - 1))
    };
    let [bits, high_bits] = [&codes, &high].map(|words| words.len() * 32 / count);
    let value = |at: usize| {
        let code = f64::from(field(&codes, bits, at) | field(&high, high_bits, at) << bits);
        let middle = f64::from(1 << (bits + high_bits - 1));
        let (block, subscale) = (at * scales.len() / count, |at| field(&subscales, 8, at));
        match prefix.rsplit_once('.').unwrap().1 {
            "q4_0" | "q5_0" | "q8_0" => (code - middle) * scales[at / 32],
            "q4_1" | "q5_1" => code * scales[at / 32 * 2] + scales[at / 32 * 2 + 1],
            "q4_k" | "q5_k" => {
                let [scale, offset] = [0, 1].map(|which| {
                    scales[at / 256 * 2 + which] * f64::from(subscale(at / 32 * 2 + which))
                });
                code * scale + offset
            }
            "q3_k" | "q6_k" => {
                (code - middle) * scales[at / 256] * f64::from(subscale(at / 16) as i8)
            }
            "q2_k" => {
                let [scale, offset] = [0, 1].map(|which| {
                    let subscale = field(&subscales, 4, at / 16 * 2 + which);
                    scales[at / 256 * 2 + which] * f64::from(subscale)
                });
                code * scale + offset
            }
            "iq4_xs" => {
                let scale = scales[at / 256] * f64::from(subscale(at / 32) as i8);
                f64::from(LEVELS[code as usize]) * scale
            }
            "iq4_nl" => f64::from(LEVELS[code as usize]) * scales[at / 32],
            "affine" => (code - zero_points.get(block).unwrap_or(&middle)) * scales[block],
            other => panic!("the manual has no format {other}"),
        }
    };
    (0..count).map(value).collect()
}

#[test]
fn the_manual_describes_each_format() {
    alone(|| {
        let file = SafeTensors::open(CHECKPOINT).unwrap();
        for (name, _, saved) in layers() {
            assert_within(&name, &by_the_manual(&file, &name, saved.data.len()), &saved.data, 1e-6);
        }
        // These are newer than that file.
        let gguf = Gguf::open("tests/fixtures/files/formats-00001-of-00002.gguf").unwrap();
        let by_gguf_package = torch::npy::load("tests/fixtures/files/formats.npy").unwrap();
        for (at, name) in (12..).zip(["Q2_K", "Q3_K", "IQ4_XS"]) {
            let loading = Loading::new(&gguf, &[name], Storage::Float(DType::F32)).unwrap();
            let Ok(Weight::Blocks(weight)) = loading.finish(&gguf) else { panic!() };
            let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
            Checkpoint::new(&nn::QuantizedLinear::new(weight, None)).save(&path).unwrap();
            let described = by_the_manual(&SafeTensors::open(&*path).unwrap(), "weight", 3 * 512);
            assert_within(name, &described, &values(&by_gguf_package.select(0, at)), 1e-6);
        }
    });
}
