//! Whatever a tuning file says, a product stays right, and what is saved next loads.

#![no_main]

use std::sync::LazyLock;

use torch::Device;
use torch_fuzz::{accepted, file};

fn product() -> f32 {
    torch::ones([24, 32]).matmul(torch::ones([32, 24])).sum().item()
}

/// A real file for this adapter. The input is tried alone, and in place of its last line.
static TUNED: LazyLock<String> = LazyLock::new(|| {
    let (device, path) = (Device::current().unwrap(), file("real.tuning", []));
    device.tune(product).and_then(|()| device.save_tuning(&path)).unwrap();
    std::fs::read_to_string(path).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let start = TUNED.strip_suffix("end\n").unwrap().trim_end();
    for contents in [bytes.to_vec(), [start.as_bytes(), bytes, b"\nend"].concat()] {
        let device = Device::current().unwrap();
        let path = file("input.tuning", contents);
        if accepted(device.load_tuning(&path)).is_some_and(|count| count > 0) {
            assert_eq!(product(), 24.0 * 24.0 * 32.0);
            device.save_tuning(&path).unwrap();
            // Choices add up, so now and then they are left behind with their device.
            if device.load_tuning(&path).unwrap() > 200 {
                Device::new().unwrap().set_default();
            }
        }
    }
});
