//! The network. Its weights are random; a game would load them from a `Checkpoint`.

use torch::Read;
use torch::prelude::*;

use crate::town::{MOVES, SIGHT, View};

const HIDDEN: usize = 64;

pub(crate) struct Policy {
    pub(crate) layers: [nn::Linear; 3],
}

impl Policy {
    pub(crate) fn new() -> Self {
        let sizes = [(SIGHT, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, MOVES.len())];
        Self { layers: sizes.map(|(inputs, outputs)| nn::Linear::new(inputs, outputs)) }
    }

    /// Draws a move for each view, from those that are not blocked.
    #[scoped(try)]
    #[profiled]
    pub(crate) fn choose(&self, views: &[View]) -> torch::Result<Tensor> {
        let walls: Vec<f32> = views.iter().flat_map(|view| view.walls).collect();
        let blocked: Vec<bool> = views.iter().flat_map(|view| view.blocked).collect();
        let walls = torch::tensor(&walls, [views.len(), SIGHT]);
        let blocked = torch::tensor(&blocked, [views.len(), MOVES.len()]);

        let [first, second, head] = &self.layers;
        let logits = head.forward(second.forward(first.forward(walls).relu()).relu());
        let chances = logits.masked_fill(blocked, f32::NEG_INFINITY).softmax(1);
        Ok(escape!(chances.multinomial(1, true)))
    }

    /// Starts the moves on their way to the host.
    pub(crate) fn ask(&self, views: &[View]) -> torch::Result<Read<i32>> {
        Ok(self.choose(views)?.read())
    }
}
