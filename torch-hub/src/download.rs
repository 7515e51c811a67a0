//! The bytes of one file, over as many tries as they take.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ureq::http::StatusCode;

use crate::client::{Client, header};
use crate::failure::{Backoff, Failure};
use crate::metadata::{Metadata, refuse_web_page};

pub(crate) struct Download<'a> {
    pub(crate) client: &'a Client,
    pub(crate) url: &'a str,
    pub(crate) metadata: &'a Metadata,
    /// Where the bytes go. It may hold the first of them from an earlier run, and nobody else writes to it.
    pub(crate) partial: &'a Path,
}

impl Download<'_> {
    /// Succeeds only once the whole file is on the disk, and is what the Hub described.
    pub(crate) fn run(&self, name: &str) -> Result<(), Failure> {
        let shows_progress = self.client.settings.shows_progress;
        let bar = if shows_progress { ProgressBar::no_length() } else { ProgressBar::hidden() };
        let template = "{msg:18} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}";
        bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
        bar.set_message(name.to_owned());

        // The damage may be in what an earlier run left, so a second round starts from nothing.
        for _ in 0..2 {
            self.receive(&bar)?;
            if self.metadata.describes(self.partial).map_err(|it| self.disk(it))? {
                bar.finish();
                return Ok(());
            }
            fs::remove_file(self.partial).map_err(|it| self.disk(it))?;
        }
        Err(Failure::invalid(
            "twice, what arrived did not have the size and checksum that the server gave",
        ))
    }

    /// A stalled body looks like a slow one. So each try has a time limit, and the next goes on where it stopped.
    fn receive(&self, bar: &ProgressBar) -> Result<(), Failure> {
        let settings = &self.client.settings;
        let (mut patience, mut backoff) =
            (settings.download_timeout, Backoff::new(settings.first_wait));
        let mut furthest = self.received();
        while let Err(failure) = self.go_on(patience, bar) {
            let is_connection = matches!(failure, Failure::Connection(_));
            if is_connection && self.received() > furthest {
                (furthest, backoff.retries) = (self.received(), 0);
                continue;
            }
            backoff.wait(failure)?;
            // A server that cannot resume needs the time to send it all.
            if is_connection && self.received() > 0 {
                patience = (patience * 2).min(settings.download_timeout * 32);
            }
        }
        Ok(())
    }

    fn received(&self) -> u64 {
        self.partial.metadata().map_or(0, |it| it.len())
    }

    /// One try.
    fn go_on(&self, patience: Duration, bar: &ProgressBar) -> Result<(), Failure> {
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(self.partial)
            .map_err(|it| self.disk(it))?;
        let known = self.received();
        if self.metadata.size.is_some_and(|size| known >= size) {
            return file.sync_all().map_err(|it| self.disk(it));
        }
        let response =
            self.client.get(self.url, known, patience).map_err(|failure| match failure {
                Failure::NoFile { .. } => Failure::Final(
                    ErrorKind::Other,
                    "the server lists it, and then answers 404".to_owned(),
                ),
                other => other,
            })?;
        let follows = header(&response, "content-range")
            .is_none_or(|it| it.starts_with(&format!("bytes {known}-")));
        let start_again = || File::create(self.partial).map_err(|it| self.disk(it));
        let is_whole = match response.status() {
            StatusCode::PARTIAL_CONTENT if follows => false,
            StatusCode::OK => true,
            status => {
                start_again()?;
                return Err(Failure::Connection(format!(
                    "{status} does not go on from byte {known}"
                )));
            }
        };
        if !self.url.ends_with(".html") {
            refuse_web_page(&response)?;
        }
        let start = if is_whole { 0 } else { known };
        let announced = response.body().content_length().map(|rest| start.saturating_add(rest));
        let size = self.metadata.size.or(announced);
        if size.is_none()
            && self.metadata.checksum.is_none()
            && header(&response, "transfer-encoding").is_none()
        {
            return Err(Failure::invalid(
                "the server gives no size or checksum, so a part would pass for the whole",
            ));
        }
        if is_whole {
            file = start_again()?;
        }
        bar.set_position(start);
        size.inspect(|&size| bar.set_length(size));

        // One byte too many is enough to fail the check of the size.
        let limit = size.map_or(u64::MAX, |size| (size - start).saturating_add(1));
        let (mut body, mut chunk) =
            (response.into_body().into_reader().take(limit), vec![0; 1 << 16]);
        loop {
            match body.read(&mut chunk).map_err(|error| Failure::Connection(error.to_string()))? {
                0 => break,
                length => file.write_all(&chunk[..length]).map_err(|it| self.disk(it))?,
            }
            bar.set_position(limit - body.limit() + start);
        }
        match size {
            Some(size) if self.received() < size => Err(Failure::Connection(format!(
                "it ended after {} of {size} bytes",
                self.received()
            ))),
            _ => file.sync_all().map_err(|it| self.disk(it)),
        }
    }

    fn disk(&self, error: std::io::Error) -> Failure {
        Failure::disk(self.partial, error)
    }
}
