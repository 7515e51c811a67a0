//! What this thread is in the middle of: wgpu's callbacks, recording into an engine's encoder, a capture, or a line of text.

use std::cell::Cell;

use super::Gpu;

#[derive(Clone, Copy)]
struct State {
    callback_depth: usize,
    /// The device whose work goes into an engine's encoder. It is only compared.
    recording: *const Gpu,
    is_capturing: bool,
    is_formatting: bool,
    is_gathering: bool,
}

thread_local! {
    static STATE: Cell<State> =
        const { Cell::new(State { callback_depth: 0, recording: std::ptr::null(), is_capturing: false, is_formatting: false, is_gathering: false }) };
}

/// Puts the thread's state back when it is dropped.
pub(crate) struct Restore(State);

impl Drop for Restore {
    fn drop(&mut self) {
        STATE.set(self.0);
    }
}

/// How many of our runs, submits and polls this thread is inside. Those call loggers and the engine's
/// callbacks, which may open scopes of their own; so no lock is held over one, and a callback starts afresh.
#[inline]
pub(crate) fn callback_depth() -> usize {
    STATE.get().callback_depth
}

pub(super) fn with_callbacks<R>(f: impl FnOnce() -> R) -> R {
    let _outside = expect_callbacks();
    STATE.set(State { recording: std::ptr::null(), ..STATE.get() });
    f()
}

/// Until the result is dropped, code of the user's that is called, such as a logger, starts afresh.
pub(crate) fn expect_callbacks() -> Restore {
    let inside = State { callback_depth: callback_depth() + 1, is_capturing: false, ..STATE.get() };
    Restore(STATE.replace(inside))
}

/// Whether this thread is in a [`capture`](crate::capture), where nothing reaches the GPU.
#[inline]
pub(crate) fn is_capturing() -> bool {
    STATE.get().is_capturing
}

/// Whether this thread is turning a tensor into text, so that anything printed now would break into a line.
pub(crate) fn is_formatting() -> bool {
    STATE.get().is_formatting
}

pub(crate) fn start_formatting() -> Restore {
    Restore(STATE.replace(State { is_formatting: true, ..STATE.get() }))
}

/// Whether this thread has the lock on a device's gathered runs.
pub(super) fn is_gathering() -> bool {
    STATE.get().is_gathering
}

pub(super) fn start_gathering() -> Restore {
    Restore(STATE.replace(State { is_gathering: true, ..STATE.get() }))
}

pub(crate) fn start_capturing() -> Restore {
    Restore(STATE.replace(State { is_capturing: true, ..STATE.get() }))
}

impl Gpu {
    /// Whether this thread's work goes into an engine's encoder. Then nothing waits for the GPU.
    pub(crate) fn is_recording(&self) -> bool {
        std::ptr::eq(STATE.get().recording, self)
    }

    pub(crate) fn set_recording(&self, on: bool) -> Restore {
        let recording = if on { self } else { std::ptr::null() };
        Restore(STATE.replace(State { recording, ..STATE.get() }))
    }
}
