//! Says what this machine's GPU offers, and checks that its driver computes rightly.
//!
//! `WGPU_BACKEND` and `WGPU_ADAPTER_NAME` choose another adapter. The exit code is 1 if a kernel gives
//! wrong values even without its fast paths.

use std::process::ExitCode;
use std::time::Instant;

use torch::Device;

fn main() -> ExitCode {
    match examine() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn examine() -> torch::Result<bool> {
    let device = Device::new()?;
    let (info, limits) = (device.wgpu_device().adapter_info(), device.wgpu_device().limits());
    let fast_paths = || device.fast_paths().iter().map(ToString::to_string).collect::<Vec<_>>();
    for (label, value) in [
        ("Adapter", format!("{} ({:?})", info.name, info.device_type)),
        ("Backend", format!("{:?}", info.backend)),
        ("Driver", format!("{} {}", info.driver, info.driver_info)),
        ("Shader compiler", device.shader_compiler().to_string()),
        ("Largest buffer", format!("{} MB", limits.max_buffer_size >> 20)),
        ("Largest binding", format!("{} MB", limits.max_storage_buffer_binding_size >> 20)),
        ("Storage bindings", limits.max_storage_buffers_per_shader_stage.to_string()),
        ("Workgroup memory", format!("{} KB", limits.max_compute_workgroup_storage_size >> 10)),
        ("Subgroup size", format!("{} to {}", info.subgroup_min_size, info.subgroup_max_size)),
        ("Fast paths", fast_paths().join(", ")),
    ] {
        println!("{label:<18}{value}");
    }

    let start = Instant::now();
    let report = device.self_test()?;
    println!("\n{report}\n");
    if !report.turned_off().is_empty() {
        println!("{:<18}{}", "Fast paths now", fast_paths().join(", "));
    }
    let verdict = if report.passed() { "passed" } else { "FAILED" };
    println!("The self-test {verdict}, in {:.1} s.", start.elapsed().as_secs_f64());
    Ok(report.passed())
}
