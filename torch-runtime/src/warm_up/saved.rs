//! Saves the kernels that a device has used, and decides how much of such a file another device can take.

use std::cmp::Reverse;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use super::WarmUp;
use super::compilers::Task;
use super::format::{Contents, MAX_KERNELS, SavedKernel, Unreadable};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::execute::KnownKernel;
use crate::replace::write_whole;

const RELEASE: &str = env!("CARGO_PKG_VERSION");
const MAX_FILE_BYTES: u64 = 1 << 30;
/// A driver's cache only grows. Past this it is left out, and the next process builds one of the listed kernels alone.
const MAX_DRIVER_CACHE_BYTES: usize = 256 << 20;

/// What a device made of a kernel file, from [`WarmUp::file`]. In every case but the first, it has passed the file over.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelFile {
    /// Its kernels are being compiled.
    #[non_exhaustive]
    Loaded {
        /// How many it lists.
        kernels: usize,
        /// Whether the driver took its own compiled code from the file, which makes that quick. It does on Vulkan, if
        /// the file is from this GPU and this version of the driver.
        has_driver_cache: bool,
    },
    /// There is no such file.
    Missing,
    /// It is from another release of the library, or from a device with other features or limits.
    #[non_exhaustive]
    Stale {
        /// What differs.
        reason: String,
    },
    /// It cannot be read, or is not as it was saved.
    #[non_exhaustive]
    Damaged {
        /// What is wrong with it.
        reason: String,
    },
}

impl Device {
    /// Writes the kernels that this device has compiled or loaded to a file, for [`load_kernels`](Self::load_kernels).
    /// On Vulkan the file also has the driver's compiled code. An earlier file stays whole until the new one is.
    pub fn save_kernels(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        write_whole(path, &self.kernels_to_bytes()?).map_err(|error| Error::file(path, error))
    }

    /// The contents of that file, for a browser or an engine that has its own storage.
    pub fn kernels_to_bytes(&self) -> Result<Vec<u8>> {
        fn saved(kernel: &Arc<KnownKernel>) -> SavedKernel<'_> {
            let KnownKernel { name, fast_paths, recipe, .. } = &**kernel;
            SavedKernel { name, fast_paths: *fast_paths, recipe: recipe.clone() }
        }
        self.check()?;
        let executor = self.executor();
        let (kernels, cache) = (executor.kernels_to_save(), executor.gpu.driver_cache_data());
        let contents = Contents {
            release: RELEASE,
            kind_of_device: &executor.kind_of_device(),
            driver: &executor.gpu.driver_identity(),
            kernels: kernels.iter().take(MAX_KERNELS).map(saved).collect(),
            driver_cache: &cache
                .filter(|it| it.len() <= MAX_DRIVER_CACHE_BYTES)
                .unwrap_or_default(),
        };
        Ok(contents.to_bytes())
    }

    /// Starts to compile the kernels in a file from [`save_kernels`](Self::save_kernels), in the background. Call it
    /// as soon as the device is open, and load the game's weights meanwhile.
    ///
    /// A file that is missing, stale or damaged is passed over, and [`WarmUp::file`] says so. A kernel from a file runs
    /// only if the library generates the very same source. But a driver trusts its own compiled code, and a checksum
    /// stops only accidents: keep the file where nobody else can write, and never load one that was downloaded.
    ///
    /// ```
    /// # let folder = tempfile::tempdir().unwrap();
    /// let (device, file) = (torch::Device::current()?, folder.path().join("game.kernels"));
    /// device.load_kernels(&file).finish()?;
    /// let _played = torch::ones([4]).exp();
    /// device.save_kernels(&file)?;
    /// # Ok::<(), torch::Error>(())
    /// ```
    pub fn load_kernels(&self, path: impl AsRef<Path>) -> WarmUp<'static> {
        let (path, mut warm_up) = (path.as_ref(), WarmUp::default());
        let file = match read(path) {
            Ok(bytes) => self.take_kernels(&bytes, &mut warm_up),
            Err(error) if error.kind() == io::ErrorKind::NotFound => KernelFile::Missing,
            Err(error) => KernelFile::Damaged { reason: error.to_string() },
        };
        warm_up.with_file(file, &path.display())
    }

    /// Like [`load_kernels`](Self::load_kernels), with what [`kernels_to_bytes`](Self::kernels_to_bytes) gave.
    pub fn load_kernels_from_bytes(&self, bytes: &[u8]) -> WarmUp<'static> {
        let mut warm_up = WarmUp::default();
        let file = self.take_kernels(bytes, &mut warm_up);
        warm_up.with_file(file, &"a kernel file")
    }

    fn take_kernels(&self, bytes: &[u8], warm_up: &mut WarmUp) -> KernelFile {
        let (executor, stale) = (self.executor(), |reason| KernelFile::Stale { reason });
        let Contents { release, kind_of_device, driver, mut kernels, driver_cache } =
            match Contents::parse(bytes) {
                Ok(contents) => contents,
                Err(Unreadable::Damaged(reason)) => {
                    return KernelFile::Damaged { reason: reason.to_owned() };
                }
                Err(Unreadable::OtherVersion(version)) => {
                    return stale(format!("its format has version {version}"));
                }
            };
        if release != RELEASE {
            return stale(format!("release {release:?} saved it, and this is {RELEASE:?}"));
        } else if kind_of_device != executor.kind_of_device() {
            return stale("a device with other features or limits saved it".to_owned());
        }
        let has_driver_cache = !driver_cache.is_empty()
            && driver == executor.gpu.driver_identity()
            && executor.gpu.restore_driver_cache(driver_cache);
        let file = KernelFile::Loaded { kernels: kernels.len(), has_driver_cache };

        // With the longest first, the threads end at about the same time.
        kernels.sort_by_key(|kernel| Reverse(kernel.recipe.source.wgsl.len()));
        for SavedKernel { name, fast_paths, recipe } in kernels {
            let pinned = executor.pin_saved_kernel(recipe, name, fast_paths);
            if let Some(kernel) = pinned.filter(|kernel| !kernel.is_compiled()) {
                warm_up.compilers.add(Task { device: self.clone(), kernel, run: None });
            }
        }
        warm_up.compilers.start();
        file
    }
}

impl WarmUp<'_> {
    fn with_file(self, file: KernelFile, name: &dyn fmt::Display) -> Self {
        let is_damaged = matches!(file, KernelFile::Damaged { .. });
        let level = if is_damaged { log::Level::Warn } else { log::Level::Debug };
        log::log!(target: "torch", level, "torch-scope: {name}: {file}");
        Self { file: Some(file), ..self }
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    if file.metadata()?.len() > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over the 1 GiB that a kernel file may have"));
    }
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl fmt::Display for KernelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loaded { kernels, has_driver_cache } => {
                let with = if *has_driver_cache { "with" } else { "without" };
                write!(f, "it has {kernels} kernels, {with} compiled code for this driver")
            }
            Self::Missing => f.write_str("there is no such file"),
            Self::Stale { reason } => write!(f, "it is passed over as stale: {reason}"),
            Self::Damaged { reason } => write!(f, "it is passed over as damaged: {reason}"),
        }
    }
}
