//! Turns a sentence into what a Piper voice takes, with the program `espeak-ng`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::process::{Command, Stdio};

/// The phonemes of `text` in the International Phonetic Alphabet, with its punctuation.
pub(crate) fn pronounce(text: &str, language: &str) -> io::Result<String> {
    let mut command = Command::new("espeak-ng");
    command
        .args(["-q", "--ipa", "--stdin", "-v", language])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = command.spawn().map_err(|error| {
        io::Error::other(format!("the voice needs the program espeak-ng: {error}"))
    })?;
    let written = child.stdin.take().map_or(Ok(()), |mut input| input.write_all(text.as_bytes()));
    let output = child.wait_with_output()?;
    if !output.status.success() {
        return Err(io::Error::other(format!("espeak-ng failed with {}", output.status)));
    }
    written.map(|()| punctuated(&String::from_utf8_lossy(&output.stdout), text))
}

/// espeak-ng writes a line for each clause, and leaves out the mark that ends it.
pub(crate) fn punctuated(lines: &str, text: &str) -> String {
    let mut marks = text
        .split_whitespace()
        .filter_map(|word| word.chars().last().filter(|it| ",;:.!?".contains(*it)));
    let clause = |line: &str| line.chars().chain(marks.next()).collect::<String>();
    lines
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .map(clause)
        .collect::<Vec<_>>()
        .join(" ")
}

/// The ids of `phonemes`, in pieces of whole words with up to `most` each. A piece lies between `^` and `$`, and has a
/// `_` after every other id.
pub(crate) fn pieces(phonemes: &str, table: &HashMap<char, i32>, most: usize) -> Vec<Vec<i32>> {
    let (room, mut pieces) = ((most - 3) / 2, Vec::<Vec<char>>::new());
    for word in phonemes.split_inclusive(' ') {
        for part in Vec::from_iter(word.chars().filter(|it| table.contains_key(it))).chunks(room) {
            match pieces.last_mut().filter(|piece| piece.len() + part.len() <= room) {
                Some(piece) => piece.extend(part),
                None => pieces.push(part.to_vec()),
            }
        }
    }
    let ids = |piece: Vec<char>| {
        let spaced = ['^'].into_iter().chain(piece).flat_map(|it| [it, '_']).chain(['$']);
        spaced.filter_map(|it| table.get(&it).copied()).collect()
    };
    pieces.into_iter().map(ids).collect()
}
