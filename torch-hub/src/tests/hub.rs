//! A Hub on loopback with the model `a/b`, which answers as the real one does until it is told to go wrong.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use crate::metadata::hex;

pub(super) const FIRST: &str = "1111111111111111111111111111111111111111";
pub(super) const SECOND: &str = "2222222222222222222222222222222222222222";

/// What a commit has for a file. `weights.bin` is a large file, whose bytes are on another server.
pub(super) fn contents(commit: &str, file: &str) -> Option<String> {
    let version = &commit[..1];
    match file {
        "config.json" => Some(format!("{{\"version\": {version}}}")),
        "weights.bin" => Some((0..2000).map(|at| format!("{version}:{at} ")).collect()),
        "onnx/same.txt" => Some("the same in both".to_owned()),
        _ => None,
    }
}

pub(super) fn etag(commit: &str, file: &str) -> String {
    let text = contents(commit, file).unwrap();
    hex(match file {
        "weights.bin" => digest(&SHA256, text.as_bytes()),
        _ => digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0{text}", text.len()).as_bytes()),
    })
}

pub(super) enum Fault {
    /// This status and these headers, and no body.
    Answer(&'static str),
    /// No length, and only this many bytes.
    EndsAfter(usize),
    /// This many bytes, and then silence.
    StallsAfter(usize),
    /// The right number of wrong bytes.
    Zeros,
    IgnoresRange,
    /// Half of the body, and the rest once [`Hub::release`] is called.
    Held,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) has_moved: bool,
    pub(super) is_down: bool,
    /// Whether it is a plain file server, with no commits, ETags or redirects.
    pub(super) is_plain: bool,
    /// For the next HEAD requests, and the next requests for a body.
    pub(super) head_faults: VecDeque<Fault>,
    pub(super) body_faults: VecDeque<Fault>,
    /// Each with its headers, in lower case.
    pub(super) requests: Vec<String>,
    pub(super) bodies_sent: usize,
    is_released: bool,
}

#[derive(Clone)]
pub(super) struct Hub {
    pub(super) endpoint: String,
    storage: String,
    state: Arc<(Mutex<State>, Condvar)>,
}

