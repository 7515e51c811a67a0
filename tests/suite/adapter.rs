//! The choice of adapter follows the environment, so each case runs in a process of its own.

use std::process::Command;

use torch::prelude::*;

use crate::support::assert_says;

/// Opens the default device and one more, and reports what a `try` scope gives.
#[test]
#[ignore = "the other tests here run it"]
fn child() {
    let outcome = try_scope!({ escape!(torch::scalar(1)) });
    assert_eq!(outcome.is_ok(), torch::Device::new().is_ok());
    match outcome {
        Ok(tensor) => println!("opened {}", tensor.device().name()),
        Err(error) => println!("{error}"),
    }
}

fn output_with(name: &str, value: &str) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command
        .args(["--ignored", "--exact", "--nocapture", "adapter::child"])
        .env(name, value)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn with_no_adapter_the_error_says_what_to_install() {
    assert_says(
        &output_with("WGPU_BACKEND", "webgpu"),
        &["no GPU adapter", "WGPU_BACKEND=webgpu", "install"],
    );
}

#[cfg(not(feature = "gles"))]
#[test]
fn asking_for_opengl_says_that_it_is_left_out() {
    assert_says(&output_with("WGPU_BACKEND", "gl"), &["leaves out", "`gles`"]);
}

#[test]
fn an_adapter_is_chosen_by_name_and_a_software_one_is_named_once() {
    let device = torch::Device::current().unwrap();
    let output = output_with("WGPU_ADAPTER_NAME", &device.name().to_uppercase());
    assert_says(&output, &[&format!("opened {}", device.name())]);
    assert_eq!(output.matches("software adapter").count(), usize::from(device.is_software()));
    assert_says(
        &output_with("WGPU_ADAPTER_NAME", "abacus"),
        &["WGPU_ADAPTER_NAME=abacus matches none", device.name()],
    );
}
