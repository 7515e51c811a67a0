//! Writes GGUF files. The fuzzer takes this file in too.

use serde_json::Value;
use torch::Tensor;

/// A file with this metadata, less the keys that are null.
pub(crate) fn write(metadata: &Value, tensors: &[(String, Tensor)]) -> Vec<u8> {
    fn text(text: &str) -> Vec<u8> {
        [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
    }
    /// The number of its type, and its bytes.
    fn typed(value: &Value) -> (u32, Vec<u8>) {
        match value {
            Value::Bool(truth) => (7, vec![u8::from(*truth)]),
            Value::String(own) => (8, text(own)),
            Value::Array(all) => {
                let start = [
                    &all.first().map_or(4, |it| typed(it).0).to_le_bytes()[..],
                    &(all.len() as u64).to_le_bytes(),
                ]
                .concat();
                (9, start.into_iter().chain(all.iter().flat_map(|it| typed(it).1)).collect())
            }
            _ if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
            _ => (11, value.as_i64().unwrap_or(0).to_le_bytes().into()),
        }
    }
    let keys: Vec<_> = metadata.as_object().unwrap().iter().filter(|it| !it.1.is_null()).collect();
    let (mut file, mut data) = (b"GGUF\x03\0\0\0".to_vec(), Vec::new());
    file.extend([tensors.len(), keys.len()].into_iter().flat_map(|it| (it as u64).to_le_bytes()));
    for (key, value) in keys {
        let (kind, bytes) = typed(value);
        file.extend([text(key), kind.to_le_bytes().into(), bytes].concat());
    }
    for (name, weight) in tensors {
        file.extend(text(name).into_iter().chain((weight.dim() as u32).to_le_bytes()));
        file.extend(weight.shape().iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        file.extend([0; 4].into_iter().chain((data.len() as u64).to_le_bytes()));
        data.extend(weight.to_vec().into_iter().flat_map(f32::to_le_bytes));
        data.resize(data.len().next_multiple_of(32), 0);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}