impl Hub {
    pub(super) fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] =
            [0, 1].map(|at| format!("http://{}", listeners[at].local_addr().unwrap()));
        let hub = Self { endpoint, storage, state: Arc::default() };
        for listener in listeners {
            let hub = hub.clone();
            thread::spawn(move || {
                for stream in listener.incoming() {
                    let hub = hub.clone();
                    thread::spawn(move || hub.serve(stream.unwrap()));
                }
            });
        }
        hub
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.0.lock().unwrap()
    }

    pub(super) fn wait_until(&self, is_ready: impl Fn(&State) -> bool) {
        let limit = std::time::Duration::from_secs(300);
        let waited = self.state.1.wait_timeout_while(self.state(), limit, |it| !is_ready(it));
        assert!(!waited.unwrap().1.timed_out(), "the request never came");
    }

    pub(super) fn release(&self) {
        self.state().is_released = true;
        self.state.1.notify_all();
    }

    /// Answers one request, which may come through the SOCKS 5 handshake.
    fn serve(&self, mut stream: TcpStream) -> std::io::Result<()> {
        let mut reader = BufReader::new(stream.try_clone()?);
        let mut request = String::new();
        if reader.fill_buf()?.first() == Some(&5) {
            let mut take = |count| {
                let mut bytes = vec![0; count];
                reader.read_exact(&mut bytes).map(|()| bytes)
            };
            let methods = take(2)?[1];
            take(methods.into())?;
            stream.write_all(&[5, 0])?;
            let start = take(5)?;
            let is_name = start[3] == 3;
            take(if is_name { usize::from(start[4]) + 2 } else { 5 })?;
            stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
            request = format!("\nsocks: {}", if is_name { "name" } else { "address" });
        }
        let lines: Vec<_> =
            reader.lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
        let request = lines.join("\n").to_lowercase() + &request;
        let (head, body, fault) = {
            let mut state = self.state();
            if state.is_down {
                return Ok(());
            }
            state.requests.push(request.clone());
            self.answer(&mut state, &request)
        };
        self.state.1.notify_all();
        write!(stream, "HTTP/1.1 {}\r\nconnection: close\r\n\r\n", head.replace('\n', "\r\n"))?;
        match fault {
            Some(Fault::StallsAfter(count)) => {
                stream.write_all(&body[..count])?;
                stream.read(&mut [0]).map(drop)
            }
            Some(Fault::Held) => {
                stream.write_all(&body[..body.len() / 2])?;
                self.wait_until(|state| state.is_released);
                stream.write_all(&body[body.len() / 2..])
            }
            _ => stream.write_all(&body),
        }
    }

    fn answer(&self, state: &mut State, request: &str) -> (String, Vec<u8>, Option<Fault>) {
        let bare = |head: &str| (format!("{head}\ncontent-length: 0"), Vec::new(), None);
        let (is_head, path) =
            (request.starts_with("head"), request.split(' ').nth(1).unwrap_or(""));
        if is_head && let Some(Fault::Answer(head)) = state.head_faults.pop_front() {
            return bare(head);
        }
        if let Some(rest) = path.strip_prefix("/old/name/") {
            return bare(&format!("307 Moved\nlocation: /a/b/{rest}"));
        }
        let route = ["/a/b/resolve/", "/bytes/"].into_iter().find(|it| path.starts_with(it));
        let Some((revision, file)) = route.and_then(|it| path[it.len()..].split_once('/')) else {
            return bare("404 Not Found\nx-error-code: RepoNotFound");
        };
        let revisions = BTreeMap::from([
            ("main", if state.has_moved { SECOND } else { FIRST }),
            ("v1", FIRST),
            ("refs%2fpr%2f3", SECOND),
            (FIRST, FIRST),
            (SECOND, SECOND),
        ]);
        let Some(commit) = revisions.get(revision) else {
            return bare("404 Not Found\nx-error-code: RevisionNotFound");
        };
        let Some(mut body) = contents(commit, file).map(String::into_bytes) else {
            return bare(&format!(
                "404 Not Found\nx-error-code: EntryNotFound\nx-repo-commit: {commit}"
            ));
        };
        let (etag, size) = (etag(commit, file), body.len());
        if file == "weights.bin" && route != Some("/bytes/") && !state.is_plain {
            return bare(&format!(
                "302 Found\nx-repo-commit: {commit}\nx-linked-etag: \"{etag}\"\nx-linked-size: {size}\n\
                 location: {}/bytes/{commit}/{file}",
                self.storage
            ));
        }
        let details = match state.is_plain {
            true => format!("last-modified: {commit}"),
            false => format!("x-repo-commit: {commit}\netag: \"{etag}\""),
        };
        if is_head {
            return (format!("200 OK\n{details}\ncontent-length: {size}"), Vec::new(), None);
        }
        let (fault, mut head) = (state.body_faults.pop_front(), format!("200 OK\n{details}"));
        let range =
            request.lines().find_map(|it| it.strip_prefix("range: bytes=")?.strip_suffix('-'));
        if let Some(start) = range.filter(|_| !matches!(fault, Some(Fault::IgnoresRange))) {
            head = format!("206 Partial Content\ncontent-range: bytes {start}-{}/{size}", size - 1);
            body.drain(..start.parse::<usize>().unwrap());
        }
        state.bodies_sent += 1;
        match fault {
            Some(Fault::Answer(head)) => return bare(head),
            Some(Fault::EndsAfter(count)) => return (head, body[..count].to_vec(), None),
            Some(Fault::Zeros) => body.fill(0),
            _ => {}
        }
        (format!("{head}\ncontent-length: {}", body.len()), body, fault)
    }
}
