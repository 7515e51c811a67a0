//! A policy over a million agents, of which all or a few are alive.

use torch::prelude::*;

use crate::workload::{Prepared, Size, Workload};

pub(crate) const AGENTS: &[Workload] = &[
    Workload::new("policy_all", 4, |size| policy(size, 128, None)),
    Workload::new("policy_1_percent", 20, |size| policy(size, 128, Some(0.01))),
    Workload::new("policy_100_percent", 4, |size| policy(size, 128, Some(1.0))),
    Workload::new("narrow_policy_all", 4, |size| policy(size, 64, None)),
    Workload::new("narrow_policy_1_percent", 20, |size| policy(size, 64, Some(0.01))),
];

/// Two `hidden` layers, from 32 senses to 4 actions. With a share that is `alive`, the others keep their last actions.
fn policy(size: Size, hidden: usize, alive: Option<f64>) -> Prepared {
    let net = nn::Sequential::new()
        .then(nn::Linear::new(32, hidden))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(hidden, hidden))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(hidden, 4))
        .then_fn(|x| x.tanh());
    let agents = size.of(1_000_000);
    let (senses, last) = (torch::randn([agents, 32]), torch::zeros([agents, 4]));
    let health = torch::rand([agents]);
    Prepared::elements(agents, move || {
        scope!(<senses, health> {
            let actions = net.forward(senses).detach();
            escape!(alive.map_or(actions, |share| health.lt(share).where_rows(actions, &last)))
        })
    })
}
