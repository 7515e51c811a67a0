//! Code of the user's that the library calls may use tensors itself.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use torch::prelude::*;

use crate::support::alone;

thread_local! {
    /// What the suite's logger does at the next kernel that this thread compiles.
    pub(crate) static ON_LOG: RefCell<Option<Box<dyn FnOnce()>>> = const { RefCell::new(None) };
}

fn total(x: &Tensor) -> f32 {
    scope!(<x> { escape!(x.sum()) }).item()
}

#[test]
fn a_waker() {
    struct Adder(Tensor, Mutex<Option<f32>>);
    impl Wake for Adder {
        fn wake(self: Arc<Self>) {
            *self.1.lock().unwrap() = Some(total(&self.0));
        }
    }
    alone(|| {
        let adder = scope!({
            let (pending, (sender, receiver)) = (escape!(torch::ones([3]) * 2), mpsc::channel());
            // Only another thread has to wait for it.
            std::thread::spawn(move || {
                let adder = Arc::new(Adder(pending.clone(), Mutex::default()));
                let waker = Waker::from(adder.clone());
                assert!(
                    pin!(pending.read::<f32>()).poll(&mut Context::from_waker(&waker)).is_pending()
                );
                sender.send(adder).unwrap();
            });
            receiver.recv().unwrap()
        });
        assert_eq!(*adder.1.lock().unwrap(), Some(6.0));
    });
}

#[test]
fn a_logger() {
    alone(|| {
        let (x, logged) = (torch::ones([3]), Rc::new(Cell::new(0.0)));
        let (seen, result) = (x.clone(), logged.clone());
        ON_LOG.set(Some(Box::new(move || result.set(total(&seen)))));
        assert_eq!(total(&(&x + 1)), 6.0);
        assert_eq!(logged.get(), 3.0);
    });
}

#[test]
fn the_destructor_of_what_a_gradient_rule_owns() {
    struct Adder(Tensor, Rc<Cell<f32>>);
    impl Drop for Adder {
        fn drop(&mut self) {
            self.1.set(total(&self.0));
        }
    }
    alone(|| {
        let (weight, dropped) = (Param::new(torch::ones([3])), Rc::new(Cell::new(0.0)));
        scope!(<weight> {
            let adder = Adder(escape!(weight * 2), dropped.clone());
            weight.detach().with_backward([weight], move |grad, _, _| [grad * &adder.0]).sum().backward();
        });
        assert_eq!((dropped.get(), total(&weight.grad().unwrap())), (6.0, 6.0));
    });
}
