//! What a capture's function sees in place of each parameter's state, so that capturing changes no parameter.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{Param, State};
use crate::memory::Block;
use crate::replay::CapturedRuns;
use crate::scope::{Call, Value};
use crate::tensor::Tensor;

/// The state that stands in for a parameter's, with the registers that its value and its gradient began in.
pub(crate) struct Shadow {
    pub(crate) state: Rc<RefCell<State>>,
    pub(crate) value: usize,
    pub(crate) grad: Option<usize>,
}

struct InProgress {
    runs: Rc<RefCell<CapturedRuns>>,
    shadows: FxHashMap<Param, Shadow>,
}

thread_local! {
    static IN_PROGRESS: RefCell<Option<InProgress>> = const { RefCell::new(None) };
}

/// Collects this thread's shadows for as long as it lives. It holds the collection that it has interrupted, if any.
pub(crate) struct Shadows(Option<InProgress>);

impl Shadows {
    /// New shadows get their registers from `runs`.
    pub(crate) fn start(runs: Rc<RefCell<CapturedRuns>>) -> Self {
        Self(IN_PROGRESS.replace(Some(InProgress { runs, shadows: FxHashMap::default() })))
    }

    /// Each parameter that was used, with its shadow.
    pub(crate) fn finish(self) -> Vec<(Param, Shadow)> {
        IN_PROGRESS.take().into_iter().flat_map(|it| it.shadows).collect()
    }
}

impl Drop for Shadows {
    fn drop(&mut self) {
        IN_PROGRESS.set(self.0.take());
    }
}

/// A tensor like `tensor` that has no contents, and its register.
#[track_caller]
pub(crate) fn stand_in(tensor: &Tensor, runs: &RefCell<CapturedRuns>) -> (Tensor, usize) {
    let (_call, device) = (Call::enter("capture"), tensor.device());
    let block = Block::stand_in(&device.executor().memory);
    let register = runs.borrow_mut().register(&block);
    (Tensor::of(Value::ready(device, tensor.shape(), tensor.dtype(), Ok(block))), register)
}

/// The state that stands in for a parameter's in this thread's capture.
pub(super) fn shadow_of(param: Param) -> Rc<RefCell<State>> {
    IN_PROGRESS.with_borrow_mut(|capture| {
        let InProgress { runs, shadows } = capture.as_mut().expect("this thread is capturing");
        let shadow = shadows.entry(param).or_insert_with_key(|param| {
            let mut real = param.0.lock();
            let (tensor, value) = stand_in(&real.value, runs);
            let (grad_tensor, grad) = real.grad().map(|grad| stand_in(grad, runs)).unzip();
            Shadow { state: Rc::new(RefCell::new(State::new(tensor, grad_tensor))), value, grad }
        });
        shadow.state.clone()
    })
}
