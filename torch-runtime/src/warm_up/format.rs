//! The bytes of a kernel file.
//!
//! Numbers are little-endian `u32`s. Text, a list and the driver's cache each follow their length.
//!
//! ```text
//! file    = "torch-scope kernels\n"  version  CRC-32 of the rest  release  kind of device  driver  [kernel]  driver's cache
//! kernel  = name  fast paths  WGSL  narrows barriers  has bounds checks  bindings  immediate bytes  attachment  [texture]
//! texture = binding  format  is stored  is layered
//! ```

use std::sync::Arc;

use torch_plan::{FastPaths, MAX_ARG_BYTES};
use torch_shaders::{TexelAccess, TexelFormat, Texels};

use crate::execute::Recipe;
use crate::gpu::KernelSource;

const MAGIC: &[u8] = b"torch-scope kernels\n";
const VERSION: u32 = 1;
pub(super) const MAX_KERNELS: usize = 8192;
/// More than any device lets a kernel have.
const MAX_BINDINGS: u32 = 256;

pub(super) struct Contents<'a> {
    /// The library's version, which decides what kernels there are.
    pub(super) release: &'a str,
    pub(super) kind_of_device: &'a str,
    pub(super) driver: &'a str,
    pub(super) kernels: Vec<SavedKernel<'a>>,
    /// Empty if there is none.
    pub(super) driver_cache: &'a [u8],
}

pub(super) struct SavedKernel<'a> {
    pub(super) name: &'a str,
    pub(super) fast_paths: FastPaths,
    pub(super) recipe: Arc<Recipe>,
}

/// Why some bytes cannot be read.
pub(super) enum Unreadable {
    OtherVersion(u32),
    Damaged(&'static str),
}

impl<'a> Contents<'a> {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut body = Writer::default();
        [self.release, self.kind_of_device, self.driver].iter().for_each(|text| body.bytes(text));
        body.number(self.kernels.len() as u32);
        self.kernels.iter().for_each(|kernel| body.kernel(kernel));
        body.bytes(self.driver_cache);
        [MAGIC, &VERSION.to_le_bytes(), &crc32fast::hash(&body.0).to_le_bytes(), &body.0].concat()
    }

    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Unreadable> {
        use Unreadable::{Damaged, OtherVersion};
        let mut reader =
            Reader(bytes.strip_prefix(MAGIC).ok_or(Damaged("it is not a kernel file"))?);
        match [reader.number(), reader.number()] {
            [Some(VERSION), Some(checksum)] if checksum == crc32fast::hash(reader.0) => {
                reader.contents().ok_or(Damaged("its contents are malformed"))
            }
            [Some(version), Some(_)] if version != VERSION => Err(OtherVersion(version)),
            _ => Err(Damaged("its checksum is wrong, so it has been changed or cut short")),
        }
    }
}

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn number(&mut self, number: impl Into<u32>) {
        self.0.extend(number.into().to_le_bytes());
    }

    fn bytes(&mut self, bytes: impl AsRef<[u8]>) {
        self.number(bytes.as_ref().len() as u32);
        self.0.extend(bytes.as_ref());
    }

    fn kernel(&mut self, SavedKernel { name, fast_paths, recipe }: &SavedKernel) {
        self.bytes(name);
        self.number(fast_paths.0);
        self.bytes(&recipe.source.wgsl);
        self.number(recipe.source.narrows_barriers);
        self.number(recipe.has_bounds_checks);
        self.number(recipe.bindings);
        self.number(recipe.immediate_bytes);
        self.bytes(recipe.attachment.map_or("", name_of_format));
        self.number(recipe.textures.len() as u32);
        for &(binding, texels) in &recipe.textures {
            self.number(binding);
            self.bytes(name_of_format(texels.format));
            self.number(texels.access == TexelAccess::Store);
            self.number(texels.is_layered);
        }
    }
}

