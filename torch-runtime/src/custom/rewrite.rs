//! Fits a valid shader's text to our bindings.
//!
//! Tensors share buffers, and wgpu refuses a buffer that is both read-only and writable in one
//! dispatch, so storage becomes read-write where that changes nothing else. A binding cannot be empty,
//! and ours are padded, so `arrayLength` becomes a uniform.

use std::fmt::Write as _;

use rustc_hash::FxHashMap;

use torch_plan::Shader;

/// Where things go.
pub(super) struct Numbering<'a> {
    /// Whether read-only storage stays so. Compilers take what is loaded from writable storage to
    /// differ between threads, and refuse a barrier that depends on it.
    pub(super) keeps_access: bool,
    /// The group and binding of every resource, by name.
    pub(super) bindings: FxHashMap<&'a str, (u32, u32)>,
    /// For the offset of each `arrayLength` that is replaced, the binding that it asks about.
    pub(super) lengths: FxHashMap<usize, u32>,
    /// The binding of the lengths.
    pub(super) lengths_at: u32,
}

/// A word or a single mark.
#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub(super) at: usize,
    pub(super) text: &'a str,
}

pub(super) fn rewrite(source: &str, numbering: &Numbering) -> String {
    let mut lengths = "torch_lengths".to_owned();
    while source.contains(&lengths) {
        lengths.push('0');
    }
    let tokens = tokens(source);
    let text = |at: usize| tokens.get(at).map_or("", |token| token.text);
    let end = |at: usize| tokens.get(at).map_or(source.len(), |token| token.at + token.text.len());
    let closing = |open: usize, marks: [&str; 2]| {
        let mut depth = 0;
        let closes = |&at: &usize| {
            depth += i32::from(text(at) == marks[0]) - i32::from(text(at) == marks[1]);
            depth == 0
        };
        (open..tokens.len()).find(closes).unwrap_or(tokens.len())
    };

    // Each edit replaces a range of the source. None starts before the end of the one before.
    let mut edits = Vec::new();
    let (mut braces, mut at) = (0, 0);
    while let Some(token) = tokens.get(at) {
        match (token.text, text(at + 1)) {
            ("{", _) => braces += 1,
            ("}", _) => braces -= 1,
            ("@", "group" | "binding") => {
                at = closing(at + 2, ["(", ")"]);
                edits.push((token.at..end(at), " ".to_owned()));
            }
            ("arrayLength", "(") => {
                if let Some(binding) = numbering.lengths.get(&token.at) {
                    at = closing(at + 1, ["(", ")"]);
                    let length = format!("{lengths}[{}][{}]", binding / 4, binding % 4);
                    edits.push((token.at..end(at), length));
                }
            }
            ("var" | "ptr", next) => {
                let close = if next == "<" { closing(at + 1, ["<", ">"]) } else { at };
                if token.text == "var"
                    && braces == 0
                    && let Some((group, binding)) = numbering.bindings.get(text(close + 1))
                {
                    edits.push((
                        token.at..token.at,
                        format!("@group({group}) @binding({binding}) "),
                    ));
                }
                if next == "<" && text(at + 2) == "storage" && !numbering.keeps_access {
                    let last = close - 1 - usize::from(text(close - 1) == ",");
                    match text(last) {
                        "read_write" => {}
                        "read" => edits.push((tokens[last].at..end(last), "read_write".to_owned())),
                        _ => edits.push((end(last)..end(last), ", read_write".to_owned())),
                    }
                    at = close;
                }
            }
            _ => {}
        }
        at += 1;
    }

    let (mut result, mut copied) = (String::new(), 0);
    for (range, replacement) in edits {
        result.extend([&source[copied..range.start], &replacement]);
        copied = range.end;
    }
    let _ = write!(
        result,
        "{}\n@group(0) @binding({}) var<uniform> {lengths}: array<vec4<u32>, {}>;\n",
        &source[copied..],
        numbering.lengths_at,
        Shader::LENGTH_WORDS / 4
    );
    result
}

/// The source without its blanks and comments.
pub(super) fn tokens(source: &str) -> Vec<Token<'_>> {
    let blank = |c: char| c.is_whitespace() || matches!(c, '\u{200e}' | '\u{200f}');
    let in_word = |c: char| c == '_' || c.is_ascii_alphanumeric() || !(c.is_ascii() || blank(c));
    let ends_line = |c| matches!(c, '\n'..='\r' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let (mut tokens, mut at) = (Vec::new(), 0);
    while let Some(first) = source[at..].chars().next() {
        let rest = &source[at..];
        at += if rest.starts_with("//") {
            rest.find(ends_line).unwrap_or(rest.len())
        } else if rest.starts_with("/*") {
            block_comment(rest.as_bytes())
        } else if blank(first) {
            first.len_utf8()
        } else {
            let len = rest.find(|c| !in_word(c)).unwrap_or(rest.len()).max(1);
            tokens.push(Token { at, text: &rest[..len] });
            len
        };
    }
    tokens
}

/// The length of the comment that `text` starts with. They nest.
fn block_comment(text: &[u8]) -> usize {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 && at < text.len() {
        match &text[at..] {
            [b'/', b'*', ..] => (depth, at) = (depth + 1, at + 2),
            [b'*', b'/', ..] => (depth, at) = (depth - 1, at + 2),
            _ => at += 1,
        }
    }
    at
}
