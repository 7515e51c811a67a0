//! Large weights, loaded piece by piece from a safetensors or a GGUF file. Each piece is converted or quantised
//! on its own, so loading takes little more memory than its result, and can be spread over frames.
//!
//! ```no_run
//! use torch::weights::{Loading, Storage};
//!
//! let file = torch::safetensors::SafeTensors::open("model.safetensors")?;
//! let mut loading = Loading::new(&file, &["lm_head.weight"], Storage::Quantized(torch::Quantization::Int4))?;
//! while !loading.is_done() {
//!     loading.advance(&file, 1 << 20)?; // once a frame
//! }
//! let weight = loading.finish(&file)?;
//! # Ok::<(), torch::Error>(())
//! ```

pub use torch_runtime::Weight;

use self::sealed::{Encoding, InFile};
use super::source::Bytes;
use crate::__private::FileVersion;
use crate::{BlockFormat, DType, Error, MAX_RANK, Quantization, Quantized, Result, Shape, Tensor};
use crate::{escape, lift, try_scope};

/// A piece has at most this many elements, and at most a share of its weight unless that is small.
const MAX_PIECE: usize = 1 << 21;
const MIN_PIECE: usize = 1 << 14;
const MIN_PIECES: usize = 128;

/// An open [`SafeTensors`](crate::safetensors::SafeTensors) or [`Gguf`](crate::gguf::Gguf).
pub trait WeightFile: sealed::File {}

pub(super) mod sealed {
    pub trait File {
        fn tensor(&self, name: &str) -> crate::Result<InFile<'_>>;
    }

    /// A tensor as a file has it. Its bytes are known to fit its shape.
    pub struct InFile<'a> {
        pub shape: &'a [usize],
        pub encoding: Encoding,
        pub bytes: super::Bytes<'a>,
    }

    #[derive(Clone, Copy)]
    pub enum Encoding {
        Plain(&'static crate::files::stored::Stored),
        Blocks(crate::BlockFormat),
    }
}

/// What a file's floats become on the GPU. A matrix that the file has in blocks stays as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// `F32` or `F16`.
    Float(DType),
    /// Blocks. This takes a matrix whose rows are a multiple of 32 long.
    Quantized(Quantization),
}

/// A weight on its way to the default device. Give each call the same file.
///
/// Rows that went into a dropped encoder, a cancelled job or a dry run are loaded again by the next call.
#[derive(Debug)]
#[must_use]
pub struct Loading {
    /// Each tensor, with the version of its file when loading began.
    names: Vec<(String, Option<FileVersion>)>,
    progress: Progress,
    /// For each call of `advance`, where it began, and a number that was computed beside its rows and from the last
    /// call's number. So that has no value if those rows, or any before them, were never written.
    receipts: Vec<(Progress, Tensor)>,
    storage: Storage,
    weight: Weight,
    /// Where each row goes, unless they keep their order.
    places: Option<Vec<u32>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    /// The tensor that is next, and how many of its rows are done.
    tensor: usize,
    rows_taken: usize,
    /// How many rows of the weight are done.
    rows_filled: usize,
}

