//! Reads a model's file, and the files beside it that hold its weights.

use std::collections::HashMap;
use std::path::Path;
use std::{fs, io};

use prost::bytes::Bytes;
use torch::__private::read_file;

use super::proto::Entry;
use crate::error::ensure;

/// The limit of a protocol buffer.
const MAX_MODEL_BYTES: u64 = 1 << 31;

/// Gives the contents of a file that a model names.
pub(crate) type DataSource<'a> = &'a mut dyn FnMut(&str) -> io::Result<Vec<u8>>;

pub(crate) fn read_model(path: &Path) -> io::Result<Vec<u8>> {
    match fs::metadata(path)?.len() {
        ..MAX_MODEL_BYTES => read_file(path),
        _ => Err(io::Error::other("it is past the limit of 2 GiB; save it with external data")),
    }
}

/// Reads the files in the folder of the model at `path`.
pub(crate) fn beside(path: &Path) -> impl FnMut(&str) -> io::Result<Vec<u8>> {
    move |location| {
        let path = std::path::absolute(path)?;
        let folder = path.parent().unwrap_or(&path).canonicalize()?;
        let file = folder.join(location).canonicalize()?;
        // In Hugging Face's cache, a model and its data are both links into `blobs`, or into folders in that.
        let model = path.canonicalize()?;
        let blobs = model.ancestors().skip(1).take(2).find(|it| it.ends_with("blobs"));
        let is_inside = file.starts_with(&folder)
            || file.parent() == model.parent()
            || blobs.is_some_and(|blobs| file.starts_with(blobs));
        match is_inside && file.is_file() {
            true => read_file(&file),
            false => Err(io::Error::other("it is no file inside the model's folder")),
        }
    }
}

/// Each file is read once.
pub(super) struct ExternalFiles<'a> {
    source: DataSource<'a>,
    contents: HashMap<String, Bytes>,
}

impl<'a> ExternalFiles<'a> {
    pub(super) fn new(source: DataSource<'a>) -> Self {
        Self { source, contents: HashMap::new() }
    }

    /// The bytes of the tensor that has these `external_data`.
    pub(super) fn slice(&mut self, entries: &[Entry], needed: u64) -> Result<Bytes, String> {
        let entry = |key| entries.iter().find(|it| it.key == key).map(|it| it.value.as_str());
        let number = |key, default| {
            let parsed = entry(key).map_or(Ok(default), str::parse::<u64>);
            parsed.map_err(|_| format!("the {key} of its external data is no number"))
        };
        let location = entry("location").ok_or("its external data has no location")?;
        let (start, length) = (number("offset", 0)?, number("length", needed)?);
        // A model is checked by the rules of every system, whichever it runs on.
        let climbs = location.split(['/', '\\']).any(|part| part == ".." || part.contains(':'));
        ensure!(
            !climbs && !location.starts_with(['/', '\\']),
            "its external data {location:?} is outside the model's folder"
        );
        if !self.contents.contains_key(location) {
            let contents = (self.source)(location).map_err(|error| {
                format!("its external data {location:?} cannot be read: {error}")
            })?;
            self.contents.insert(location.to_owned(), contents.into());
        }
        let (contents, end) = (&self.contents[location], start.saturating_add(length));
        ensure!(
            end <= contents.len() as u64,
            "its external data {location:?} has {} bytes and needs {end}; it may be truncated",
            contents.len()
        );
        Ok(contents.slice(start as usize..end as usize))
    }
}
