//! Jinja as transformers sets it up, which is what chat templates are written for.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

/// How deep a value may nest in `tojson`. A namespace can hold itself.
const MAX_DEPTH: usize = 64;

fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

pub(super) fn environment() -> Environment<'static> {
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_unknown_method_callback(method);
    jinja.add_function("raise_exception", |reason: String| Err::<(), _>(invalid(reason)));
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_filter("tojson", tojson);
    // Python's answers, where MiniJinja has others.
    jinja.add_test("iterable", |it: &Value| !it.is_none() && it.try_iter().is_ok());
    jinja.add_test("sequence", |it: &Value| it.is_undefined() || it.len().is_some());
    for name in ["length", "count"] {
        jinja.add_filter(name, |it: &Value| match it.is_undefined() {
            true => Ok(0),
            false => minijinja::filters::length(it),
        });
    }
    jinja
}

/// A template with `\n` for every line end, and with plain blocks for those that mark replies for training.
pub(super) fn plain(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tags = source.split_inclusive("%}").map(|piece| {
        let Some((before, tag)) = piece.rsplit_once("{%") else { return piece.to_owned() };
        match tag.trim_matches(|it: char| it.is_whitespace() || "-+%}".contains(it)) {
            "generation" | "endgeneration" => {
                [before, "{%", &tag.replace("generation", "with")].concat()
            }
            _ => piece.to_owned(),
        }
    });
    tags.collect()
}

/// The methods of Python's strings, lists and dictionaries.
fn method(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let affix = || from_args::<(&str,)>(arguments).map(|it| it.0);
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(affix()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(affix()?).unwrap_or(text).into(),
        (Some(text), "partition" | "rpartition") => {
            let (mark, is_first) = (affix()?, name == "partition");
            let halves = if is_first { text.split_once(mark) } else { text.rsplit_once(mark) };
            let whole = if is_first { [text, "", ""] } else { ["", "", text] };
            Value::from_iter(halves.map_or(whole, |(before, after)| [before, mark, after]))
        }
        (Some(text), "rsplit") => {
            let (mark, most): (&str, Option<i64>) = from_args(arguments)?;
            let count = most.and_then(|it| usize::try_from(it).ok()?.checked_add(1));
            let parts: Vec<_> = text.rsplitn(count.unwrap_or(usize::MAX), mark).collect();
            parts.into_iter().rev().collect()
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)?,
    })
}

/// The local time.
pub(super) fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("{format:?} is no format for a time")))?;
    Ok(text)
}

/// Python's `json.dumps`, which unlike Jinja's own filter escapes nothing for HTML.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?;
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(two) => two.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (sorts_keys, is_ascii) = (flag("sort_keys")?, flag("ensure_ascii")?);
    options.assert_all_used()?;
    let text = Json { indent, separators, sorts_keys }.write(value, 0)?;
    if !is_ascii {
        return Ok(text);
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escape).collect())
}

struct Json {
    indent: Option<u8>,
    /// Between items, and after a key.
    separators: [String; 2],
    sorts_keys: bool,
}

impl Json {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (is_map, [comma, colon]) = (value.kind() == ValueKind::Map, &self.separators);
        if !is_map && !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
            return serde_json::to_string(value).map_err(|error| invalid(error.to_string()));
        } else if depth == MAX_DEPTH {
            return Err(invalid(format!("tojson is given a value that nests past {MAX_DEPTH}")));
        }
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sorts_keys {
            items.sort();
        }
        let line = |depth: usize| {
            let indent = self.indent.filter(|_| !items.is_empty());
            indent.map_or(String::new(), |it| format!("\n{}", " ".repeat(usize::from(it) * depth)))
        };
        let item = |item: &Value| {
            if !is_map {
                return Ok(line(depth + 1) + &self.write(item, depth + 1)?);
            }
            let key = serde_json::Value::from(item.to_string());
            let own = self.write(&value.get_item(item)?, depth + 1)?;
            Ok(format!("{}{key}{colon}{own}", line(depth + 1)))
        };
        let inside = items.iter().map(item).collect::<Result<Vec<_>, Error>>()?.join(comma);
        let [open, close] = if is_map { ['{', '}'] } else { ['[', ']'] };
        Ok(format!("{open}{inside}{}{close}", line(depth)))
    }
}
