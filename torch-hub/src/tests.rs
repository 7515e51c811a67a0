//! Against a server of the test's own, which gives one prepared answer to each request.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpListener;
use std::path::Path;
use std::thread::{self, JoinHandle};

use super::{Settings, fetch_with};

const COMMIT: &str = "200 OK\r\nx-repo-commit: abc123\r\ncontent-length: 0\r\n\r\n";
const WHOLE: &str = "200 OK\r\ncontent-length: 10\r\n\r\n0123456789";
/// The connection then stays open, and silent.
const STALLED: &str = "200 OK\r\ncontent-length: 10\r\n\r\n0123";
const REST: &str = "206 Partial Content\r\ncontent-length: 6\r\n\r\n456789";
const BROKEN: &str = "500 Oops\r\ncontent-length: 0\r\n\r\n";

/// Settings with these variables too, and the requests that the server gets, in lower case.
fn serve(
    home: &Path,
    variables: &[(&str, &str)],
    answers: &'static [&str],
) -> (Settings, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (endpoint, home) =
        (format!("http://{}", listener.local_addr().unwrap()), home.display().to_string());
    let own = [("HF_ENDPOINT", &*endpoint), ("HF_HOME", &*home), ("HF_HUB_DOWNLOAD_TIMEOUT", "1")];
    let settings = Settings::new(|name| {
        own.iter().chain(variables).find(|it| it.0 == name).map(|it| it.1.to_owned())
    });
    let server = thread::spawn(move || {
        let mut open = Vec::new();
        let answer = |answer: &&str| {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty());
            let request = lines.collect::<Vec<_>>().join("\n").to_lowercase();
            write!(stream, "HTTP/1.1 {answer}").unwrap();
            open.push(stream);
            request
        };
        answers.iter().map(answer).collect()
    });
    (settings, server)
}

fn contents(settings: &Settings) -> std::io::Result<String> {
    std::fs::read_to_string(fetch_with(settings, "a/b", &["weights.bin"])?.join("weights.bin"))
}

#[test]
fn a_stalled_download_goes_on_where_it_stopped_and_is_then_cached() {
    let home = tempfile::tempdir().unwrap();
    let (settings, server) =
        serve(home.path(), &[("HF_TOKEN", "key")], &[COMMIT, STALLED, BROKEN, REST]);
    assert_eq!(contents(&settings).unwrap(), "0123456789");
    let last = server.join().unwrap().pop().unwrap();
    assert!(
        ["/a/b/resolve/abc123/weights.bin", "range: bytes=4-", "bearer key"]
            .iter()
            .all(|it| last.contains(it)),
        "{last}"
    );
    assert_eq!(contents(&Settings { is_offline: true, ..settings }).unwrap(), "0123456789");
}

#[test]
fn a_later_run_resumes_or_starts_again_as_the_server_can() {
    for second in [&[COMMIT, REST], &[COMMIT, WHOLE]] {
        let home = tempfile::tempdir().unwrap();
        let (settings, _) = serve(home.path(), &[], &[COMMIT, STALLED, BROKEN, BROKEN, BROKEN]);
        assert!(contents(&settings).unwrap_err().to_string().contains("weights.bin of a/b"));
        let (settings, server) = serve(
            home.path(),
            &[("HF_TOKEN", "key"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")],
            second,
        );
        assert_eq!(contents(&settings).unwrap(), "0123456789");
        let last = server.join().unwrap().pop().unwrap();
        assert!(last.contains("range: bytes=4-") && !last.contains("authorization"), "{last}");
    }
}

#[test]
fn a_web_page_is_not_kept_and_an_absent_file_is_asked_for_once() {
    const PAGE: &str =
        "200 OK\r\ncontent-type: text/html; charset=utf-8\r\ncontent-length: 6\r\n\r\n<html>";
    const ABSENT: &str = "404 Not Found\r\ncontent-length: 0\r\n\r\n";
    let home = tempfile::tempdir().unwrap();
    let (settings, _) = serve(home.path(), &[], &[COMMIT, PAGE, COMMIT, WHOLE, ABSENT]);
    assert!(contents(&settings).unwrap_err().to_string().contains("a web page"));
    assert_eq!(contents(&settings).unwrap(), "0123456789");
    for _ in 0..2 {
        assert_eq!(
            fetch_with(&settings, "a/b", &["other.json"]).unwrap_err().kind(),
            ErrorKind::NotFound
        );
    }
    assert_eq!(
        fetch_with(&settings, "a/b", &["../c"]).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

#[test]
fn a_tilde_is_the_users_home() {
    let settings = Settings::new(|name| (name == "HF_HOME").then(|| "~/models".to_owned()));
    assert_eq!(settings.cache, std::env::home_dir().unwrap().join("models/hub"));
}
