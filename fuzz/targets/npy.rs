//! An array that loads can be saved, and then loads as the same.

#![no_main]

use torch_fuzz::{accepted, file};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Also with the header's length put right, since nearly any edit changes it.
    let line = bytes.iter().skip(10).position(|&byte| byte == b'\n');
    let mended = line.map(|end| {
        [b"\x93NUMPY\x01\x00", &(end as u16 + 1).to_le_bytes()[..], &bytes[10..]].concat()
    });
    for bytes in [bytes].into_iter().chain(mended.as_deref()) {
        let Some(tensor) = accepted(torch::npy::from_bytes("input", bytes)) else { continue };
        let path = file("again.npy", []);
        torch::npy::save(&path, &tensor).unwrap();
        // `load` would wait for the clock to pass a file that is this new.
        let again = torch::npy::from_bytes(&path, &std::fs::read(&path).unwrap()).unwrap();
        assert_eq!((again.shape(), again.dtype()), (tensor.shape(), tensor.dtype()));
        assert_eq!(again.to_string(), tensor.to_string());
    }
});
