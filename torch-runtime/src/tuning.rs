//! Choosing kernels by timing them, and the file that keeps the choices.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use torch_plan::without_op_count;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::execute::{CORES, MATRIX_UNITS, expecting_compiles};
use crate::gpu::IN_BROWSER;
use crate::replace::write_whole;

const MAGIC: &str = "torch-scope tuning";
const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;

impl Device {
    /// Times the kernel variants for the products, convolutions and attention in `work`, and uses the
    /// quickest from then on. Without this, an estimate chooses. The first call also counts the GPU's cores,
    /// which makes the estimate better for all other work. On Apple's and AMD's GPUs it also tries the matrix units, which
    /// are used from then on if they are right and quicker.
    ///
    /// It blocks, compiles, and calls `work` about 60 times with this device as the default, so it
    /// belongs on a loading screen. Where all of the work has been timed already, or the device has no
    /// timestamps, it calls `work` once. A variant may add in another order, which changes the last
    /// bits of a result.
    ///
    /// ```
    /// # let folder = std::env::temp_dir();
    /// let (device, file) = (torch::Device::current()?, folder.join("game.tuning"));
    /// let (x, weight) = (torch::randn([1, 256]), torch::randn([256, 256]));
    /// if file.exists() {
    ///     device.load_tuning(&file)?;
    /// }
    /// device.tune(|| x.matmul(&weight))?;
    /// device.save_tuning(&file)?;
    /// # std::fs::remove_file(file).unwrap();
    /// # Ok::<(), torch::Error>(())
    /// ```
    pub fn tune<R>(&self, work: impl FnMut() -> R) -> Result<()> {
        if IN_BROWSER {
            return Err(Error::WouldBlock { instead: "leave out `tune`" });
        }
        self.run_pending()?;
        expecting_compiles(|| self.time_variants(work))
    }

    fn time_variants<R>(&self, mut work: impl FnMut() -> R) -> Result<()> {
        let mut chosen = self.executor().chosen();
        // A software adapter counts as a large GPU.
        if !chosen.contains_key(CORES) && !self.executor().gpu.is_software() {
            let cores = crate::cores::count(self)?;
            log::debug!(target: "torch::tuning", "the count of cores is {cores:?}");
            chosen.extend(cores.map(|it| (CORES.to_owned(), it.to_string())));
            self.executor().set_chosen(chosen.clone());
        }
        let is_unproven =
            self.executor().target().fast_paths != self.executor().target_once_proven().fast_paths;
        if is_unproven && !chosen.contains_key(MATRIX_UNITS) {
            let passed = crate::self_test::matrix_units::are_right_and_quicker(self)?;
            chosen.insert(MATRIX_UNITS.to_owned(), if passed { "on" } else { "off" }.to_owned());
            self.executor().set_chosen(chosen);
        }
        self.executor().tune(|| {
            // A result that is dropped before it has run is never computed.
            let _result = self.with(&mut work);
            self.run_pending()?;
            self.executor().send_timings();
            self.executor().synchronize()
        })
    }

    /// Writes what [`tune`](Self::tune) has chosen to a text file, with the GPU and driver it was for.
    pub fn save_tuning(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let lines = self
            .executor()
            .chosen()
            .into_iter()
            .map(|(work, variant)| format!("{work} {variant}\n"));
        let text = format!(
            "{MAGIC} {VERSION}\nadapter {}\n{}end\n",
            self.adapter(),
            lines.collect::<String>()
        );
        write_whole(path, text.as_bytes()).map_err(|error| Error::file(path, error))
    }

    /// Adds the choices in a file from [`save_tuning`](Self::save_tuning), and gives their number.
    /// That is 0 if they were for another GPU or driver. A file over 16 MiB is refused.
    pub fn load_tuning(&self, path: impl AsRef<Path>) -> Result<usize> {
        let path = path.as_ref();
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| Error::file(path, error))?;
        let (adapter, loaded) = parse(&text).map_err(|reason| Error::file(path, reason))?;
        if adapter != self.adapter() {
            return Ok(0);
        }
        let count = loaded.keys().filter(|&work| work != CORES && work != MATRIX_UNITS).count();
        let mut chosen = self.executor().chosen();
        chosen.extend(
            loaded.into_iter().map(|(work, variant)| (without_op_count(&work).to_owned(), variant)),
        );
        self.executor().set_chosen(chosen);
        Ok(count)
    }

    /// One line that changes whenever the quickest variants might.
    fn adapter(&self) -> String {
        let info = &self.executor().gpu.info;
        let words =
            format!("{}, {}, {} {}", info.name, info.backend, info.driver, info.driver_info);
        words.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

/// The adapter, and the variant for each piece of work.
fn parse(text: &str) -> Result<(&str, BTreeMap<String, String>), String> {
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(format!(
            "it is over the {} MiB that a tuning file may have",
            MAX_FILE_BYTES >> 20
        ));
    }
    let mut lines = (1..)
        .zip(text.trim_start_matches('\u{feff}').lines().map(str::trim))
        .filter(|(_, line)| !line.is_empty());
    let mut after = |prefix: &str| lines.next()?.1.strip_prefix(prefix).map(str::trim);
    match after(MAGIC).and_then(|version| version.parse::<u32>().ok()) {
        Some(VERSION) => {}
        Some(other) => {
            return Err(format!(
                "it has version {other}, and this release reads version {VERSION}"
            ));
        }
        None => {
            return Err(format!("it is not a tuning file, which starts with `{MAGIC} {VERSION}`"));
        }
    }
    let adapter = after("adapter").ok_or("its second line does not name an adapter")?;
    let mut chosen = BTreeMap::new();
    for (number, line) in lines {
        let mut words = line.split_whitespace();
        match (words.next(), words.next(), words.next()) {
            (Some("end"), None, _) => return Ok((adapter, chosen)),
            (Some(work), Some(variant), None) => {
                drop(chosen.insert(work.to_owned(), variant.to_owned()))
            }
            _ => return Err(format!("line {number} is not a piece of work and its variant")),
        }
    }
    Err("it is cut short: its last line is not `end`".to_owned())
}
