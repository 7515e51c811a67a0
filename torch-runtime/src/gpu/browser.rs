//! How news of the GPU reaches us in a browser: by itself, and only after the present task.

use std::cell::{Cell, RefCell};
use std::task::Waker;

use wasm_bindgen::prelude::*;

use super::Gpu;

#[wasm_bindgen]
extern "C" {
    // Both windows and workers have it.
    #[wasm_bindgen(js_name = setTimeout)]
    fn set_timeout(callback: &JsValue, millis: u32);
}

thread_local! {
    static WAITING: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
    static TIMER_IS_SET: Cell<bool> = const { Cell::new(false) };
}

/// Wakes `task` when a read arrives. It may be waiting for a job or an encoder, so a timer does too.
pub(crate) fn wake_soon(task: Waker) {
    WAITING.with_borrow_mut(|waiting| waiting.push(task));
    if !TIMER_IS_SET.replace(true) {
        let ring = || {
            TIMER_IS_SET.set(false);
            announce_arrival();
        };
        set_timeout(&Closure::once_into_js(ring), 1);
    }
}

pub(crate) fn announce_arrival() {
    WAITING.take().into_iter().for_each(Waker::wake);
}

impl Gpu {
    /// The answer comes too late for the caller, whose commands will be refused. So an error fails
    /// the device, and every later call and read gives it.
    pub(crate) fn caught(&self, scope: wgpu::ErrorScopeGuard) -> Option<wgpu::Error> {
        let (answer, fault) = (scope.pop(), self.fault.clone());
        wasm_bindgen_futures::spawn_local(async move {
            if let Some(error) = answer.await {
                let _ = fault.set(error.to_string());
            }
        });
        None
    }
}
