//! A file's settings. Each is read as its type, or known to be harmless, or refused by name.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::harmless;

pub(crate) struct Settings {
    /// What errors call them.
    place: String,
    /// Those that nothing has read yet. A key that is null is not set.
    left: Map<String, Value>,
}

impl Settings {
    pub(super) fn new(place: &str, keys: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self {
            place: place.to_owned(),
            left: keys.into_iter().filter(|it| !it.1.is_null()).collect(),
        }
    }

    /// No settings, for the place of a table that is not there.
    pub(crate) fn empty(&self) -> Self {
        Self::new(&self.place, [])
    }

    /// Gives a key this value, for a later reader.
    pub(crate) fn set(&mut self, key: &str, value: Option<Value>) {
        self.left.extend(value.map(|value| (key.to_owned(), value)));
    }

    /// Moves a family's own key, if that is set, to the one that all families are read by.
    pub(crate) fn rename(&mut self, own: &str, usual: &str) {
        let value = self.left.remove(own);
        self.set(usual, value);
    }

    /// Drops the keys that change no result in one family. They are listed as in [`harmless`].
    pub(crate) fn ignore(&mut self, keys: &str) {
        self.left.retain(|key, _| !harmless::is_among(key, &[keys]));
    }

    /// A list with an entry for each layer.
    pub(crate) fn for_each_layer<T: DeserializeOwned>(
        &mut self,
        key: &str,
        layers: usize,
    ) -> Result<Option<Vec<T>>, String> {
        match self.take::<Vec<T>>(key)? {
            Some(all) if all.len() != layers => Err(self.miscounted(key, all.len(), layers)),
            all => Ok(all),
        }
    }

    pub(super) fn miscounted(&self, key: &str, entries: usize, layers: usize) -> String {
        format!("{key} in {} has {entries} entries for {layers} layers", self.place)
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, String> {
        let Some(value) = self.left.remove(key) else { return Ok(None) };
        // Some tools write the size 2 as 2.0.
        let whole = value.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 1e15);
        let typed = serde_json::from_value(whole.map_or(value, |it| Value::from(it as i64)));
        typed.map_err(|error| format!("{key} in {} is wrong: {error}", self.place))
    }

    pub(super) fn need<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, String> {
        self.take(key)?.ok_or_else(|| format!("{} has no {key}", self.place))
    }

    /// A number that must be above 0.
    pub(crate) fn positive(&mut self, key: &str, default: Option<f64>) -> Result<f64, String> {
        let number = match default {
            Some(default) => self.take(key)?.unwrap_or(default),
            None => self.need(key)?,
        };
        if number > 0.0 { Ok(number) } else { Err(self.unsupported(key, number)) }
    }

    /// Settings that lie inside one key. An empty table is none.
    pub(crate) fn table(&mut self, key: &str) -> Result<Option<Self>, String> {
        let table = self.take::<Map<_, _>>(key)?.filter(|it| !it.is_empty());
        Ok(table.map(|it| Self::new(&format!("{}'s {key}", self.place), it)))
    }

    /// Refuses any value of a key but the one that we implement.
    pub(crate) fn only(&mut self, key: &str, usual: impl Into<Value>) -> Result<(), String> {
        let usual = usual.into();
        match self.left.remove(key) {
            Some(own) if own != usual && (!own.is_number() || own.as_f64() != usual.as_f64()) => {
                Err(self.unsupported(key, own))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn unsupported(&self, key: &str, value: impl Into<Value>) -> String {
        format!("{key} in {} is {}, which is not supported", self.place, value.into())
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.left.keys().map(String::as_str)
    }

    /// Refuses the keys that are left, but for the harmless ones.
    pub(crate) fn finish(self) -> Result<(), String> {
        let unknown: Vec<_> = self.keys().filter(|key| !harmless::is_key(key)).take(8).collect();
        if unknown.is_empty() {
            return Ok(());
        }
        Err(format!(
            "{} sets {}, which may change the result and is not supported; remove what does not",
            self.place,
            unknown.join(" and ")
        ))
    }
}
