//! Safetensors files, indices of shards, and checkpoints.

#![no_main]

use torch::checkpoint::Checkpoint;
use torch::prelude::*;
use torch::safetensors::SafeTensors;
use torch_fuzz::{accepted, file};

fn exercise(file: &SafeTensors) {
    // A model that fits the file, so that a checkpoint gets past its names.
    let mut model = std::collections::BTreeMap::new();
    for name in file.names() {
        if let Some(tensor) = accepted(file.load(name)) {
            assert_eq!(file.shape(name), Some(&tensor.shape()[..]));
            assert_eq!(file.dtype(name), Some(tensor.dtype()));
            model.insert(name.to_owned(), Param::buffer(tensor));
        }
    }
    let (model, other) = (Named(model), nn::Linear::new(2, 2));
    accepted(Checkpoint::new(&model).load_from(file));
    accepted(Checkpoint::new(&model).optimizer(&optim::Sgd::new(&other, 0.1)).load_from(file));
    accepted(Checkpoint::new(&other).ignore_extra().load_from(file));
}

struct Named(std::collections::BTreeMap<String, Param>);

impl Module for Named {
    fn visit(&self, _: &str, visit: &mut dyn FnMut(&str, &Param)) {
        self.0.iter().for_each(|(name, param)| visit(name, param));
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Also with the header's length put right, since nearly any edit changes it.
    let json = bytes.get(8..).unwrap_or_default();
    let end = json.windows(2).position(|pair| pair == b"}}").map_or(0, |at| at + 2);
    let end = end + json[end..].iter().take_while(|&&byte| byte == b' ').count();
    for bytes in [bytes.to_vec(), [&(end as u64).to_le_bytes(), json].concat()] {
        accepted(SafeTensors::from_bytes("input", bytes)).inspect(exercise);
    }
    if bytes.starts_with(b"{") {
        accepted(SafeTensors::open(file("index.json", bytes))).inspect(exercise);
    }
});
