//! What the Hub says of a file, and whether some bytes are that file.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use ring::digest::{self, Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

use crate::client::{self, Response, header};
use crate::failure::Failure;
use crate::name::{is_hex, is_plain_name};

pub(crate) struct Metadata {
    /// A plain file server names none.
    pub(crate) commit: Option<String>,
    /// The name of its blob and of its lock, which is the Hub's ETag.
    pub(crate) blob: String,
    pub(crate) size: Option<u64>,
    /// In hexadecimal: the SHA-256 of a large file, or Git's SHA-1 of a small one.
    pub(crate) checksum: Option<String>,
}

impl Metadata {
    /// From the answer to a HEAD request for `file`.
    pub(crate) fn new(file: &str, response: &Response) -> Result<Self, Failure> {
        let commit = client::commit(response);
        if commit.is_none() {
            refuse_web_page(response)?;
        }
        let etag = header(response, "x-linked-etag").or(header(response, "etag"));
        let etag = etag.map(|it| it.trim_start_matches("W/").trim_matches('"'));
        let length = header(response, "content-length").filter(|_| response.status().is_success());
        let size = header(response, "x-linked-size").or(length).and_then(|it| it.parse().ok());
        // The ETag of Xet storage looks like a SHA-256, and is another hash.
        let is_checksum = |it: &&str| {
            is_hex(it) && [40, 64].contains(&it.len()) && header(response, "x-xet-hash") != Some(it)
        };
        let checksum = etag.filter(|_| commit.is_some()).filter(is_checksum).map(str::to_owned);
        let blob = match etag.filter(|it| commit.is_some() && is_plain_name(it)) {
            Some(etag) => etag.to_owned(),
            // Another server's ETag may be the same for two files, or be missing.
            None => {
                let facts = (file, &commit, etag, size, header(response, "last-modified"));
                hex(digest::digest(&SHA256, format!("{facts:?}").as_bytes()))
            }
        };
        // Some servers answer HEAD with a length of 0 whatever the file.
        Ok(Self { commit, blob, size: size.filter(|&it| it > 0), checksum })
    }

    /// Whether there is a file at `path`, and of the right size.
    pub(crate) fn has_size_of(&self, path: &Path) -> bool {
        path.metadata()
            .is_ok_and(|it| it.is_file() && self.size.is_none_or(|size| size == it.len()))
    }

    /// Whether the file at `path` has the right size and checksum.
    pub(crate) fn describes(&self, path: &Path) -> io::Result<bool> {
        let (true, Some(checksum)) = (self.has_size_of(path), &self.checksum) else {
            return Ok(self.has_size_of(path));
        };
        let file = File::open(path)?;
        let mut hashes = vec![Context::new(&SHA256)];
        if checksum.len() == 40 {
            // Some mirrors hash the contents without Git's header.
            hashes = vec![Context::new(&SHA1); 2];
            hashes[0].update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
        }
        let mut reader = BufReader::with_capacity(1 << 20, file);
        while let chunk @ [_, ..] = reader.fill_buf()? {
            let length = chunk.len();
            hashes.iter_mut().for_each(|hash| hash.update(chunk));
            reader.consume(length);
        }
        Ok(hashes.into_iter().any(|hash| hex(hash.finish()) == *checksum))
    }
}

pub(crate) fn refuse_web_page(response: &Response) -> Result<(), Failure> {
    match header(response, "content-type").is_some_and(|it| it.starts_with("text/html")) {
        true => {
            Err(Failure::invalid("the server sent a web page; the network may need signing in"))
        }
        false => Ok(()),
    }
}

pub(crate) fn hex(digest: digest::Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
