//! Drivers that refuse kernels, or compile them wrongly.

use torch::prelude::*;
use torch::{CheckOutcome, Device, DeviceOptions, FastPath, SelfTest};

use super::{Fault, assert_failed, on_faulty_driver, on_own_and_shared, shared};
use crate::backends::NOTICES;
use crate::support::assert_says;

/// SPIR-V's opcodes.
const COPY: u32 = 83;
const FLOAT_SUBTRACT: u32 = 131;
const FLOAT_ADD: u32 = 129;
const NOT: u32 = 200;
const SUBGROUP_SHUFFLE: u32 = 345;
const SUBGROUP_SHUFFLE_XOR: u32 = 346;

fn fast() -> DeviceOptions {
    DeviceOptions::default().portable(false).fusion(true)
}

fn sum() -> torch::Result<i32> {
    try_scope!({ escape!(torch::arange(1000).sum()) })?.try_item()
}

fn outcome<'a>(report: &'a SelfTest, name: &str) -> &'a CheckOutcome {
    &report.checks.iter().find(|check| check.name == name).unwrap().outcome
}

#[test]
fn a_refused_pipeline_is_an_error_that_says_so() {
    on_faulty_driver(|| {
        on_own_and_shared(DeviceOptions::default().portable(true), |_| {
            let _refuse = Fault::new("refuse", &[0]);
            assert_failed(sum(), "a kernel did not compile");
        });
    });
}

/// On Vulkan, wgpu gives up a device whose driver refuses a pipeline.
#[test]
fn after_a_fast_path_has_cost_a_device_the_next_one_goes_without_it() {
    on_faulty_driver(|| {
        let _refuse = Fault::new("refuse", &[SUBGROUP_SHUFFLE_XOR]);
        let first = shared(torch::wgpu::Features::all(), fast());
        assert!(first.fast_paths().contains(&FastPath::Subgroups));
        assert_failed(first.with(sum), "a kernel did not compile");
        on_own_and_shared(fast(), |next| {
            assert_eq!(sum().unwrap(), 499_500);
            assert!(!next.fast_paths().contains(&FastPath::Subgroups));
        });
    });
}

#[test]
fn the_self_test_turns_off_the_one_path_that_is_miscompiled() {
    on_faulty_driver(|| {
        let _wrong = Fault::new("miscompile", &[SUBGROUP_SHUFFLE_XOR, SUBGROUP_SHUFFLE]);
        let device = Device::with_options(fast()).unwrap();
        assert_ne!(device.with(sum).unwrap(), 499_500);
        let report = device.self_test().unwrap();
        assert!(report.passed(), "{report}");
        assert_eq!(report.turned_off()[..1], [FastPath::Subgroups], "{report}");
        assert_says(&NOTICES.lock().unwrap().concat(), &["goes without subgroups"]);
        assert_eq!(device.with(sum).unwrap(), 499_500);
    });
}

/// As FXC did with another instruction of that kernel.
#[test]
fn the_self_test_finds_a_transpose_that_is_half_wrong() {
    on_faulty_driver(|| {
        let _wrong = Fault::new("miscompile", &[NOT, COPY]);
        let device = shared(torch::wgpu::Features::all(), fast());
        let is_right = || {
            let x = torch::arange(1 << 16).reshape([256, 256]);
            let turned = scope!(<x> { escape!(x.t() + 1) }).to_vec::<i32>();
            turned.into_iter().eq((0..1 << 16).map(|at| at % 256 * 256 + at / 256 + 1))
        };
        assert!(!device.with(is_right));
        let report = device.self_test().unwrap();
        let CheckOutcome::Mended { fault, turned_off, .. } = outcome(&report, "transpose") else {
            panic!("{report}");
        };
        assert_eq!(turned_off, &[FastPath::TiledTransposes]);
        assert_says(fault, &["of 65536 values were wrong"]);
        assert_says(&report.to_string(), &["ok without tiled transposes"]);
        assert!(device.with(is_right));
    });
}

#[test]
fn a_fault_that_no_twin_mends_fails_the_self_test_and_turns_nothing_off() {
    on_faulty_driver(|| {
        let _wrong = Fault::new("miscompile", &[FLOAT_ADD, FLOAT_SUBTRACT]);
        let device =
            Device::with_options(DeviceOptions::default().portable(true).fusion(false)).unwrap();
        let (before, report) = (device.fast_paths(), device.self_test().unwrap());
        assert!(!report.passed());
        assert!(matches!(outcome(&report, "elementwise"), CheckOutcome::Failed { .. }), "{report}");
        assert_eq!(outcome(&report, "integers"), &CheckOutcome::Passed);
        assert_eq!(device.fast_paths(), before);
    });
}
