//! Which of a trace's outputs a fault would spoil, if it were in an input or raised by a check.

use crate::ir::{Class, Node, NodeId};

/// A set of outputs for each input and each check. Outputs are numbered in trace order.
pub struct Reach {
    /// For each 64 outputs, a word for each input and then for each check.
    words: Vec<Vec<u64>>,
    inputs: usize,
}

impl Reach {
    pub(super) fn new(nodes: &[Node], checks: &[NodeId]) -> Self {
        let all = |keep: fn(&Node) -> bool| -> Vec<usize> {
            (0..nodes.len()).filter(|&id| keep(&nodes[id])).collect()
        };
        let inputs = all(|node| matches!(node.class(), Class::Input { .. }));
        let words_of = |outputs: &[usize]| {
            let mut reaches = vec![0u64; nodes.len()];
            outputs.iter().enumerate().for_each(|(bit, &id)| reaches[id] = 1 << bit);
            for (id, node) in nodes.iter().enumerate().rev() {
                // A write over all of a tensor takes its memory, and nothing of its contents.
                if node.class() != (Class::Claim { keep: false }) {
                    node.sources().for_each(|source| reaches[source as usize] |= reaches[id]);
                }
            }
            let sources = inputs.iter().copied().chain(checks.iter().map(|&id| id as usize));
            sources.map(|id| reaches[id]).collect()
        };
        let words = all(|node| node.output).chunks(64).map(words_of).collect();
        Self { words, inputs: inputs.len() }
    }

    /// The outputs that are computed from any of these inputs, each given by its position among the inputs.
    pub fn of_inputs(&self, inputs: &[usize]) -> impl Iterator<Item = usize> {
        outputs(self.words.iter().map(|words| inputs.iter().fold(0, |all, &at| all | words[at])))
    }

    /// The outputs that are computed from the check with this number.
    pub fn of_check(&self, number: usize) -> impl Iterator<Item = usize> {
        outputs(self.words.iter().map(move |words| words[self.inputs + number]))
    }
}

/// The positions of the bits that are set.
fn outputs(words: impl Iterator<Item = u64>) -> impl Iterator<Item = usize> {
    words.enumerate().flat_map(|(at, word)| {
        let rests = std::iter::successors(Some(word), |&rest| Some(rest & rest.wrapping_sub(1)));
        rests
            .take_while(|&rest| rest != 0)
            .map(move |rest| 64 * at + rest.trailing_zeros() as usize)
    })
}
