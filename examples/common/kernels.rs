//! Where a call's GPU time goes.

/// Prints the kernels of one call in order, each with its median time.
pub(crate) fn list(mut call: impl FnMut()) {
    const CALLS: usize = 7;
    let calls: Vec<_> = (0..CALLS).map(|_| torch::profiler::profile(&mut call).1.kernels).collect();
    for (at, kernel) in calls[0].iter().enumerate() {
        let mut times: Vec<_> = calls.iter().map(|call| call[at].gpu_time()).collect();
        times.sort();
        let micros = times[CALLS / 2].unwrap_or_default().as_secs_f64() * 1e6;
        let [flops, bytes] = [kernel.flops, kernel.bytes].map(|all| all as f64 / micros / 1e6);
        eprintln!(
            "{at:>5} {micros:>8.1} us {flops:>6.1} TFLOP/s {bytes:>5.2} TB/s  {}  {}",
            kernel.name,
            kernel.label.as_deref().unwrap_or_default()
        );
    }
}
