//! NumPy's `.npy` format, versions 1 to 3, in either byte order and in C or Fortran order.

use std::path::Path;

use super::kind::Kind;
use super::source::{Bytes, Source};
use super::stored::{Stored, download};
use crate::{Error, MAX_RANK, Result, Shape, Tensor, escape, try_scope};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit on the headers that it reads.
const MAX_HEADER_BYTES: usize = 10_000;
/// The magic, the version and the length come before a header.
const MAX_PREFIX_BYTES: usize = MAGIC.len() + 6;

struct Header {
    stored: &'static Stored,
    big_endian: bool,
    fortran_order: bool,
    shape: Vec<usize>,
}

/// Uploads an array to the default device. [`Element`](crate::Element) says which dtype it becomes.
pub fn load(path: impl AsRef<Path>) -> Result<Tensor> {
    upload(Source::open(path.as_ref())?.bytes())
}

/// Like [`load`], from the contents of a file. Errors call it `name`.
pub fn from_bytes(name: impl AsRef<Path>, bytes: &[u8]) -> Result<Tensor> {
    upload(Bytes::in_memory(name.as_ref(), bytes))
}

fn upload(file: Bytes) -> Result<Tensor> {
    let start = file.slice(0..MAX_PREFIX_BYTES + MAX_HEADER_BYTES).read()?;
    let (Header { stored, big_endian, fortran_order, mut shape }, data_start) =
        parse(&start, file.len()).map_err(|reason| file.error(reason))?;
    let read = |range| {
        let mut bytes = file.slice(data_start..file.len()).slice(range).read()?;
        if big_endian {
            bytes.to_mut().chunks_mut(stored.bytes).for_each(<[u8]>::reverse);
        }
        match stored.first_overflow(Bytes::in_memory(file.path, &bytes))? {
            Some(value) => {
                Err(file.error(format!("it holds {value:?}, which {} cannot", stored.dtype)))
            }
            None => Ok(bytes),
        }
    };
    if fortran_order {
        shape.reverse();
    }
    let tensor = (stored.upload_with)(&shape, &read).map_err(|error| match error {
        Error::OutOfRange { .. } => file.error(error),
        other => other,
    })?;
    match fortran_order {
        true => {
            try_scope!(crate = crate, <tensor> { escape!(tensor.permute((0..shape.len()).rev().collect::<Vec<_>>())) })
        }
        false => Ok(tensor),
    }
}

/// Saves a tensor. It blocks, and replaces the file only once the new one is whole.
pub fn save(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let stored = Stored::of(tensor);
    let sizes: String = tensor.shape().iter().map(|size| format!("{size},")).collect();
    let order = if stored.bytes == 1 { '|' } else { '<' };
    let mut header = format!(
        "{{'descr': '{order}{}', 'fortran_order': False, 'shape': ({sizes}), }}",
        stored.numpy.unwrap_or_default()
    )
    .into_bytes();
    // The data starts at a multiple of 64, after a newline.
    let before = MAGIC.len() + 4;
    header.resize((before + header.len() + 1).next_multiple_of(64) - before - 1, b' ');
    super::write_atomically(path.as_ref(), |append| {
        append(
            &[MAGIC, &[1, 0], &(header.len() as u16 + 1).to_le_bytes(), &header, b"\n"].concat(),
        )?;
        append(&download(tensor)?)
    })
}

/// The header and where the data starts, from the `start` of a file of `len` bytes.
fn parse(start: &[u8], len: usize) -> Result<(Header, usize), String> {
    let (length, rest) = match start.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (usize::from(u16::from_le_bytes([*a, *b])), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => {
            (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest)
        }
        Some([version @ (0 | 4..), ..]) => {
            return Err(format!("version {version} of the .npy format is not supported"));
        }
        Some(_) => return Err("it is truncated inside its header".to_owned()),
        None => {
            return Err(Kind::of(start).map_or("it is not a .npy file", Kind::advice).to_owned());
        }
    };
    if length > MAX_HEADER_BYTES {
        return Err(format!(
            "its header of {length} bytes is past the limit of {MAX_HEADER_BYTES}"
        ));
    }
    let (text, after) = rest.split_at_checked(length).ok_or("it is truncated inside its header")?;
    let header = parse_header(&String::from_utf8_lossy(text))?;
    let data_start = start.len() - after.len();
    let data_len = len - data_start;
    let needed = Shape::from(&header.shape).numel().saturating_mul(header.stored.bytes);
    if needed != data_len {
        let cause =
            if needed > data_len { "it may be truncated" } else { "it may hold several arrays" };
        return Err(format!(
            "the shape {:?} needs {needed} bytes of data, and it has {}; {cause}",
            header.shape, data_len
        ));
    }
    Ok((header, data_start))
}

/// The header is a Python dict with three keys, in any order.
fn parse_header(text: &str) -> Result<Header, String> {
    let text: String = text
        .chars()
        .filter(|c| !c.is_whitespace())
        .map(|c| if c == '"' { '\'' } else { c })
        .collect();
    let after = |key: &str| {
        text.split_once(&format!("'{key}':"))
            .map(|(_, rest)| rest)
            .ok_or(format!("its header has no `{key}`"))
    };
    let between = |key: &str, open: char, close: char| {
        Ok::<_, String>(
            after(key)?.strip_prefix(open).and_then(|rest| Some(rest.split_once(close)?.0)),
        )
    };

    let descr = between("descr", '\'', '\'')?.ok_or("arrays of records are not supported")?;
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let stored = Stored::find(|stored| stored.numpy == Some(code))
        .ok_or(format!("the element type {descr:?} is not supported"))?;
    let fortran_order = match after("fortran_order")? {
        rest if rest.starts_with("True") => true,
        rest if rest.starts_with("False") => false,
        _ => return Err("its `fortran_order` is neither True nor False".to_owned()),
    };
    // Python 2 wrote an L after each size.
    let sizes = between("shape", '(', ')')?.and_then(|sizes| {
        sizes.split_terminator(',').map(|size| size.trim_end_matches('L').parse().ok()).collect()
    });
    let shape: Vec<usize> = sizes.ok_or("its `shape` is not a tuple of sizes")?;
    if shape.len() > MAX_RANK {
        return Err(format!("it has {} dimensions, and the limit is {MAX_RANK}", shape.len()));
    }
    Ok(Header { stored, big_endian: descr.starts_with('>'), fortran_order, shape })
}
