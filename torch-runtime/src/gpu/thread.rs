//! What this thread is in the middle of: wgpu's callbacks, or recording into a host's encoder.

use std::cell::Cell;

use super::Gpu;

#[derive(Clone, Copy)]
struct State {
    callback_depth: usize,
    /// The device whose work goes into a host's encoder. It is only compared.
    recording: *const Gpu,
}

thread_local! {
    static STATE: Cell<State> =
        const { Cell::new(State { callback_depth: 0, recording: std::ptr::null() }) };
}

/// Puts the thread's state back when it is dropped.
pub(crate) struct Restore(State);

impl Drop for Restore {
    fn drop(&mut self) {
        STATE.set(self.0);
    }
}

/// How many of our submits and polls this thread is inside. Each runs the host's callbacks, which
/// may open scopes of their own; so no lock is held over one, and a callback starts afresh.
#[inline]
pub(crate) fn callback_depth() -> usize {
    STATE.get().callback_depth
}

pub(super) fn with_callbacks<R>(f: impl FnOnce() -> R) -> R {
    let inside = State { callback_depth: callback_depth() + 1, recording: std::ptr::null() };
    let _outside = Restore(STATE.replace(inside));
    f()
}

impl Gpu {
    /// Whether this thread's work goes into a host's encoder. Then nothing waits for the GPU.
    pub(crate) fn is_recording(&self) -> bool {
        std::ptr::eq(STATE.get().recording, self)
    }

    pub(crate) fn set_recording(&self, on: bool) -> Restore {
        let recording = if on { self } else { std::ptr::null() };
        Restore(STATE.replace(State { recording, ..STATE.get() }))
    }
}
