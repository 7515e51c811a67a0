//! Safetensors files, written here byte by byte from the format's specification.

use std::io::Write;

use tempfile::NamedTempFile;
use torch::safetensors::{SafeTensors, load};
use torch::{DType, bf16, f16};

use crate::support::{alone, assert_says};

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// The header is not padded, so the data lies at any alignment.
fn encode(tensors: &[(&str, &str, &[usize], Vec<u8>)]) -> Vec<u8> {
    let (mut header, mut data) = (serde_json::Map::new(), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(
            (*name).to_owned(),
            serde_json::json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets }),
        );
        data.extend_from_slice(bytes);
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

#[test]
fn every_common_dtype_loads() {
    let values = [1.5f32, -2.0, 0.25];
    let file = file_of(&encode(&[
        ("mask", "BOOL", &[3], vec![1, 0, 1]),
        (
            "half",
            "F16",
            &[3],
            values.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
        ),
        ("single", "F32", &[3, 1], values.iter().flat_map(|x| x.to_le_bytes()).collect()),
        (
            "brain",
            "BF16",
            &[3],
            values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect(),
        ),
        ("steps", "I64", &[], (-7i64).to_le_bytes().to_vec()),
        ("empty", "F32", &[0, 4], vec![]),
    ]));
    let tensors = load(file.path()).unwrap();
    for (name, dtype) in [("half", DType::F16), ("single", DType::F32), ("brain", DType::F32)] {
        assert_eq!(
            (tensors[name].dtype(), tensors[name].to_vec::<f32>()),
            (dtype, values.to_vec())
        );
    }
    assert_eq!(
        (tensors["mask"].to_vec::<bool>(), tensors["steps"].item::<i64>()),
        (vec![true, false, true], -7)
    );
    assert_eq!(
        (tensors["single"].shape(), tensors["empty"].shape()),
        ([3, 1].into(), [0, 4].into())
    );
}

#[test]
fn a_tensor_of_many_chunks_arrives_whole() {
    let count = 7_000_001;
    let value = |at: usize| (at % 251) as f32;
    let brain = (0..count).flat_map(|at| bf16::from_f32(value(at)).to_le_bytes()).collect();
    let single = (0..count).flat_map(|at| value(at).to_le_bytes()).collect();
    let file = file_of(&encode(&[
        ("brain", "BF16", &[count], brain),
        ("single", "F32", &[count], single),
    ]));
    alone(|| {
        for tensor in load(file.path()).unwrap().values() {
            assert!(tensor.to_vec::<f32>().into_iter().eq((0..count).map(value)));
        }
    });
}

#[test]
fn a_bad_file_gets_an_error_that_names_it_and_the_cause() {
    let good = encode(&[("x", "F32", &[2], vec![0; 8])]);
    let cases: [(Vec<u8>, &str); 10] = [
        (vec![], "empty"),
        (good[..good.len() - 1].to_vec(), "truncated"),
        (good[..20].to_vec(), "truncated"),
        ([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
        (b"PK\x03\x04 and a pickle".to_vec(), "PyTorch checkpoint"),
        (encode(&[("x", "F32", &[1 << 40, 1 << 40], vec![0; 8])]), "not a safetensors file"),
        (
            encode(&[("a", "F32", &[1], vec![0; 4]), ("x", "F8_E5M2", &[2], vec![0; 2])]),
            "\"x\" is stored as F8_E5M2",
        ),
        (encode(&[("x", "I64", &[1], i64::MAX.to_le_bytes().to_vec())]), "does not fit in 32 bits"),
        (encode(&[("x", "U8", &[1; 9], vec![0])]), "9 dimensions"),
    ];
    alone(|| {
        for (bytes, cause) in cases {
            let file = file_of(&bytes);
            assert_says(
                &load(file.path()).unwrap_err().to_string(),
                &[&file.path().display().to_string(), cause],
            );
            assert_eq!(torch::memory_stats().active_bytes, 0);
        }
        let file = file_of(&good);
        assert_says(
            &SafeTensors::open(file.path()).unwrap().load("y").unwrap_err().to_string(),
            &["\"y\" is not in the file"],
        );
        assert_says(
            &load("no/such.safetensors").unwrap_err().to_string(),
            &["no/such.safetensors"],
        );
    });
}
