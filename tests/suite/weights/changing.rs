//! Files that change while they are open, and frames that are dropped while a weight loads.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use torch::checkpoint::Checkpoint;
use torch::gguf::Gguf;
use torch::prelude::*;
use torch::safetensors::{SafeTensors, save};
use torch::weights::{Loading, Storage, Weight, WeightFile};

use super::{encode, file_of};
use crate::support::{alone, assert_says};

const FLOATS: Storage = Storage::Float(DType::F32);
const ROWS: usize = 64;

fn safetensors(value: f32) -> Vec<u8> {
    encode(&[("weight", "F32", &[ROWS, 32], value.to_le_bytes().repeat(ROWS * 32))])
}

/// The same tensor, after a text that is longer than one read of a header.
fn gguf(value: f32) -> Vec<u8> {
    let long = |it: u64| it.to_le_bytes().to_vec();
    let short = |it: u32| it.to_le_bytes().to_vec();
    let text = |it: &str| [long(it.len() as u64), it.into()].concat();
    let start = [b"GGUF".to_vec(), short(3), long(1), long(1)];
    let metadata = [text("notes"), short(8), text(&"0123456789".repeat(60_000))];
    let tensor = [text("weight"), short(2), long(32), long(ROWS as u64), short(0), long(0)];
    let mut bytes = [start.concat(), metadata.concat(), tensor.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    [bytes, value.to_le_bytes().repeat(ROWS * 32)].concat()
}

/// Cuts a file short, writes it anew at its old length, and changes only its last number.
const CHANGES: [fn(&Path, &[u8]); 3] = [
    |path, _| File::options().write(true).open(path).unwrap().set_len(16).unwrap(),
    |path, new| fs::write(path, new).unwrap(),
    |path, _| {
        let mut file = File::options().write(true).open(path).unwrap();
        file.seek(SeekFrom::End(-4)).unwrap();
        file.write_all(&2f32.to_le_bytes()).unwrap();
    },
];

fn assert_changes_are_errors<F: WeightFile>(
    bytes: fn(f32) -> Vec<u8>,
    open: fn(&Path) -> torch::Result<F>,
    load: fn(&F, &str) -> torch::Result<Tensor>,
) {
    for change in CHANGES {
        let path = file_of(&bytes(1.0)).into_temp_path();
        let file = open(&path).unwrap();
        change(&path, &bytes(2.0));
        let says = [&*path.display().to_string(), "has changed"];
        assert_says(&load(&file, "weight").unwrap_err().to_string(), &says);

        fs::write(&path, bytes(1.0)).unwrap();
        let file = open(&path).unwrap();
        assert_eq!(load(&file, "weight").unwrap().to_vec::<f32>(), [1.0; ROWS * 32]);
        let mut loading = Loading::new(&file, &["weight"], FLOATS).unwrap();
        loading.advance(&file, 1).unwrap();
        change(&path, &bytes(2.0));
        assert_says(&loading.advance(&file, 1).unwrap_err().to_string(), &says);
        fs::write(&path, bytes(2.0)).unwrap();
        assert_says(&loading.finish(&open(&path).unwrap()).unwrap_err().to_string(), &says);
    }
    assert_eq!(torch::memory_stats().active_bytes, 0);
}

#[test]
fn a_file_that_is_written_to_while_it_loads_is_an_error() {
    alone(|| {
        assert_changes_are_errors(safetensors, |path| SafeTensors::open(path), SafeTensors::load);
        assert_changes_are_errors(gguf, |path| Gguf::open(path), Gguf::load);
    });
}

#[test]
fn a_model_keeps_its_weights_if_its_checkpoint_is_written_to() {
    let (model, path) =
        (nn::Linear::new(32, ROWS).no_bias(), file_of(&safetensors(1.0)).into_temp_path());
    let (before, file) = (model.weight.tensor().to_vec::<f32>(), SafeTensors::open(&path).unwrap());
    fs::write(&path, []).unwrap();
    assert_says(
        &Checkpoint::new(&model).load_from(&file).unwrap_err().to_string(),
        &["has changed"],
    );
    assert_eq!(model.weight.tensor().to_vec::<f32>(), before);
}

#[test]
fn a_file_that_is_replaced_whole_goes_on_giving_its_old_tensors() {
    let path = file_of(&safetensors(1.0)).into_temp_path();
    let file = SafeTensors::open(&path).unwrap();
    save(&path, [("weight", &torch::zeros([3]))]).unwrap();
    assert_eq!(file.load("weight").unwrap().to_vec::<f32>(), [1.0; ROWS * 32]);
}

#[test]
fn rows_in_a_dropped_frame_are_never_left_as_zeros() {
    alone(|| {
        let device = torch::Device::current().unwrap();
        let file = SafeTensors::from_bytes("weights", safetensors(1.0)).unwrap();
        for dropped in [0, 2, 3] {
            let mut loading = Loading::new(&file, &["weight"], FLOATS).unwrap();
            for frame in 0..4 {
                let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
                device.record(&mut encoder, || loading.advance(&file, ROWS * 32)).unwrap();
                if frame != dropped {
                    device.wgpu_queue().submit([encoder.finish()]);
                }
            }
            let Weight::Float(weight) = loading.finish(&file).unwrap() else {
                panic!("it has floats")
            };
            assert_eq!(weight.to_vec::<f32>(), [1.0; ROWS * 32]);
        }
    });
}

#[test]
fn rows_in_a_dry_run_or_a_cancelled_job_are_loaded_again() {
    alone(|| {
        let file = SafeTensors::from_bytes("weights", safetensors(1.0)).unwrap();
        let mut loading = Loading::new(&file, &["weight"], FLOATS).unwrap();
        torch::dry_run(|| loading.advance(&file, ROWS * 32)).result.unwrap();
        loading.advance(&file, ROWS * 32).unwrap();
        drop(torch::job(|| loading.advance(&file, ROWS * 32).unwrap()));
        let Weight::Float(weight) = loading.finish(&file).unwrap() else { panic!("it has floats") };
        assert_eq!(weight.to_vec::<f32>(), [1.0; ROWS * 32]);
    });
}
