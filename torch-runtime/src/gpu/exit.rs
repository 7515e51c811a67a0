//! Stops a driver's threads before the process ends, since they crash if it is torn down under them.
//!
//! A software adapter compiles and runs kernels on such threads, so we wait for its work. NVIDIA's
//! driver on Linux has three for each device, which end only when that is destroyed.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::{Gpu, IN_BROWSER, NVIDIA, spare, thread};

/// A thread that ends waits no longer than this, so that a kernel that hangs cannot hang the exit.
const PATIENCE: Duration = Duration::from_secs(30);

struct Unfinished(Vec<Weak<Gpu>>);

thread_local! {
    static UNFINISHED: RefCell<Unfinished> = const { RefCell::new(Unfinished(Vec::new())) };
}

/// Makes this thread submit what `gpu` has gathered as it ends, and wait for a software adapter. Windows ends threads under its loader's lock, where
/// waiting for other threads deadlocks, and it stops them before it unloads their libraries.
pub(super) fn finish_before_exit(gpu: &Arc<Gpu>) {
    if cfg!(windows) || IN_BROWSER {
        return;
    }
    let _ = UNFINISHED.try_with(|unfinished| {
        let gpus = &mut unfinished.borrow_mut().0;
        gpus.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(gpu));
        gpus.push(Arc::downgrade(gpu));
    });
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        for gpu in self.0.iter().filter_map(Weak::upgrade) {
            let _ = catch_unwind(AssertUnwindSafe(|| gpu.send_gathered()));
            if gpu.is_software() {
                gpu.let_driver_finish();
            }
        }
    }
}

impl Gpu {
    /// Waits for what was submitted. A device that has failed is still at work, unless wgpu has lost it.
    pub(super) fn let_driver_finish(&self) {
        if !IN_BROWSER && self.is_alive() {
            let wait = wgpu::PollType::Wait { submission_index: None, timeout: Some(PATIENCE) };
            let poll = || thread::with_callbacks(|| self.device.poll(wait));
            let _ = catch_unwind(AssertUnwindSafe(poll));
        }
    }
}

/// On NVIDIA's driver, has `release` let go of devices as the process ends, and then destroys them.
/// The driver has registered its own teardown by now, so that comes later.
pub(crate) fn destroy_at_exit(gpu: &Gpu, release: fn()) {
    static RELEASE: OnceLock<fn()> = OnceLock::new();
    extern "C" fn destroy() {
        // This thread's thread-locals are gone by now. And the driver may deadlock, if another
        // thread is still at work.
        let (finished, end) = std::sync::mpsc::channel::<()>();
        let _ = std::thread::Builder::new().spawn(move || {
            RELEASE.get().inspect(|release| release());
            spare::destroy_all();
            drop(finished);
        });
        let _ = end.recv_timeout(PATIENCE);
    }
    if gpu.info.vendor == NVIDIA && RELEASE.set(release).is_ok() {
        at_exit(destroy);
    }
}

#[cfg(target_os = "linux")]
fn at_exit(handler: extern "C" fn()) {
    // SAFETY: this is the C library's signature. wgpu cannot stop a device's threads in any other
    // way than by being dropped, and Rust drops no static.
    #[allow(unsafe_code)]
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    atexit(handler);
}

#[cfg(not(target_os = "linux"))]
fn at_exit(_: extern "C" fn()) {}
