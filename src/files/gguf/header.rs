//! The header of a GGUF file: its metadata, and where each tensor lies.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::files::kind::Kind;
use crate::files::source::Bytes;
use crate::files::stored::Stored;
use crate::files::weights::sealed::Encoding;
use crate::{BlockFormat, Error};

const MAGIC: &[u8] = b"GGUF";
/// The most values and tensors in a header, and the deepest that its arrays nest. A vocabulary of 262,144
/// tokens with their types and merges has about a million.
const MAX_ITEMS: u64 = 1 << 23;
const MAX_DEPTH: usize = 4;
/// A header does not give its length, so it is read this many bytes at a time.
const WINDOW: usize = 1 << 18;

/// A value of a file's metadata.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// Any integer. An unsigned one past `i64::MAX` wraps.
    Int(i64),
    /// A float of either width.
    Float(f64),
    /// A truth value.
    Bool(bool),
    /// Text, with U+FFFD for whatever is not UTF-8.
    Text(String),
    /// A list.
    Array(Vec<Value>),
}

impl Value {
    /// Its integer, if it is one.
    pub fn as_int(&self) -> Option<i64> {
        if let Self::Int(int) = self { Some(*int) } else { None }
    }

    /// Its number, if it is one.
    pub fn as_float(&self) -> Option<f64> {
        if let Self::Float(float) = self {
            Some(*float)
        } else {
            self.as_int().map(|int| int as f64)
        }
    }

    /// Its truth, if it has one.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(truth) = self { Some(*truth) } else { None }
    }

    /// Its text, if it is text.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// Its values, if it is a list.
    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(values) = self { Some(values) } else { None }
    }
}

pub(super) struct Header {
    pub(super) metadata: BTreeMap<String, Value>,
    pub(super) tensors: Vec<(String, Entry)>,
}

pub(super) struct Entry {
    pub(super) shape: Vec<usize>,
    pub(super) encoding: Encoding,
    pub(super) bytes: Range<usize>,
}

type Result<T> = std::result::Result<T, String>;

struct Reader<'a> {
    file: Bytes<'a>,
    position: usize,
    /// The bytes that were last read, and where they start.
    window: (Cow<'a, [u8]>, usize),
    /// Why the file could not be read.
    failure: Option<Error>,
    items: u64,
}

const TRUNCATED: &str = "it ends inside its header; it may be truncated";

