//! Where a workload's time goes: each kernel in order, and each variant that tuning tries.

use crate::workload::{Prepared, median};

/// Prints the kernels of one call, each with its median time.
pub(crate) fn list(prepared: &mut Prepared) {
    const CALLS: usize = 7;
    let mut profile = || torch::profiler::profile(|| drop((prepared.call)())).1.kernels;
    let calls: Vec<_> = (0..CALLS).map(|_| profile()).collect();
    for (at, kernel) in calls[0].iter().enumerate() {
        let times = calls.iter().map(|call| call[at].gpu_time().unwrap_or_default());
        let micros = median(&mut times.map(|time| time.as_secs_f64() * 1e6).collect::<Vec<_>>());
        let [flops, bytes] = [kernel.flops, kernel.bytes].map(|all| all as f64 / micros / 1e6);
        eprintln!(
            "{at:>5} {micros:>8.1} us {flops:>6.1} TFLOP/s {bytes:>5.2} TB/s  {}",
            kernel.name
        );
    }
}

/// Prints the time of each variant that `Device::tune` tries from now on.
pub(crate) fn show_trials() {
    struct Trials;

    impl log::Log for Trials {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target() == "torch::tuning"
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                eprintln!("  {}", record.args());
            }
        }

        fn flush(&self) {}
    }

    log::set_logger(&Trials).expect("there is no other logger");
    log::set_max_level(log::LevelFilter::Debug);
}
