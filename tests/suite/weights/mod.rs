//! Safetensors files, written here byte by byte from the format's specification.

mod changing;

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
        (b"PK\x03\x04 model/data.pkl".to_vec(), "PyTorch checkpoint"),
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

#[test]
fn each_loader_names_a_file_of_another_kind() {
    let read = |name: &str| std::fs::read(format!("tests/fixtures/files/{name}")).unwrap();
    let files = [
        (read("arrays.npz"), ".npz archive; unzip"),
        (read("pickled.pt"), "pickled PyTorch checkpoint"),
        (read("legacy.pt"), "pickled PyTorch checkpoint"),
        (b"\x08\x09\x12\x07pytorch\x1a\x052.1.0".to_vec(), "ONNX model"),
        (b"GGUF\x03\0\0\0\x23\x01\0\0\0\0\0\0".to_vec(), "GGUF model"),
        ("\u{feff}\n<!DOCTYPE html><title>Sign in</title>".into(), "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
    ];
    let as_weights = |bytes: &[u8]| load(file_of(bytes).path()).unwrap_err().to_string();
    let as_array = |bytes: &[u8]| torch::npy::from_bytes("x", bytes).unwrap_err().to_string();
    for (bytes, kind) in files {
        assert_says(&as_weights(&bytes), &[kind]);
        assert_says(&as_array(&bytes), &[kind]);
    }
    assert_says(&as_weights(&read("scalar.npy")), &["torch::npy"]);
    assert_says(&as_array(&read("version1.safetensors")), &["torch::safetensors"]);
}

#[test]
fn a_value_that_the_model_cannot_hold_is_refused_and_changes_nothing() {
    use torch::checkpoint::Checkpoint;
    use torch::{DType, Param};
    let cases = [
        ("F32", 1e5f32.to_le_bytes().to_vec(), DType::F16, Some("100000")),
        ("F32", 65_519f32.to_le_bytes().to_vec(), DType::F16, None),
        ("F32", f32::NEG_INFINITY.to_le_bytes().to_vec(), DType::F16, None),
        (
            "BF16",
            torch::bf16::from_f32(-65_536.0).to_le_bytes().to_vec(),
            DType::F16,
            Some("-65536"),
        ),
        ("F64", 1e300f64.to_le_bytes().to_vec(), DType::F32, Some("1e300")),
        ("I8", vec![0xff], DType::U32, Some("-1")),
        ("U32", vec![0xff; 4], DType::I32, Some("4294967295")),
    ];
    for (stored, bytes, dtype, misfit) in cases {
        let model = vec![Param::buffer(torch::zeros([1]).to_dtype(dtype))];
        let outcome =
            Checkpoint::new(&model).load(file_of(&encode(&[("0", stored, &[1], bytes)])).path());
        assert_eq!(model[0].tensor().any().item::<bool>(), misfit.is_none());
        misfit.into_iter().for_each(|value| {
            assert_says(&outcome.clone().unwrap_err().to_string(), &["\"0\"", value])
        });
    }
}

#[cfg(unix)]
#[test]
fn saving_over_a_private_file_keeps_it_private() {
    use std::os::unix::fs::PermissionsExt;
    let (file, x) = (file_of(&[]), torch::ones([1]));
    std::fs::set_permissions(file.path(), PermissionsExt::from_mode(0o600)).unwrap();
    let saves: [&dyn Fn() -> torch::Result<()>; 3] = [
        &|| torch::safetensors::save(file.path(), [("x", &x)]),
        &|| torch::npy::save(file.path(), &x),
        &|| x.device().save_tuning(file.path()),
    ];
    for save in saves {
        save().unwrap();
        assert_eq!(file.path().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

/// A chunk is 2²¹ elements, or half as many of 8 bytes.
#[test]
fn chunks_of_narrow_and_wide_elements_meet_end_to_end() {
    const COUNT: usize = (1 << 21) + 3;
    fn bytes<const N: usize>(of: impl Fn(u8) -> [u8; N]) -> Vec<u8> {
        let round: Vec<u8> = (0..251).flat_map(of).collect();
        round.repeat(COUNT.div_ceil(251))[..COUNT * N].to_vec()
    }
    let file = file_of(&encode(&[
        ("half", "F16", &[COUNT], bytes(|it| f16::from(it).to_le_bytes())),
        ("byte", "U8", &[COUNT], bytes(|it| [it])),
        ("double", "F64", &[COUNT], bytes(|it| f64::from(it).to_le_bytes())),
    ]));
    for (name, tensor) in load(file.path()).unwrap() {
        let values = tensor.to_dtype(DType::I32).to_vec::<i32>();
        assert!(
            values.len() == COUNT && (0..).zip(values).all(|(at, it)| it == at % 251),
            "{name}"
        );
    }
}

#[test]
fn a_double_past_the_range_of_f32_is_refused_and_an_infinity_is_kept() {
    let loaders: [fn(f64) -> torch::Result<torch::Tensor>; 2] = [
        |value| {
            let bytes = encode(&[("x", "F64", &[1], value.to_le_bytes().to_vec())]);
            SafeTensors::from_bytes("doubles", bytes)?.load("x")
        },
        |value| {
            let header = b"{'descr': '>f8', 'fortran_order': False, 'shape': (1,)}";
            let start = [&b"\x93NUMPY\x01\x00"[..], &[header.len() as u8, 0], header].concat();
            torch::npy::from_bytes("doubles", &[&start[..], &value.to_be_bytes()].concat())
        },
    ];
    for load in loaders {
        assert_says(&load(-1e300).unwrap_err().to_string(), &["doubles", "holds -1e300"]);
        for value in [f32::MAX, f32::NEG_INFINITY] {
            assert_eq!(load(value.into()).unwrap().to_vec::<f32>(), [value]);
        }
    }
}
