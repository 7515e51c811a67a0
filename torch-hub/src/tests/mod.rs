//! Against a Hub of the tests' own.

mod downloads;
mod hub;
mod python;
mod requests;
mod revisions;

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use self::hub::Hub;
use crate::Repository;
use crate::settings::Settings;

const MODEL: &[&str] = &["config.json", "weights.bin"];

/// A Hub, and a user with an empty cache.
struct World {
    hub: Hub,
    home: tempfile::TempDir,
    variables: Vec<(&'static str, String)>,
}

impl World {
    fn new() -> Self {
        let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
        let variables = vec![
            ("HF_ENDPOINT", hub.endpoint.clone()),
            ("HF_HOME", home.path().display().to_string()),
        ];
        Self { hub, home, variables }
    }

    fn set(&mut self, name: &'static str, value: &str) {
        self.variables.insert(0, (name, value.to_owned()));
    }

    fn open(&self, name: &str) -> Repository {
        let settings =
            Settings::new(|name| Some(self.variables.iter().find(|it| it.0 == name)?.1.clone()));
        Repository::with(Settings { first_wait: Duration::ZERO, ..settings }, name).unwrap()
    }

    fn fetch(&self, name: &str, files: &[&str]) -> io::Result<PathBuf> {
        self.open(name).fetch(files)
    }

    /// Fetches the model, and checks that every byte is the commit's.
    #[track_caller]
    fn assert_gives(&self, name: &str, commit: &str) {
        let directory = self.fetch(name, MODEL).unwrap();
        for file in MODEL {
            assert!(
                fs::read_to_string(directory.join(file)).ok() == hub::contents(commit, file),
                "{file}"
            );
        }
    }

    #[track_caller]
    fn assert_fails(&self, name: &str, file: &str, kind: io::ErrorKind, words: &str) {
        let error = self.fetch(name, &[file]).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }

    /// A path in the model's part of the cache.
    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--a--b").join(path)
    }

    fn plant(&self, path: &str, bytes: &str) {
        fs::create_dir_all(self.cached(path).parent().unwrap()).unwrap();
        fs::write(self.cached(path), bytes).unwrap();
    }

    fn requests_with(&self, words: &str) -> usize {
        self.hub.state().requests.iter().filter(|it| it.contains(words)).count()
    }
}
