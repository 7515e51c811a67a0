//! The switches of a device.

use torch_plan::{FastPath, FastPaths, Rules};

/// The variables that say that a GPU debugger is looking: wgpu's own, RenderDoc's and Metal's two.
const SET_BY_TOOLS: [&str; 4] = [
    "WGPU_DEBUG",
    "ENABLE_VULKAN_RENDERDOC_CAPTURE",
    "MTL_CAPTURE_ENABLED",
    "METAL_CAPTURE_ENABLED",
];

/// How to open a [`Device`](crate::Device). Each switch changes speed or memory, and a result only
/// in its rounding, though [`check_finite`](Self::check_finite) makes an error of a result that is not finite.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeviceOptions {
    pub(crate) portable: bool,
    pub(crate) fusion: bool,
    pub(crate) rules: Rules,
    pub(crate) poison: bool,
    pub(crate) timestamps: bool,
    pub(crate) binding_limit: Option<u64>,
    pub(crate) without: FastPaths,
    pub(crate) bounds_checks: bool,
    pub(crate) metal_rules: bool,
    pub(crate) catch_panics: bool,
    pub(crate) force_matrix_units: bool,
    pub(crate) labels: bool,
    pub(crate) check_finite: bool,
    /// `None` leaves it to the kind of adapter.
    pub(crate) gather: Option<bool>,
}

impl Default for DeviceOptions {
    /// Every fast path on, unless the environment says otherwise: `TORCH_SCOPE_PORTABLE=1`,
    /// `TORCH_SCOPE_FUSION=0`, `TORCH_SCOPE_POISON=1`, `TORCH_SCOPE_BOUNDS_CHECKS=1`,
    /// `TORCH_SCOPE_METAL_RULES=1`, `TORCH_SCOPE_LABELS=1`, `TORCH_SCOPE_GATHER=0` and `TORCH_SCOPE_CHECK_FINITE=1` set the
    /// switches of those names.
    fn default() -> Self {
        let given = |name: &str| match std::env::var(name).as_deref() {
            Ok("1" | "true") => Some(true),
            Ok("0" | "false") => Some(false),
            _ => None,
        };
        let switch = |name: &str, default: bool| given(name).unwrap_or(default);
        Self {
            portable: switch("TORCH_SCOPE_PORTABLE", false),
            fusion: switch("TORCH_SCOPE_FUSION", true),
            poison: switch("TORCH_SCOPE_POISON", false),
            bounds_checks: switch("TORCH_SCOPE_BOUNDS_CHECKS", false),
            check_finite: switch("TORCH_SCOPE_CHECK_FINITE", false),
            gather: given("TORCH_SCOPE_GATHER"),
            rules: Rules::ALL,
            timestamps: true,
            binding_limit: None,
            without: FastPaths::NONE,
            metal_rules: switch("TORCH_SCOPE_METAL_RULES", false),
            catch_panics: cfg!(panic = "unwind"),
            force_matrix_units: false,
            labels: switch(
                "TORCH_SCOPE_LABELS",
                SET_BY_TOOLS.iter().any(|name| switch(name, false)),
            ),
        }
    }
}

impl DeviceOptions {
    /// Asks only for WebGPU's default limits and for no feature that a browser lacks, so that
    /// no kernel uses one.
    pub fn portable(self, portable: bool) -> Self {
        Self { portable, ..self }
    }

    /// With `false`, every primitive op is a kernel of its own.
    pub fn fusion(self, fusion: bool) -> Self {
        Self { fusion, ..self }
    }

    /// Leaves off one of the planner's rules, by the name that [`DryRun::describe`](crate::DryRun::describe) gives it. This is
    /// for finding a fault. The names may change in any release.
    ///
    /// # Panics
    /// If no rule has that name.
    #[track_caller]
    pub fn without_rule(self, name: &str) -> Self {
        let Some(rules) = self.rules.without(name) else {
            panic!(
                "without_rule: there is no rule {name:?}, only {:?}",
                Rules::names().collect::<Vec<_>>()
            )
        };
        Self { rules, ..self }
    }

    /// Fills memory with NaN as it leaves the pool, so that a read of stale data shows.
    pub fn poison(self, poison: bool) -> Self {
        Self { poison, ..self }
    }

    /// Keeps wgpu's bounds checks in our own kernels, which are otherwise left out for speed. An
    /// access outside a binding then fails the device, at the next read. It takes one storage binding.
    pub fn bounds_checks(self, bounds_checks: bool) -> Self {
        Self { bounds_checks, ..self }
    }

    /// With `false`, the device has no timestamp queries, and profiles have no GPU times.
    pub fn timestamps(self, timestamps: bool) -> Self {
        Self { timestamps, ..self }
    }

    /// Raises a [fault](crate::Fault) at the op that first makes a NaN or an infinity from finite inputs, or a NaN from an
    /// infinity. Gradients are checked too, and nothing waits for the GPU. [`allow_non_finite`](crate::allow_non_finite)
    /// exempts ops.
    ///
    /// This is for debugging: most ops get a kernel and memory of their own.
    pub fn check_finite(self, check_finite: bool) -> Self {
        Self { check_finite, ..self }
    }

    /// Names the work for RenderDoc, PIX, Nsight and Xcode: passes get labels, and scopes, spans and kernels become debug
    /// groups. That takes the host some microseconds for each kernel, and changes no plan.
    ///
    /// By default it is on under `WGPU_DEBUG=1`, and where RenderDoc or Metal's capture has set its own variable. An
    /// engine's Vulkan device shows names only if its instance has [`wgpu::InstanceFlags::DEBUG`].
    pub fn labels(self, labels: bool) -> Self {
        Self { labels, ..self }
    }

    /// Lets small scopes that end while the GPU is busy go to the driver together, a fraction of a millisecond later at most.
    ///
    /// By default it is on, except on a software adapter. It never applies to an engine's device, in a browser, or once
    /// [`Device::wgpu_queue`](crate::Device::wgpu_queue) has been called.
    pub fn gather(self, gather: bool) -> Self {
        Self { gather: Some(gather), ..self }
    }

    /// Lowers the most that one storage binding may cover, to try a program against a smaller GPU.
    /// It is raised to 256 bytes if it is less.
    pub fn binding_limit(self, bytes: u64) -> Self {
        Self { binding_limit: Some(bytes.max(256)), ..self }
    }

    /// Leaves one fast path off, such as one that an earlier [self-test](crate::Device::self_test)
    /// found to be faulty on this machine.
    pub fn without(self, path: FastPath) -> Self {
        Self { without: self.without.with(path.into()), ..self }
    }

    /// Keeps to Metal's limits on timestamps and command buffers on any backend, to try a program
    /// without a Mac. On Metal they always hold.
    pub fn metal_rules(self, metal_rules: bool) -> Self {
        Self { metal_rules, ..self }
    }

    /// Uses the kernels for matrix units on work of any size, to test them. An adapter that has no such units runs
    /// them as plain WGSL, very slowly, if it has native halves and subgroups.
    pub fn force_matrix_units(self, force_matrix_units: bool) -> Self {
        Self { force_matrix_units, ..self }
    }

    /// wgpu panics if a device is lost while it is polled, and by default that panic is caught.
    /// With `false`, which is the default under `panic = "abort"`, it is avoided instead: work that
    /// was submitted over 2 ms ago is looked for with empty submits, one a millisecond.
    pub fn catch_panics(self, catch_panics: bool) -> Self {
        Self { catch_panics, ..self }
    }
}
