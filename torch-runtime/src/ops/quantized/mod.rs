//! Weights as small integers in blocks, which kernels unpack as they multiply.

mod affine;
mod format;
mod planes;
mod rounding;

use torch_shaders::DType;

pub use self::format::BlockFormat;
use self::planes::Planes;
pub use self::rounding::Quantization;
use crate::error::{Error, Result};
use crate::scope::Call;
use crate::shape::Shape;
use crate::tensor::guard::Guard;
use crate::tensor::{Param, Tensor, misuse};

/// A weight of the shape `[out, in]` as small codes, with scales for each block of a row. It is rounded from floats,
/// or taken as a file has quantised it.
///
/// [`linear`](crate::Temp::linear) and [`embedding`](crate::Temp::embedding) use it as it lies. Clones are the same
/// weight, as those of a [`Param`] are. It is a module, so it goes into checkpoints.
///
/// ```
/// use torch::{Quantization, Quantized};
///
/// let weight = Quantized::new(&torch::full([8, 64], 0.5), Quantization::Int4);
/// assert_eq!(torch::ones([64]).linear(&weight).to_vec::<f32>(), [32.0; 8]);
/// ```
#[derive(Clone, Debug)]
pub struct Quantized {
    planes: Planes<Param>,
    format: Option<BlockFormat>,
}

impl Quantized {
    fn of_planes(planes: Planes<Tensor>, format: Option<BlockFormat>) -> Self {
        Self { planes: planes.map(|plane| Param::plane(plane.clone())), format }
    }

    /// What the planes hold now.
    pub(super) fn planes(&self) -> Planes<Tensor> {
        self.planes.map(Param::tensor)
    }

    /// Uploads rows of blocks as a GGUF file has them, to the default device.
    ///
    /// # Errors
    /// [`Error::Quantized`], if the rows are not whole blocks or `bytes` has another length than theirs.
    #[track_caller]
    pub fn from_bytes(format: BlockFormat, shape: [usize; 2], bytes: &[u8]) -> Result<Self> {
        let needed = format.bytes_of(shape)?;
        if bytes.len() != needed {
            let reason =
                format!("{format} of the shape {shape:?} has {needed} bytes, not {}", bytes.len());
            return Err(Error::Quantized { reason });
        }
        Ok(Self::of_planes(format.upload(shape, bytes)?, Some(format)))
    }

    /// A weight of zeros on the default device, for [`assign_rows`](Self::assign_rows) or a checkpoint to fill.
    ///
    /// # Errors
    /// As for [`from_bytes`](Self::from_bytes), and those of a `try` scope.
    #[track_caller]
    pub fn zeros(format: BlockFormat, shape: [usize; 2]) -> Result<Self> {
        let _call = Call::enter("Quantized::zeros");
        format.bytes_of(shape)?;
        let guard = Guard::for_op(crate::Device::current()?);
        let zeros = |&(dtype, width): &(DType, usize)| {
            let plane = guard.scope().constant(
                crate::tensor::operand::Scalar::Int(0),
                dtype,
                [shape[0], width].into(),
            );
            crate::tensor::Escape::escape(plane)
        };
        let planes = format.widths(shape[1]).map(zeros);
        Ok(Self::of_planes(guard.finish(planes)?, Some(format)))
    }

    /// `[out, in]`.
    pub fn shape(&self) -> Shape {
        self.planes.shape(Param::shape)
    }

    /// Its format, unless it is from [`affine`](Self::affine).
    pub fn format(&self) -> Option<BlockFormat> {
        self.format
    }

    /// The codes as `U32` words, the first in the lowest bits. A weight from [`new`](Self::new) is just these and its
    /// [`scales`](Self::scales). Other formats have more planes, which a checkpoint saves.
    pub fn codes(&self) -> Tensor {
        self.planes.codes.tensor()
    }

    /// The scales of the blocks. For a weight from [`new`](Self::new) they are `F16`, of the shape `[out, in / 32]`.
    pub fn scales(&self) -> Tensor {
        self.planes.scales.tensor()
    }

    /// Replaces the rows from `start` on, in place, so that a large weight can be made piece by piece.
    ///
    /// # Panics
    /// If `rows` has another format or width, or does not fit.
    #[track_caller]
    pub fn assign_rows(&self, start: usize, rows: &Self) {
        let _call = Call::enter("assign_rows");
        let ([own, given], count) = ([self.shape(), rows.shape()], rows.shape()[0]);
        if self.planes.blocks != rows.planes.blocks
            || own[1] != given[1]
            || start.saturating_add(count) > own[0]
        {
            misuse!(
                "rows in {:?} of the shape {given} do not fit from {start} on in {:?} of the shape {own}",
                rows.format,
                self.format
            );
        }
        let guard = Guard::for_op(self.planes.codes.tensor().device());
        for ((_, own), (_, given)) in self.planes.named().zip(rows.planes.named()) {
            own.assign_at(0, start, given);
        }
        crate::error::or_panic(guard.finish(()));
    }

    /// The values that it stands for, as `F32`.
    #[track_caller]
    pub fn dequantize(&self) -> Tensor {
        self.planes().dequantize()
    }

    /// Its buffers, each under the name that a checkpoint gives it.
    #[doc(hidden)]
    pub fn buffers(&self) -> impl Iterator<Item = (String, &Param)> {
        let format = self.format.map_or("affine".to_owned(), |it| it.to_string().to_lowercase());
        self.planes.named().map(move |(name, plane)| (format!("{format}.{name}"), plane))
    }
}
