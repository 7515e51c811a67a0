//! A shader is refused as a bad kernel, or else it is taken again as its own reload.

#![no_main]

use torch::wgpu::naga;
use torch::{Error, Kernel};
use torch_fuzz::accepted;

libfuzzer_sys::fuzz_target!(|source: &str| {
    let outcome = Kernel::new("input", source);
    if let Err(Error::Kernel { reason, .. }) = &outcome {
        // Only the rewritten source reaches wgpu's parser, so this would be our doing.
        let parses = naga::front::wgsl::parse_str(source).is_ok();
        assert!(!(parses && reason.contains("parsing error")), "{reason}");
    }
    if let Some(kernel) = accepted(outcome) {
        kernel.reload(source).unwrap();
    }
});
