//! The choice of adapter follows the environment, so each case runs in a process of its own.

use std::cell::Cell;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Mutex, OnceLock, mpsc};
use std::time::Duration;

use torch::prelude::*;
use torch::{Device, DeviceOptions};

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

/// What the suite's logger does at every message, wgpu's too.
pub(crate) static ON_ANY_LOG: OnceLock<fn(&log::Record)> = OnceLock::new();

/// Runs `test` in a process that has opened no device yet, and has `hook` in its logger. A deadlock fails it.
pub(crate) fn with_logger(hook: fn(&log::Record), test: fn()) {
    if std::env::var_os("ALONE_IN_PROCESS").is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.args(["--exact", &name]).env("ALONE_IN_PROCESS", "1").output().unwrap();
        return assert_says(&String::from_utf8_lossy(&output.stdout), &["1 passed"]);
    }
    ON_ANY_LOG.set(hook).unwrap();
    let (done, end) = mpsc::channel();
    let thread = std::thread::spawn(move || (test(), done.send(())));
    end.recv_timeout(Duration::from_secs(300)).unwrap();
    thread.join().unwrap().1.unwrap();
}

#[test]
fn a_logger_can_open_a_device_at_any_message_of_an_opening() {
    static OPENED: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static IS_BUSY: Cell<bool> = const { Cell::new(false) });
    let hook = |record: &log::Record| {
        if record.level() <= log::Level::Debug && !IS_BUSY.replace(true) {
            Device::current().and(Device::new()).unwrap();
            OPENED.fetch_add(1, SeqCst);
            IS_BUSY.set(false);
        }
    };
    with_logger(hook, || {
        let device = Device::current().unwrap();
        IS_BUSY.set(true);
        assert!(OPENED.load(SeqCst) > 0);
        assert_eq!(Device::current().unwrap(), device);
        assert_eq!(torch::arange(4).sum().item::<i32>(), 6);
    });
}

#[test]
fn a_logger_that_would_open_devices_without_end_gets_an_error() {
    static REFUSAL: OnceLock<String> = OnceLock::new();
    let hook = |_: &log::Record| {
        if REFUSAL.get().is_none()
            && let Err(error) = Device::current()
        {
            REFUSAL.get_or_init(|| error.to_string());
        }
    };
    with_logger(hook, || {
        Device::new().unwrap();
        assert_says(REFUSAL.get().unwrap(), &["a logger asks for a device"]);
    });
}

#[test]
fn threads_take_turns_to_open_devices_even_as_futures() {
    /// The thread of each message that wgpu logs as it looks for an adapter or opens it.
    static THREADS: Mutex<Vec<std::thread::ThreadId>> = Mutex::new(Vec::new());
    let hook = |record: &log::Record| {
        if record.target().starts_with("wgpu") {
            THREADS.lock().unwrap().push(std::thread::current().id());
            // It gives the other threads every chance to come between.
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    with_logger(hook, || {
        let start = Barrier::new(3);
        let open = || (start.wait(), pollster::block_on(Device::open(DeviceOptions::default()))).1;
        let _devices = std::thread::scope(|threads| {
            [(); 3].map(|()| threads.spawn(open)).map(|it| it.join().unwrap().unwrap())
        });
        let mut turns = THREADS.lock().unwrap().clone();
        turns.dedup();
        assert_eq!(turns.len(), 3);
    });
}
