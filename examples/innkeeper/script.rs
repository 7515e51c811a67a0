//! The JSON of a reply, and the sentences in it while it is still being written.

use serde_json::{Deserializer, Value, json};

/// How every reply begins.
pub(crate) const START: &str = r#"{"say": ""#;
const MAX_CHARACTERS: usize = 160;
pub(crate) const MAX_TOKENS: usize = MAX_CHARACTERS + 32;

pub(crate) fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "say": {"type": "string", "minLength": 2, "maxLength": MAX_CHARACTERS},
            "action": {"enum": ["pour_ale", "serve_food", "rent_room", "none"]},
        },
        "required": ["say", "action"],
        "additionalProperties": false,
    })
}

pub(crate) fn action(json: &str) -> Option<String> {
    Some(serde_json::from_str::<Value>(json).ok()?["action"].as_str()?.to_owned())
}

#[derive(Default)]
pub(crate) struct Script {
    /// How many bytes of the words have been given out.
    given: usize,
}

impl Script {
    /// The sentences that have become whole since the last call. `json` is all of the reply so far.
    pub(crate) fn new_sentences(&mut self, json: &str, is_over: bool) -> Vec<String> {
        let Some((words, is_closed)) = words(json) else { return Vec::new() };
        // A mark ends a sentence only before a space, unlike the one in 2.5.
        let is_end = |&at: &usize| words[..at].ends_with(['.', '!', '?']);
        let ends = words.match_indices(char::is_whitespace).map(|(at, _)| at).filter(is_end);
        let mut sentences = Vec::new();
        for end in ends.chain((is_closed || is_over).then_some(words.len())) {
            if let Some(sentence) = words.get(self.given..end) {
                sentences.extend(
                    sentence.contains(char::is_alphanumeric).then(|| sentence.trim().to_owned()),
                );
                self.given = end;
            }
        }
        sentences
    }
}

/// The text of `say` so far, and whether that is all of it.
fn words(json: &str) -> Option<(String, bool)> {
    let string = json.get(START.len() - 1..)?;
    match Deserializer::from_str(string).into_iter().next()? {
        Ok(words) => Some((words, true)),
        // It may stop in the middle of an escape, which takes up to 12 bytes.
        Err(_) => (0..12).find_map(|cut| {
            let whole = string.get(..string.len().checked_sub(cut)?)?;
            Some((serde_json::from_str(&format!("{whole}\"")).ok()?, false))
        }),
    }
}
