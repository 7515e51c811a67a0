//! Each tensor of a file that opens is loaded or refused, and has the shape that the file gave for it.

#![no_main]

use torch::gguf::Gguf;
use torch::weights::{Loading, Storage};
use torch_fuzz::accepted;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Also with more data after it, since nearly any edit of a size asks for some.
    for padding in [0, 1 << 15] {
        let Some(file) = accepted(Gguf::from_bytes("input", [bytes, &vec![1; padding]].concat()))
        else {
            continue;
        };
        for name in file.names().take(2) {
            assert_eq!(file.load(name).unwrap().shape(), file.shape(name).unwrap());
            if let Some(loading) =
                accepted(Loading::new(&file, &[name], Storage::Float(torch::DType::F32)))
            {
                assert_eq!(loading.finish(&file).unwrap().shape(), file.shape(name).unwrap());
            }
        }
    }
});