impl Loading {
    /// Allocates the weight that these tensors make end to end, as the projections of queries, keys and values may.
    ///
    /// # Errors
    /// [`Error::File`] if one is missing, holds no floats, or differs from the first in its format or in the
    /// size of a row. Also those of a `try` scope.
    ///
    /// # Panics
    /// If there is no name.
    #[track_caller]
    pub fn new(
        file: &(impl WeightFile + ?Sized),
        names: &[impl AsRef<str>],
        storage: Storage,
    ) -> Result<Self> {
        assert!(!names.is_empty(), "Loading::new: it needs the name of at least one tensor");
        let first = file.tensor(names[0].as_ref())?;
        let (mut rows, mut versions) = (0_usize, Vec::new());
        for name in names.iter().map(AsRef::as_ref) {
            let own = file.tensor(name)?;
            versions.push((name.to_owned(), own.bytes.version()));
            let fail =
                |reason: String| Err(own.bytes.error(format!("the tensor {name:?} {reason}")));
            rows = rows.saturating_add(own.shape.first().copied().unwrap_or(0));
            let (width, format) =
                (own.shape.iter().skip(1).product::<usize>(), own.format(storage));
            if !(1..=MAX_RANK).contains(&own.shape.len())
                || own.bytes.len() == 0
                || rows.saturating_mul(width) >> 31 > 0
            {
                return fail(format!("has the shape {:?}, which no weight can have", own.shape));
            } else if matches!(own.encoding, Encoding::Plain(it) if !it.dtype.is_floating_point()) {
                return fail("holds no floats".to_owned());
            } else if format
                .is_some_and(|it| own.shape.len() != 2 || !width.is_multiple_of(it.block_len()))
            {
                return fail(format!(
                    "has the shape {:?}, which is no matrix of whole blocks",
                    own.shape
                ));
            } else if own.shape[1..] != first.shape[1..] || format != first.format(storage) {
                return fail(format!(
                    "has other rows than {:?}, and cannot join it",
                    names[0].as_ref()
                ));
            }
        }
        let mut shape = Shape::from(first.shape);
        shape[0] = rows;
        let weight = match (first.format(storage), storage) {
            (None, Storage::Float(dtype)) => Weight::Float(try_scope!(crate = crate, {
                escape!(crate::scalar(0).to_dtype(dtype).expand(shape))
            })?),
            (format, _) => Weight::Blocks(Quantized::zeros(
                format.expect("it is quantised"),
                [rows, shape[1]],
            )?),
        };
        let (progress, receipts) = (Progress::default(), Vec::new());
        Ok(Self { names: versions, progress, receipts, storage, weight, places: None })
    }

    /// Puts the rows in another order: row `i` of the tensors, end to end, becomes the weight's row `place(i)`.
    /// A product's kernel can go on to combine the results of two rows that are side by side.
    ///
    /// # Panics
    /// If a row has been loaded already, or the places are not each row once.
    #[track_caller]
    pub fn reordered(self, place: impl Fn(usize) -> usize) -> Self {
        let rows = self.weight.shape()[0];
        let mut is_free = vec![true; rows];
        assert_eq!(self.progress.rows_filled, 0, "Loading::reordered: it has begun to load");
        let places = (0..rows).map(place).map(|at| {
            let was_free = is_free.get_mut(at).is_some_and(std::mem::take);
            assert!(
                was_free,
                "Loading::reordered: row {at} is named twice, or is not among {rows}"
            );
            at as u32
        });
        Self { places: Some(places.collect()), ..self }
    }

    /// Whether every row is there.
    pub fn is_done(&self) -> bool {
        self.progress.tensor == self.names.len()
    }

    /// Loads about this many `bytes` of the file, and at least a row. It gives how many it took, and does not
    /// wait for the GPU. After an error it can be tried again.
    pub fn advance(&mut self, file: &(impl WeightFile + ?Sized), bytes: usize) -> Result<usize> {
        let (shape, mut taken) = (self.weight.shape(), 0);
        let piece =
            (shape.numel() / MIN_PIECES).clamp(MIN_PIECE, MAX_PIECE) / (shape.numel() / shape[0]);
        self.check_receipts()?;
        while let Some((name, version)) =
            self.names.get(self.progress.tensor).filter(|_| taken == 0 || taken < bytes)
        {
            let (own, name) = (file.tensor(name)?, name.clone());
            if version.zip(own.bytes.version()).is_some_and(|(then, now)| then != now) {
                return Err(own
                    .bytes
                    .error("it has changed since this weight began to load; start it again"));
            }
            let (row_bytes, first) = (own.bytes.len() / own.shape[0], self.progress.rows_taken);
            let count = piece.min((bytes - taken) / row_bytes).clamp(1, own.shape[0] - first);
            let rows = own.bytes.slice(first * row_bytes..(first + count) * row_bytes).read()?;
            let mut sizes = Shape::from(own.shape);
            sizes[0] = count;
            self.write(
                &name,
                &InFile { shape: &sizes, bytes: Bytes::in_memory(own.bytes.path, &rows), ..own },
            )?;

            taken += rows.len();
            self.progress.rows_filled += count;
            self.progress.rows_taken = (first + count) % own.shape[0];
            self.progress.tensor += usize::from(self.progress.rows_taken == 0);
        }
        Ok(taken)
    }