impl Reader<'_> {
    fn take(&mut self, count: usize) -> Result<&[u8]> {
        let start = self.position;
        let end =
            start.checked_add(count).filter(|&end| end <= self.file.len()).ok_or(TRUNCATED)?;
        if end > self.window.1 + self.window.0.len() {
            let bytes = self.file.slice(start..end.saturating_add(WINDOW)).read();
            self.window = (bytes.map_err(|error| self.failure.insert(error).to_string())?, start);
        }
        self.position = end;
        Ok(&self.window.0[start - self.window.1..][..count])
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(*self.take(N)?.first_chunk().expect("that many were taken"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// The length of a list.
    fn count(&mut self) -> Result<u64> {
        let count = self.u64()?;
        self.items = self.items.saturating_add(count);
        if self.items > MAX_ITEMS {
            return Err(format!("its header is damaged, or past the limit of {MAX_ITEMS} values"));
        }
        Ok(count)
    }

    fn text(&mut self) -> Result<String> {
        let length = usize::try_from(self.u64()?).map_err(|_| TRUNCATED)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => Value::Int(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Int(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Int(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Int(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Int(self.u32()?.into()),
            5 => Value::Int(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::Text(self.text()?),
            9 if depth == MAX_DEPTH => {
                return Err(format!("its lists nest past the limit of {MAX_DEPTH}"));
            }
            9 => {
                let kind = self.u32()?;
                Value::Array(
                    (0..self.count()?)
                        .map(|_| self.value(kind, depth + 1))
                        .collect::<Result<_>>()?,
                )
            }
            10 | 11 => Value::Int(i64::from_le_bytes(self.bytes()?)),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(format!("its header is damaged: a value has the unknown type {kind}")),
        })
    }

    /// A tensor's entry, with its bytes counted from the start of the data.
    fn entry(&mut self) -> Result<(String, Entry)> {
        let (name, rank) = (self.text()?, self.u32()?);
        let fail = |reason: &str| format!("the tensor {name:?} {reason}");
        if rank > 4 {
            return Err(fail(&format!("has {rank} dimensions, and the format allows 4")));
        }
        let size = |_| self.u64().map(|size| usize::try_from(size).unwrap_or(usize::MAX));
        let mut shape: Vec<_> = (0..rank).map(size).collect::<Result<_>>()?;
        shape.reverse();
        let (encoding, start) = (encoding(self.u32()?).map_err(|why| fail(&why))?, self.u64()?);

        let (block, bytes) = match encoding {
            Encoding::Plain(stored) => (1, stored.bytes),
            Encoding::Blocks(format) => (format.block_len(), format.block_bytes()),
        };
        let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
        let count = count.filter(|count| (1..=i32::MAX as usize).contains(count));
        let count = count.filter(|_| shape.last().unwrap_or(&1).is_multiple_of(block));
        let count = count.ok_or_else(|| {
            fail(&format!(
                "has the shape {shape:?}, which is empty, past 2³¹ elements, or not whole blocks"
            ))
        })?;
        let start = usize::try_from(start).unwrap_or(usize::MAX);
        let bytes = start..start.saturating_add((count / block).saturating_mul(bytes));
        Ok((name, Entry { shape, encoding, bytes }))
    }
}

/// The encoding that has this number in a file.
fn encoding(number: u32) -> Result<Encoding> {
    let plain = |name| {
        Ok(Encoding::Plain(Stored::find(|it| it.safetensors == name).expect("it is in the table")))
    };
    let blocks = |format| Ok(Encoding::Blocks(format));
    let name = match number {
        0 => return plain("F32"),
        1 => return plain("F16"),
        30 => return plain("BF16"),
        2 => return blocks(BlockFormat::Q4_0),
        3 => return blocks(BlockFormat::Q4_1),
        6 => return blocks(BlockFormat::Q5_0),
        7 => return blocks(BlockFormat::Q5_1),
        8 => return blocks(BlockFormat::Q8_0),
        10 => return blocks(BlockFormat::Q2K),
        11 => return blocks(BlockFormat::Q3K),
        12 => return blocks(BlockFormat::Q4K),
        13 => return blocks(BlockFormat::Q5K),
        14 => return blocks(BlockFormat::Q6K),
        20 => return blocks(BlockFormat::Iq4Nl),
        23 => return blocks(BlockFormat::Iq4Xs),
        9 => "Q8_1",
        15..=19 => ["Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S"][number as usize - 15],
        21 => "IQ3_S",
        22 => "IQ2_S",
        24..=29 => ["I8", "I16", "I32", "I64", "F64", "IQ1_M"][number as usize - 24],
        34 => "TQ1_0",
        35 => "TQ2_0",
        39 => "MXFP4",
        _ => &format!("the type {number}"),
    };
    Err(format!(
        "is stored as {name}, which is not supported; use a file in Q2_K, Q3_K_M, IQ4_XS, Q4_K_M, Q4_0, Q5_K_M, Q6_K, Q8_0 or F16"
    ))
}

impl Header {
    pub(super) fn read(file: Bytes) -> crate::Result<Self> {
        if *file.slice(0..MAGIC.len()).read()? != *MAGIC {
            return Err(file.error(file.kind()?.map_or("it is not a GGUF file", Kind::advice)));
        }
        let mut reader = Reader {
            file,
            position: MAGIC.len(),
            window: Default::default(),
            failure: None,
            items: 0,
        };
        Self::parse(&mut reader)
            .map_err(|reason| reader.failure.unwrap_or_else(|| file.error(reason)))
    }

    fn parse(reader: &mut Reader) -> Result<Self> {
        match reader.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 2 | 3) => {
                return Err("it is big-endian".to_owned());
            }
            version => return Err(format!("it is of version {version}, and we read 2 and 3")),
        }
        let (tensor_count, mut metadata) = (reader.count()?, BTreeMap::new());
        for _ in 0..reader.count()? {
            let (key, kind) = (reader.text()?, reader.u32()?);
            metadata.insert(key, reader.value(kind, 0)?);
        }
        let mut tensors: Vec<_> =
            (0..tensor_count).map(|_| reader.entry()).collect::<Result<_>>()?;

        let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_int);
        let alignment =
            alignment.and_then(|it| u16::try_from(it).ok()).filter(|it| it.is_power_of_two());
        let alignment =
            alignment.ok_or("its `general.alignment` is no power of two under 65,536")?;
        let data = reader.position.next_multiple_of(alignment.into());
        for (name, Entry { bytes, .. }) in &mut tensors {
            *bytes = bytes.start.saturating_add(data)..bytes.end.saturating_add(data);
            if bytes.end > reader.file.len() {
                return Err(format!(
                    "the tensor {name:?} ends past its {} bytes; it may be truncated",
                    reader.file.len()
                ));
            }
        }
        Ok(Self { metadata, tensors })
    }
}