/// What is left to read.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn number(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(self.0.split_off(..4)?.try_into().ok()?))
    }

    fn number_up_to(&mut self, most: u32) -> Option<u32> {
        self.number().filter(|&number| number <= most)
    }

    fn flag(&mut self) -> Option<bool> {
        Some(self.number_up_to(1)? == 1)
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.number()? as usize;
        self.0.split_off(..length)
    }

    fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.bytes()?).ok()
    }

    fn contents(&mut self) -> Option<Contents<'a>> {
        let [release, kind_of_device, driver] = [self.text()?, self.text()?, self.text()?];
        let count = self.number_up_to(MAX_KERNELS as u32)?;
        let kernels = (0..count).map(|_| self.kernel()).collect::<Option<_>>()?;
        let driver_cache = self.bytes()?;
        self.0.is_empty().then_some(Contents {
            release,
            kind_of_device,
            driver,
            kernels,
            driver_cache,
        })
    }

    fn kernel(&mut self) -> Option<SavedKernel<'a>> {
        let (name, fast_paths) = (self.text()?, FastPaths(self.number()?.try_into().ok()?));
        let source = KernelSource { wgsl: self.text()?.to_owned(), narrows_barriers: self.flag()? };
        let (has_bounds_checks, bindings) = (self.flag()?, self.number_up_to(MAX_BINDINGS)?);
        let immediate_bytes = self.number_up_to(MAX_ARG_BYTES as u32)?;
        let attachment = match self.text()? {
            "" => None,
            name => Some(TexelFormat::named(name)?),
        };
        let count = self.number_up_to(bindings)?;
        let textures = (0..count).map(|_| self.texture(bindings)).collect::<Option<_>>()?;
        let recipe =
            Recipe { source, has_bounds_checks, bindings, textures, immediate_bytes, attachment };
        Some(SavedKernel { name, fast_paths, recipe: Arc::new(recipe) })
    }

    fn texture(&mut self, bindings: u32) -> Option<(u32, Texels)> {
        let (binding, format) =
            (self.number_up_to(bindings - 1)?, TexelFormat::named(self.text()?)?);
        let access = if self.flag()? { TexelAccess::Store } else { TexelAccess::Load };
        Some((binding, Texels { format, access, curve: None, is_layered: self.flag()? }))
    }
}

macro_rules! format_names {
    ($($name:ident $channels:literal $encoding:ident($bits:literal),)*) => {
        fn name_of_format(format: TexelFormat) -> &'static str {
            match format { $(TexelFormat::$name => stringify!($name),)* }
        }
    };
}
torch_shaders::with_texel_formats!(format_names);

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> Vec<u8> {
        let texels = |access| Texels {
            format: TexelFormat::Rg16Float,
            access,
            curve: None,
            is_layered: true,
        };
        let recipe = Recipe {
            source: KernelSource { wgsl: "é".to_owned(), narrows_barriers: true },
            has_bounds_checks: true,
            bindings: 3,
            textures: vec![(0, texels(TexelAccess::Load)), (2, texels(TexelAccess::Store))],
            immediate_bytes: 16,
            attachment: Some(TexelFormat::R8Unorm),
        };
        let kernels =
            vec![SavedKernel { name: "add", fast_paths: FastPaths(5), recipe: recipe.into() }];
        Contents { release: "1", kind_of_device: "k", driver: "d", kernels, driver_cache: &[7; 3] }
            .to_bytes()
    }

    #[test]
    fn under_a_right_checksum_any_byte_gives_an_error_or_contents_that_are_written_the_same() {
        let (bytes, body, mut read) = (example(), MAGIC.len() + 8, 0);
        for (at, value) in
            (body..bytes.len()).flat_map(|at| (0..=255).map(move |value| (at, value)))
        {
            let mut changed = bytes.clone();
            changed[at] = value;
            let checksum = crc32fast::hash(&changed[body..]);
            changed[body - 4..body].copy_from_slice(&checksum.to_le_bytes());
            if let Ok(contents) = Contents::parse(&changed) {
                assert_eq!(contents.to_bytes(), changed);
                for SavedKernel { recipe, .. } in contents.kernels {
                    assert!(recipe.textures.iter().all(|&(binding, _)| binding < recipe.bindings));
                }
                read += 1;
            }
        }
        assert!(read > bytes.len());
    }
}