    /// Goes back to the first row whose work was dropped, and adds the receipt of the work that follows.
    fn check_receipts(&mut self) -> Result<()> {
        loop {
            let last = self.receipts.last();
            let next = try_scope!(crate = crate, {
                escape!(last.map_or(crate::scalar(0), |(_, receipt)| lift!(receipt)) + 1)
            });
            match (next, last) {
                (
                    Err(
                        Error::Discarded { .. }
                        | Error::OutOfOrder { .. }
                        | Error::Cancelled { .. }
                        | Error::DryRun,
                    ),
                    Some(&(before, _)),
                ) => {
                    self.progress = before;
                    self.receipts.pop();
                }
                (Ok(_) | Err(Error::NotSubmitted { .. } | Error::Unfinished { .. }), _)
                    if self.is_done() =>
                {
                    return Ok(());
                }
                (next, _) => {
                    return next.map(|receipt| self.receipts.push((self.progress, receipt)));
                }
            }
        }
    }

    /// Loads what is left.
    pub fn finish(mut self, file: &(impl WeightFile + ?Sized)) -> Result<Weight> {
        self.advance(file, usize::MAX)?;
        Ok(self.weight)
    }

    fn write(&mut self, name: &str, piece: &InFile) -> Result<()> {
        let rows = match (piece.encoding, self.storage) {
            (Encoding::Blocks(format), _) => {
                let shape = [piece.shape[0], piece.shape[1]];
                Weight::Blocks(Quantized::from_bytes(format, shape, &piece.bytes.read()?)?)
            }
            (Encoding::Plain(stored), storage) => {
                if let Storage::Float(dtype) = storage
                    && let Some(value) = stored.first_misfit(piece.bytes, dtype)?
                {
                    return Err(Error::file(
                        piece.bytes.path,
                        format!("the tensor {name:?} holds {value:?}, which {dtype} cannot"),
                    ));
                }
                Weight::Float(stored.upload(piece.bytes, piece.shape)?)
            }
        };
        let (start, count) = (self.progress.rows_filled, piece.shape[0]);
        try_scope!(crate = crate, {
            let rows = match (&rows, self.storage) {
                (Weight::Float(floats), Storage::Quantized(how)) => {
                    Weight::Blocks(Quantized::new(floats, how))
                }
                _ => rows.clone(),
            };
            let places =
                self.places.as_ref().map(|all| crate::tensor(&all[start..][..count], [count]));
            match (&mut self.weight, &rows, places) {
                (Weight::Float(whole), Weight::Float(rows), None) => {
                    whole.assign_at(0, start, rows)
                }
                (Weight::Float(whole), Weight::Float(rows), Some(places)) => {
                    whole.assign(places.scope().lift(&*whole).index_copy(0, places, rows));
                }
                (Weight::Blocks(whole), Weight::Blocks(rows), None) => {
                    whole.assign_rows(start, rows)
                }
                (Weight::Blocks(whole), Weight::Blocks(rows), Some(places))
                    if whole.format() == rows.format() =>
                {
                    for ((_, plane), (_, own)) in whole.buffers().zip(rows.buffers()) {
                        plane.assign(places.scope().lift(plane).index_copy(0, places, own));
                    }
                }
                _ => panic!("Loading::advance: it was given another file"),
            }
        })
    }
}

impl InFile<'_> {
    /// The format that it has on the GPU, unless it is floats there.
    fn format(&self, storage: Storage) -> Option<BlockFormat> {
        match (self.encoding, storage) {
            (Encoding::Blocks(format), _) => Some(format),
            (_, Storage::Quantized(quantization)) => Some(quantization.format()),
            (_, Storage::Float(_)) => None,
        }
    }
}
