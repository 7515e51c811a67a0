//! Folds each batch norm into the weights of the convolution before it.

use std::collections::HashMap;
use std::sync::Arc;

use super::{File, Name, Node, Raw};
use crate::ElementType;
use crate::element::Number;

impl File {
    /// A pair with a weight that `may_change` is left alone, and so is one whose middle is used elsewhere.
    pub(crate) fn fold_batch_norms(&mut self, may_change: &dyn Fn(&str) -> bool) {
        let mut uses = vec![0_usize; self.names.len()];
        self.graph.for_each_read(0, &mut |name| uses[name] += 1);
        let mut convolutions = HashMap::new();
        for at in 0..self.graph.nodes.len() {
            let node = self.graph.nodes[at].clone();
            match (&*node.op, &node.outputs[..]) {
                ("Conv", &[Some(output)]) if uses[output] == 1 => {
                    _ = convolutions.insert(output, node)
                }
                ("BatchNormalization", [_]) if node.int("training_mode").unwrap_or(0) == 0 => {
                    let Some(conv) = node.input(0).and_then(|name| convolutions.get(&name)) else {
                        continue;
                    };
                    let Some(weights) = self.folded(conv, &node, may_change) else { continue };
                    let [weight, bias] = weights.map(|raw| {
                        let name = self.add_name(format!("{} with {}", conv.label, node.label));
                        self.weights.insert(name, raw);
                        Some(name)
                    });
                    let (inputs, outputs) =
                        (vec![conv.input(0), weight, bias], node.outputs.clone());
                    self.graph.nodes[at] = Arc::new(Node { inputs, outputs, ..Node::clone(conv) });
                }
                _ => {}
            }
        }
        self.prune();
    }

    /// The weight and the bias of one convolution that does the work of both.
    fn folded(
        &self,
        conv: &Node,
        norm: &Node,
        may_change: &dyn Fn(&str) -> bool,
    ) -> Option<[Raw; 2]> {
        let fixed = |name: Option<Name>| {
            let raw = self.weights.get(&name?).filter(|raw| raw.ty == ElementType::F32);
            raw.filter(|_| name.is_some_and(|name| !may_change(&self.names[name])))
        };
        let weight = fixed(conv.input(1)).filter(|raw| raw.shape.numel() > 0)?;
        let channels = *weight.shape.first()?;
        let vector = |name| {
            let raw = fixed(name).filter(|raw| raw.shape == [channels])?;
            Some(raw.numbers().map(Number::float).collect::<Vec<_>>())
        };
        let [scale, shift, mean, variance] = [1, 2, 3, 4].map(|at| vector(norm.input(at)));
        let (scale, shift, mean, variance) = (scale?, shift?, mean?, variance?);
        let bias = conv.input(2).map_or(Some(vec![0.0; channels]), |name| vector(Some(name)))?;

        let epsilon = norm.float("epsilon").unwrap_or(1e-5);
        let gains: Vec<_> =
            (0..channels).map(|at| scale[at] / (variance[at] + epsilon).sqrt()).collect();
        let each = weight.shape.numel() / channels;
        let scaled = weight.numbers().enumerate().map(|(at, it)| it.float() * gains[at / each]);
        let shifted = (0..channels).map(|at| (bias[at] - mean[at]) * gains[at] + shift[at]);
        Some([Raw::of_floats(weight.shape, scaled), Raw::of_floats([channels].into(), shifted)])
    }
}
