//! SentencePiece's BPE, which has a score for each token and no list of merges.
//!
//! With the scores `ab: -1, bc: -2, abc: -3`, the text `abcd` becomes `ab c d`, and then `abc d`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tokenizers::{Model, Token};

/// Joins the two neighbours that make the token with the best score, the leftmost first, until no two make one.
/// `ranks` is higher for a better score. A character that is no token is spelt in bytes.
pub(super) fn tokenize(
    vocabulary: &impl Model,
    ranks: &[u32],
    text: &str,
) -> tokenizers::Result<Vec<Token>> {
    // For each byte that starts a piece: where the piece ends, and where the one before it starts.
    let (mut ends, mut previous) = (vec![None; text.len() + 1], vec![None; text.len() + 1]);
    for (at, character) in text.char_indices() {
        let end = at + character.len_utf8();
        (ends[at], previous[end]) = (Some(end), Some(at));
    }
    let pair = |ends: &[Option<usize>], start: usize| {
        let end = ends[ends[start]?]?;
        Some((
            *ranks.get(vocabulary.token_to_id(&text[start..end])? as usize)?,
            Reverse(start),
            end,
        ))
    };
    let mut pairs: BinaryHeap<_> = (0..text.len()).filter_map(|start| pair(&ends, start)).collect();
    while let Some((_, Reverse(start), end)) = pairs.pop() {
        let Some(middle) = ends[start].filter(|&middle| ends[middle] == Some(end)) else {
            continue;
        };
        (ends[start], ends[middle], previous[end]) = (Some(end), None, Some(start));
        pairs.extend([previous[start], Some(start)].into_iter().filter_map(|it| pair(&ends, it?)));
    }

    let mut tokens = Vec::new();
    for (start, end) in ends.iter().enumerate().filter_map(|(start, end)| Some((start, (*end)?))) {
        let token =
            |name: String| Some(Token::new(vocabulary.token_to_id(&name)?, name, (start, end)));
        let piece = &text[start..end];
        let bytes = || piece.bytes().map(|byte| token(format!("<0x{byte:02X}>"))).collect();
        let own = token(piece.to_owned()).map(|whole| vec![whole]).or_else(bytes);
        tokens.extend(own.ok_or_else(|| format!("the model has no token for {piece:?}"))?);
    }
    Ok(tokens)
}

/// The place of each score among them all, from the lowest. Equal scores have one rank.
pub(super) fn ranks(scores: &[f64]) -> Vec<u32> {
    let mut sorted = scores.to_vec();
    sorted.sort_by(f64::total_cmp);
    scores.iter().map(|score| sorted.partition_point(|other| other < score) as u32).collect()
}
