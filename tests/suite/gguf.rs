//! GGUF files against the `gguf` Python package, from `scripts/fixtures/blocks.py`, and loading piece by piece.

use torch::checkpoint::Checkpoint;
use torch::gguf::{Gguf, Value};
use torch::prelude::*;
use torch::weights::{Loading, Storage, Weight};
use torch::{Quantization, Quantized};

use crate::fixtures::values;
use crate::reference::Dense;
use crate::support::{
    Rng, alone, assert_says, assert_within, on_both_paths, on_matrix_units, open, panic_of,
};

const FORMATS: [&str; 15] = [
    "F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL",
    "Q2_K", "Q3_K", "IQ4_XS",
];
const PARTS: [&str; 2] = [
    "tests/fixtures/files/formats-00001-of-00002.gguf",
    "tests/fixtures/files/formats-00002-of-00002.gguf",
];
const FLOATS: Storage = Storage::Float(DType::F32);

#[test]
fn every_format_has_the_packages_values_in_every_op() {
    let (file, mut rng) = (Gguf::open(PARTS[1]).unwrap(), Rng::new(1));
    assert_eq!(
        file.metadata("words"),
        Some(&Value::Array(["é", "😀"].map(|it| Value::Text(it.into())).into()))
    );
    assert_eq!(file.metadata("ratio").and_then(Value::as_float), Some(0.5));
    let inputs = [1, 20].map(|rows| Dense::random(&[rows, 512], &mut rng));
    on_both_paths(|| {
        let all = torch::npy::load("tests/fixtures/files/formats.npy").unwrap();
        for (name, expected) in FORMATS.into_iter().zip(all.unbind(0)) {
            let expected = Dense { shape: vec![3, 512], data: values(&expected) };
            expected.assert_matches(name, &file.load(name).unwrap(), 1e-6);
            let weight = Loading::new(&file, &[name; 2], FLOATS).unwrap().finish(&file).unwrap();
            let twice = expected.take(0, &[0, 1, 2, 0, 1, 2]);
            let picked = scope!({ escape!(torch::tensor(&[5, 0], [2]).embedding(&weight)) });
            twice.take(0, &[5, 0]).assert_matches(name, &picked, 1e-6);
            for x in &inputs {
                let product = scope!({ escape!(lift!(x.upload()).linear(&weight)) });
                x.matmul(&twice.transpose(0, 1)).assert_matches(name, &product, 1e-4);
            }
        }
    });
}

/// Large weights are read 16 bytes at a time.
#[test]
fn every_format_in_a_large_product() {
    const COPIES: usize = 43;
    let (file, mut rng) = (Gguf::open(PARTS[1]).unwrap(), Rng::new(2));
    let check = |x: &Dense, dtype, formats: std::ops::Range<usize>| {
        let all = torch::npy::load("tests/fixtures/files/formats.npy").unwrap();
        for (at, name) in formats.clone().zip(&FORMATS[formats]) {
            let own = Dense { shape: vec![3, 512], data: values(&all.select(0, at)) };
            let expected = x.matmul(&own.transpose(0, 1)).take(1, &[0, 1, 2].repeat(COPIES));
            let weight =
                Loading::new(&file, &[*name; COPIES], FLOATS).unwrap().finish(&file).unwrap();
            let product = scope!({ escape!(lift!(x.upload()).to_dtype(dtype).linear(&weight)) });
            assert_within(
                name,
                &values(&product),
                &expected.data,
                if dtype == DType::F16 { 3e-2 } else { 1e-4 },
            );
        }
    };
    let [one, few, many] = [1, 11, 40].map(|rows| Dense::random(&[rows, 512], &mut rng));
    alone(|| check(&one, DType::F32, 0..15));
    // Far larger weights have threads hold the row.
    alone(|| {
        let choices =
            [2, 4, 8].map(|bits| format!("matmul-f32q{bits}-1x1x129x512-KK held-threads512"));
        let tuning = tempfile::NamedTempFile::new().unwrap();
        crate::kernels::tuning::write(tuning.path(), &choices.join("\n"));
        torch::Device::current().unwrap().load_tuning(tuning.path()).unwrap();
        [3..11, 12..14].into_iter().for_each(|formats| check(&one, DType::F32, formats));
    });
    on_both_paths(|| [7..11, 12..15].into_iter().for_each(|it| check(&few, DType::F32, it)));
    on_matrix_units(|| [7..11, 12..14].into_iter().for_each(|it| check(&many, DType::F16, it)));
    let five = few.narrow(0, 0, 5);
    on_matrix_units(|| {
        [3..4, 10..13].into_iter().for_each(|formats| check(&five, DType::F16, formats))
    });
}

#[test]
fn rows_can_be_loaded_in_another_order() {
    let (file, order) = (Gguf::open(PARTS[1]).unwrap(), [0, 3, 1, 4, 2, 5]);
    let place = |row| order.iter().position(|&it| it == row).unwrap();
    on_both_paths(|| {
        let quantised = Storage::Quantized(Quantization::Int8);
        for (names, storage) in [
            (["F32", "BF16"], Storage::Float(DType::F16)),
            (["F16", "F32"], quantised),
            (["Q5_K"; 2], FLOATS),
        ] {
            let start = || Loading::new(&file, &names, storage).unwrap();
            let rows = |weight: Weight, picked: &[usize; 6]| {
                values(&scope!({
                    escape!(torch::tensor(&picked.map(|it| it as i32), [6]).embedding(&weight))
                }))
            };
            let mut reordered = start().reordered(place);
            reordered.advance(&file, 1).unwrap();
            assert_eq!(
                rows(reordered.finish(&file).unwrap(), &[0, 1, 2, 3, 4, 5]),
                rows(start().finish(&file).unwrap(), &order),
                "{names:?}"
            );
        }
    });
    alone(|| {
        let refusal = |place: fn(usize) -> usize| {
            panic_of(|| Loading::new(&file, &["Q4_0"], FLOATS).unwrap().reordered(place))
        };
        assert_says(&refusal(|row| row / 2), &["row 0 is named twice"]);
        assert_says(&refusal(|row| row + 1), &["row 3", "not among 3"]);
    });
}

