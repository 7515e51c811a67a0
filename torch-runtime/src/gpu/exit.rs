//! Lets a software adapter finish before the process ends.
//!
//! Such an adapter compiles and runs kernels on threads of this process, and crashes if its
//! libraries are torn down under them. The default device is never dropped, so nothing else waits.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Gpu, IN_BROWSER};

/// A thread that ends waits no longer than this, so that a kernel that hangs cannot hang the exit.
const PATIENCE: Duration = Duration::from_secs(30);

struct Unfinished(Vec<Weak<Gpu>>);

thread_local! {
    static UNFINISHED: RefCell<Unfinished> = const { RefCell::new(Unfinished(Vec::new())) };
}

/// Makes this thread wait for `gpu` as it ends. Windows ends threads under its loader's lock, where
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
            if gpu.check_for_loss().is_ok() {
                let _ = gpu
                    .poll(wgpu::PollType::Wait { submission_index: None, timeout: Some(PATIENCE) });
            }
        }
    }
}
