//! Names that are known only at run time, such as those of a model file's nodes.

use std::cell::RefCell;
use std::sync::Arc;

thread_local! {
    static CURRENT: RefCell<Option<Arc<str>>> = const { RefCell::new(None) };
}

/// Gives `label` to the ops that `f` records on this thread, and to the arenas of the scopes that it
/// opens. Profiles, arena tables and errors about memory then show it. The innermost label counts.
///
/// ```
/// use torch::profiler::{GroupBy, profile};
///
/// let (x, name) = (torch::ones([8, 8]), format!("layer {}", 3).into());
/// let (_, profile) = profile(|| torch::labelled(&name, || x.matmul(&x)));
/// assert_eq!(profile.key_averages_by(GroupBy::Label)[0].name, "layer 3");
/// ```
pub fn labelled<R>(label: &Arc<str>, f: impl FnOnce() -> R) -> R {
    struct Restore(Option<Arc<str>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(self.0.take());
        }
    }
    let _restore = Restore(CURRENT.replace(Some(label.clone())));
    f()
}

#[inline]
pub(crate) fn current() -> Option<Arc<str>> {
    CURRENT.try_with(|label| label.borrow().clone()).ok().flatten()
}
