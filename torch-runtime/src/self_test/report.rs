//! What a self-test found.

use std::fmt;

use crate::util::table;
use torch_plan::{FastPath, FastPaths};

/// The report of [`Device::self_test`](crate::Device::self_test). It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SelfTest {
    /// One for each family of kernel.
    pub checks: Vec<Check>,
}

/// How one family of kernel did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// What it computes, such as `transpose`.
    pub name: &'static str,
    /// Whether that was right.
    pub outcome: CheckOutcome,
}

/// The result of a [`Check`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckOutcome {
    /// Its values were right.
    Passed,
    /// It failed, and passes without some fast paths, which are now off.
    #[non_exhaustive]
    Mended {
        /// What was wrong.
        fault: String,
        /// What the device now goes without.
        turned_off: Vec<FastPath>,
    },
    /// It fails, and no portable twin mends that. Such results cannot be trusted on this device.
    #[non_exhaustive]
    Failed {
        /// What is wrong.
        fault: String,
    },
}

impl SelfTest {
    /// Whether every family is right now, if need be with some fast paths off.
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| !matches!(check.outcome, CheckOutcome::Failed { .. }))
    }

    /// The fast paths that this test turned off.
    pub fn turned_off(&self) -> Vec<FastPath> {
        let paths = self.checks.iter().flat_map(|check| match &check.outcome {
            CheckOutcome::Mended { turned_off, .. } => &turned_off[..],
            _ => &[],
        });
        paths.copied().collect()
    }
}

impl fmt::Display for SelfTest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |check: &Check| vec![check.name.to_owned(), check.outcome.to_string()];
        let rows: Vec<_> = self.checks.iter().map(row).collect();
        f.write_str(&table(&["Kernel", "Result"], &rows, 2))
    }
}

impl fmt::Display for CheckOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed => f.write_str("ok"),
            Self::Mended { fault, turned_off } => {
                let paths = FastPaths::of(turned_off.iter().map(|&path| (path, true)));
                write!(f, "ok without {paths}; before, {fault}")
            }
            Self::Failed { fault } => write!(f, "FAILED: {fault}"),
        }
    }
}