#[test]
fn blocks_take_their_own_size_and_go_through_a_checkpoint() {
    let (file, directory) = (Gguf::open(PARTS[0]).unwrap(), tempfile::tempdir().unwrap());
    let path = directory.path().join("layer.safetensors");
    alone(|| {
        for name in FORMATS[12..].iter().chain(&FORMATS[3..12]) {
            let Weight::Blocks(weight) =
                Loading::new(&file, &[name], FLOATS).unwrap().finish(&file).unwrap()
            else {
                panic!()
            };
            let format = weight.format().unwrap();
            let bytes: usize = weight
                .state_dict()
                .iter()
                .map(|(_, it)| it.shape().numel() * it.dtype().size())
                .sum();
            let extra = match *name {
                "Q3_K" | "Q4_K" | "Q5_K" => 4,
                "IQ4_XS" => 2,
                _ => 0,
            };
            assert_eq!(
                (format.to_string(), bytes),
                (name.to_string(), 3 * 512 / format.block_len() * (format.block_bytes() + extra))
            );

            Checkpoint::new(&nn::QuantizedLinear::new(weight.clone(), None)).save(&path).unwrap();
            let layer = nn::QuantizedLinear::new(Quantized::zeros(format, [3, 512]).unwrap(), None);
            Checkpoint::new(&layer).load(&path).unwrap();
            assert_eq!(values(&layer.weight.dequantize()), values(&weight.dequantize()));
        }
        // It has the planes of the last one, and other values.
        let other = nn::QuantizedEmbedding::new(
            Quantized::zeros(torch::BlockFormat::Q4_0, [3, 512]).unwrap(),
        );
        assert_says(
            &Checkpoint::new(&other).load(&path).unwrap_err().to_string(),
            &["weight.q4_0.codes", "weight.iq4_nl.codes"],
        );
    });
}

#[test]
fn quantising_a_file_peaks_near_its_result() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.safetensors");
    alone(|| {
        let source = torch::randn([4096, 1024]).to_dtype(DType::F16);
        torch::safetensors::save(&path, [("w", &source)]).unwrap();
        let expected = Quantized::new(&source, Quantization::Int4)
            .dequantize()
            .sum_dim(1, false)
            .to_vec::<f32>();
        drop(source);
        torch::reset_peak_memory_stats();

        let file = torch::safetensors::SafeTensors::open(&path).unwrap();
        let mut loading =
            Loading::new(&file, &["w"], Storage::Quantized(Quantization::Int4)).unwrap();
        assert_eq!([1, 5000].map(|bytes| loading.advance(&file, bytes).unwrap()), [2048, 3 * 2048]);
        let Weight::Blocks(weight) = loading.finish(&file).unwrap() else { panic!() };
        let stats = torch::memory_stats();
        assert!(stats.peak_active_bytes * 10 <= stats.active_bytes * 11, "{stats:?}");
        assert_eq!(weight.dequantize().sum_dim(1, false).to_vec::<f32>(), expected);
    });
}

#[test]
fn quantising_a_huge_matrix_needs_no_copy_of_it() {
    open(torch::DeviceOptions::default()).with(|| {
        let arena = |rows: usize| {
            torch::dry_run(|| {
                scope!({
                    Quantized::new(
                        &escape!(torch::rand([rows, 4096]).to_dtype(DType::F16)),
                        Quantization::Int4,
                    )
                })
            })
            .arena_bytes()
        };
        assert!(arena(16_384) < 16_384 * 4096 * 2 + (32 << 20));
    });
}

#[test]
fn a_damaged_file_is_refused_with_its_cause() {
    let whole = std::fs::read(PARTS[0]).unwrap();
    let refusal = |bytes: Vec<u8>| Gguf::from_bytes("m.gguf", bytes).unwrap_err().to_string();
    let with = |at: usize, new: &[u8]| [&whole[..at], new, &whole[at + new.len()..]].concat();
    // A tensor's type follows its name, its rank and its two sizes.
    let kind = whole.windows(4).position(|it| it == b"Q4_0").unwrap() + 4 + 4 + 16;
    assert_says(&refusal(whole.clone()), &["m.gguf", "has 2 parts, and 1 are here"]);
    assert_says(&refusal(with(kind, &[16])), &["\"Q4_0\" is stored as IQ2_XXS"]);
    assert_says(&refusal(with(kind - 16, &[31])), &["not whole blocks"]);
    assert_says(&refusal(with(4, &[0, 0, 0, 3])), &["big-endian"]);
    assert_says(&refusal(with(16, &[255; 8])), &["limit"]);
    assert_says(&refusal(b"<!doctype html>".into()), &["a web page"]);
    for length in (4..600).step_by(7).chain([whole.len() - 40]) {
        assert_says(&refusal(whole[..length].into()), &["truncated"]);
    }
    let file = Gguf::open(PARTS[0]).unwrap();
    assert_says(
        &Loading::new(&file, &["Q4_0", "Q4_1"], FLOATS).unwrap_err().to_string(),
        &["\"Q4_1\" has other rows"],
    );
}
