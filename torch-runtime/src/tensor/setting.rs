//! Numbers on the host that a capture must not freeze.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use torch_plan::prims::{Constant, Supply};
use torch_shaders::DType;

use super::{Scope, Temp};
use crate::replay::Sink;
use crate::replay::assumptions::{self, Assumption};
use crate::scope::{Call, with_stack};
use crate::shape::Shape;

/// A number on the host that may change after a [`capture`](crate::capture), such as a learning rate
/// or a switch. Clones are the same setting.
///
/// A capture holds a plain number as it was. It follows a setting that is used through
/// [`lift`](Self::lift). If it has read one with [`get`](Self::get), and that has changed, a replay gives
/// an error that names it.
///
/// ```
/// use torch::prelude::*;
///
/// let gain = torch::Setting::new("the gain", 1.0);
/// let x = torch::ones([2]);
/// let mut amplify = torch::capture(&[("x", &x)], |inputs| {
///     let x = &inputs[0];
///     [scope!(<x> { escape!(x * gain.lift(x.scope(), |gain| gain * gain)) })]
/// })?;
/// gain.set(3.0);
/// assert_eq!(amplify.replay(&[&x])?[0].to_vec::<f32>(), [9.0, 9.0]);
/// # Ok::<(), torch::Error>(())
/// ```
#[derive(Clone)]
pub struct Setting(Arc<Shared>);

struct Shared {
    name: &'static str,
    bits: AtomicU64,
}

impl Setting {
    /// `name` is for errors, which go on with "has changed".
    pub fn new(name: &'static str, value: f64) -> Self {
        Self(Arc::new(Shared { name, bits: AtomicU64::new(value.to_bits()) }))
    }

    /// Its value, for the host to decide by. A capture that calls this holds only while the value does.
    pub fn get(&self) -> f64 {
        let value = self.peek();
        assumptions::assume(self.address(), || {
            let this = self.clone();
            Assumption::new(move || {
                (this.peek().to_bits() != value.to_bits())
                    .then(|| format!("{} has changed since it was captured", this.0.name))
            })
        });
        value
    }

    /// Its value, for work that does not depend on it, such as logging.
    pub fn peek(&self) -> f64 {
        f64::from_bits(self.0.bits.load(Relaxed))
    }

    /// Changes it, for every clone. Where a capture's own function does so, its replays use that value.
    pub fn set(&self, value: f64) {
        assumptions::decide(self.address(), self.clone());
        self.0.bits.store(value.to_bits(), Relaxed);
    }

    /// What `convert` makes of its value, as an `F32` with no dimensions. Each replay of a capture
    /// converts the value that it has then. Like any number, it reaches kernels as an argument.
    #[track_caller]
    pub fn lift<'s>(
        &self,
        scope: Scope<'s>,
        convert: impl Fn(f64) -> f64 + Send + Sync + 'static,
    ) -> Temp<'s> {
        let (_call, this) = (Call::enter("lift"), self.clone());
        let bits = move || (convert(this.peek()) as f32).to_bits();
        let constant = match with_stack(|stack| stack.sink.clone()) {
            Sink::Capture(runs) if !assumptions::is_decided(self.address()) => {
                Constant { bits: runs.borrow_mut().follow(Box::new(bits)), supply: Supply::Setting }
            }
            _ => Constant::of(bits()),
        };
        scope.record(constant, DType::F32, Shape::default(), &[])
    }

    fn address(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }
}

impl fmt::Debug for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.peek().fmt(f)
    }
}
