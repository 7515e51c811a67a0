//! Textures as a kernel sees them.

use crate::DType;
use crate::template::Vars;

/// Passes each format that a kernel can load to the macro `$then`: its name in wgpu, its channels, and their encoding.
#[macro_export]
macro_rules! with_texel_formats {
    ($then:ident) => {
        $then! {
            R8Unorm 1 Unorm(8), R8Snorm 1 Snorm(8), R8Uint 1 Uint(8), R8Sint 1 Sint(8),
            Rg8Unorm 2 Unorm(8), Rg8Snorm 2 Snorm(8), Rg8Uint 2 Uint(8), Rg8Sint 2 Sint(8),
            Rgba8Unorm 4 Unorm(8), Rgba8Snorm 4 Snorm(8), Rgba8Uint 4 Uint(8), Rgba8Sint 4 Sint(8),
            Bgra8Unorm 4 Unorm(8), Rgba8UnormSrgb 4 Srgb(8), Bgra8UnormSrgb 4 Srgb(8),
            R16Unorm 1 Unorm(16), R16Snorm 1 Snorm(16), R16Uint 1 Uint(16), R16Sint 1 Sint(16),
            Rg16Unorm 2 Unorm(16), Rg16Snorm 2 Snorm(16), Rg16Uint 2 Uint(16), Rg16Sint 2 Sint(16),
            Rgba16Unorm 4 Unorm(16), Rgba16Snorm 4 Snorm(16), Rgba16Uint 4 Uint(16), Rgba16Sint 4 Sint(16),
            R16Float 1 Float(16), Rg16Float 2 Float(16), Rgba16Float 4 Float(16),
            R32Uint 1 Uint(32), R32Sint 1 Sint(32), R32Float 1 Float(32),
            Rg32Uint 2 Uint(32), Rg32Sint 2 Sint(32), Rg32Float 2 Float(32),
            Rgba32Uint 4 Uint(32), Rgba32Sint 4 Sint(32), Rgba32Float 4 Float(32),
            Rgb10a2Unorm 4 Unorm(10), Rgb10a2Uint 4 Uint(10), Rg11b10Ufloat 3 Float(11), Rgb9e5Ufloat 3 Float(14),
            Depth16Unorm 1 Unorm(16), Depth24Plus 1 Float(24), Depth24PlusStencil8 1 Float(24),
            Depth32Float 1 Float(32), Depth32FloatStencil8 1 Float(32), Stencil8 1 Uint(8),
        }
    };
}

macro_rules! declare_formats {
    ($($name:ident $channels:literal $encoding:ident($bits:literal),)*) => {
        /// A texture's format, under its name in wgpu.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum TexelFormat { $($name,)* }

        impl TexelFormat {
            /// The format that has this name in wgpu.
            pub fn named(name: &str) -> Option<Self> {
                match name { $(stringify!($name) => Some(Self::$name),)* _ => None }
            }

            fn describe(self) -> (usize, Encoding, u32) {
                match self { $(Self::$name => ($channels, Encoding::$encoding, $bits),)* }
            }
        }
    };
}
with_texel_formats!(declare_formats);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Encoding {
    Unorm,
    Snorm,
    /// Bytes whose colours the GPU decodes as it loads, and encodes as it stores.
    Srgb,
    Uint,
    Sint,
    Float,
}

impl TexelFormat {
    /// The numbers in a texel. Depth with a stencil has the depth alone.
    pub fn channels(self) -> usize {
        self.describe().0
    }

    /// The type that a shader has those numbers in.
    pub fn dtype(self) -> DType {
        match self.describe().1 {
            Encoding::Uint => DType::U32,
            Encoding::Sint => DType::I32,
            _ => DType::F32,
        }
    }
}

/// How a kernel uses one mip level of one layer of a texture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Texels {
    /// The texture's format.
    pub format: TexelFormat,
    /// Whether the kernel reads or writes the texture, and how.
    pub access: TexelAccess,
    /// What becomes of colours between the texture's own numbers and the kernel's, in the direction of `access`.
    pub curve: Option<Curve>,
    /// Whether the view is an array. DX12 and OpenGL can show one layer of several in no other way.
    pub is_layered: bool,
}

/// The ways between a kernel and a texture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TexelAccess {
    /// The kernel reads a tensor of `[height, width, channels]`.
    Load,
    /// The kernel writes a storage texture.
    Store,
    /// The kernel is a fragment shader, and the texture its attachment.
    Render,
}

/// The curves of sRGB, from IEC 61966-2-1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Curve {
    ToLinear,
    ToSrgb,
}

impl Texels {
    /// Adds what `texture/load.wgsl` and `texture/draw.wgsl` name.
    pub(crate) fn vars(self, vars: Vars) -> Vars {
        let (channels, encoding, bits) = self.format.describe();
        let is = |wanted| encoding == wanted;
        let is_signed = is(Encoding::Snorm) || is(Encoding::Sint);
        let most = |bits: u32| u32::MAX >> (32 - bits + u32::from(is_signed));
        let curves = [Curve::ToLinear, Curve::ToSrgb].map(|it| self.curve == Some(it));
        vars.set("CHANNELS", channels)
            .set("FORMAT", format!("{:?}", self.format).to_lowercase())
            .set("SCALAR", self.format.dtype().register())
            .set_each(["MOST", "MOST_ALPHA"], [most(bits), most(if bits == 10 { 2 } else { bits })])
            .set_each(["SIGNED", "SRGB"], [is_signed, is(Encoding::Srgb)])
            .set("NORMALISED", is(Encoding::Unorm) || is(Encoding::Snorm) || is(Encoding::Srgb))
            .set("INTEGERS", is(Encoding::Uint) || is(Encoding::Sint))
            .set("OF_HALVES", is(Encoding::Float) && bits == 16)
            .set_each(["TO_LINEAR", "TO_SRGB"], curves)
            .set("LAYERED", self.is_layered)
            .set("RENDERED", self.access == TexelAccess::Render)
    }
}
