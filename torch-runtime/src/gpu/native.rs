//! How news of the GPU reaches us outside a browser: at once, and only when we ask.

use std::sync::{OnceLock, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::Gpu;

/// Native wgpu reports nothing unless it is polled, and polling runs the engine's callbacks too. So
/// no thread of ours polls a shared device: this one only wakes tasks, which then poll on their own threads.
pub(crate) fn wake_soon(task: Waker) {
    const PAUSE: Duration = Duration::from_micros(100);
    static TASKS: OnceLock<mpsc::Sender<Waker>> = OnceLock::new();
    let tasks = TASKS.get_or_init(|| {
        let (sender, receiver) = mpsc::channel::<Waker>();
        // If no thread can start, the receiver is dropped and tasks are woken at once.
        let _ = std::thread::Builder::new().name("torch-scope-timer".to_owned()).spawn(move || {
            while let Ok(first) = receiver.recv() {
                std::thread::sleep(PAUSE);
                let due: Vec<_> = receiver.try_iter().chain([first]).collect();
                due.into_iter().for_each(Waker::wake);
            }
        });
        sender
    });
    if let Err(mpsc::SendError(task)) = tasks.send(task) {
        task.wake();
    }
}

/// Whoever waits for a read is about to be woken anyway.
pub(crate) fn announce_arrival() {}

impl Gpu {
    /// Ends an error scope, and gives what it caught.
    pub(crate) fn caught(&self, scope: wgpu::ErrorScopeGuard) -> Option<wgpu::Error> {
        // Native wgpu has the answer at once, and `block_on` would allocate.
        let mut answer = std::pin::pin!(scope.pop());
        match answer.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(error) => error,
            Poll::Pending => pollster::block_on(answer),
        }
    }
}
