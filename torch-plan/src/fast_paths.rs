//! The faster ways to compute that a device can do without, since each has a portable twin.

use std::fmt;

/// A kind of kernel, or a feature of kernels, that has a slower twin with the same results up to
/// rounding. `Device::self_test` turns off those that a driver gets wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FastPath {
    /// Products and attention of `F16` on tensor cores. It needs subgroups and native halves.
    MatrixUnits,
    /// Attention in one kernel that stores no score. Its twin is two products and a softmax.
    FusedAttention,
    /// Kernels made for convolutions, Winograd's among them. Its twin is a matrix product.
    DirectConvolution,
    /// Elementwise kernels that go through a transposed operand in tiles.
    TiledTransposes,
    /// Tiles that take more than WebGPU's default 16 KiB of workgroup memory.
    LargeTiles,
    /// Kernels that keep up to 256 values in each thread, and fetch the next tile while they work on
    /// this one. NVIDIA's and AMD's GPUs have it. Its twins fit in the 128 registers of Apple's.
    ManyRegisters,
    /// Inner loops that are written out. It is off under FXC, which takes many seconds over them.
    UnrolledLoops,
    /// Reductions that exchange values within a subgroup.
    Subgroups,
    /// Loading and storing `F16` as such. Its twin packs pairs into words.
    NativeHalves,
    /// Arguments in push constants. Its twin has them in a uniform buffer.
    Immediates,
    /// Adding to a float in one atomic step, as `scatter_add` does. Its twin retries until no other thread has written
    /// meanwhile.
    FloatAtomics,
    /// Products of 64 bits in place of the divisions that turn an index into an address.
    LongProducts,
    /// Multiplying a few rows by quantised weights with int8 dot products, four bytes to an instruction. Each eight
    /// elements of a row are first rounded to 15 bits of their largest. Its twin unpacks the weights to floats.
    IntegerProducts,
    /// The forward and backward passes of narrow layers in one kernel. Its twin is a kernel for each product and sum.
    FusedTraining,
}

impl FastPath {
    /// Every path, from those that few kernels use to those that many do.
    const ALL: [Self; 14] = [
        Self::FusedTraining,
        Self::IntegerProducts,
        Self::FloatAtomics,
        Self::MatrixUnits,
        Self::FusedAttention,
        Self::DirectConvolution,
        Self::TiledTransposes,
        Self::LargeTiles,
        Self::ManyRegisters,
        Self::UnrolledLoops,
        Self::Subgroups,
        Self::NativeHalves,
        Self::LongProducts,
        Self::Immediates,
    ];
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::MatrixUnits => "matrix units",
            Self::FusedAttention => "fused attention",
            Self::DirectConvolution => "direct convolution",
            Self::TiledTransposes => "tiled transposes",
            Self::LargeTiles => "large tiles",
            Self::ManyRegisters => "many registers",
            Self::UnrolledLoops => "unrolled loops",
            Self::Subgroups => "subgroups",
            Self::NativeHalves => "native halves",
            Self::Immediates => "immediates",
            Self::FloatAtomics => "float atomics",
            Self::LongProducts => "long products",
            Self::IntegerProducts => "integer products",
            Self::FusedTraining => "fused training",
        })
    }
}

/// A set of fast paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FastPaths(pub u16);

impl FastPaths {
    pub const NONE: Self = Self(0);

    /// The set of those paths that are paired with `true`.
    pub fn of(paths: impl IntoIterator<Item = (FastPath, bool)>) -> Self {
        paths.into_iter().filter(|&(_, on)| on).fold(Self::NONE, |all, (it, _)| all.with(it.into()))
    }

    #[inline]
    pub fn has(self, path: FastPath) -> bool {
        self.0 & Self::from(path).0 != 0
    }

    #[inline]
    pub fn with(self, others: Self) -> Self {
        Self(self.0 | others.0)
    }

    /// What is left without `others`, and without whatever needs them.
    #[inline]
    pub fn without(self, others: Self) -> Self {
        let breaks = others.has(FastPath::Subgroups) || others.has(FastPath::NativeHalves);
        Self(self.0 & !others.with(Self::of([(FastPath::MatrixUnits, breaks)])).0)
    }

    /// The paths in the set, from those that few kernels use to those that many do.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = FastPath> {
        FastPath::ALL.into_iter().filter(move |&path| self.has(path))
    }

    /// What to try doing without, when a kernel with these paths fails: each alone, and then all.
    pub fn remedies(self) -> impl Iterator<Item = Self> {
        self.iter().map(Self::from).chain(Some(self).filter(|all| all.0.count_ones() > 1))
    }
}

impl From<FastPath> for FastPaths {
    fn from(path: FastPath) -> Self {
        Self(1 << path as u8)
    }
}

impl fmt::Display for FastPaths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(|path| path.to_string()).collect::<Vec<_>>().join(", "))
    }
}
