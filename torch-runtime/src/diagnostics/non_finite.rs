//! Exempts ops from the search for the first NaN.

use std::cell::Cell;

use crate::util::with_flag;

thread_local! {
    static IS_ALLOWED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `f` so that the NaNs and infinities which its ops or their gradients make are no faults, on a device that
/// [checks for those](crate::DeviceOptions::check_finite). Around `backward`, it covers all the gradients.
///
/// ```
/// let device = torch::Device::with_options(torch::DeviceOptions::default().check_finite(true))?;
/// let odds = device.with(|| torch::tensor(&[0.0f32, 1.0], [2]));
/// assert!(odds.log().try_to_vec::<f32>().is_err());
/// assert_eq!(torch::allow_non_finite(|| odds.log()).to_vec::<f32>(), [f32::NEG_INFINITY, 0.0]);
/// # Ok::<(), torch::Error>(())
/// ```
pub fn allow_non_finite<R>(f: impl FnOnce() -> R) -> R {
    with_flag(&IS_ALLOWED, f)
}

#[inline]
pub(crate) fn is_allowed() -> bool {
    IS_ALLOWED.get()
}
