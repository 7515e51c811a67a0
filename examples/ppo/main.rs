//! Proximal policy optimisation, in many environments at once. The environments, the advantages and the
//! loss scaler all stay on the GPU, so a round of playing and learning reads nothing back.

mod carts;

use torch::distributions::Categorical;
use torch::prelude::*;

use self::carts::{ACTIONS, FEATURES};

const CARTS: usize = 64;
const STEPS: usize = 32;
const HIDDEN: usize = 32;
const ROUNDS: usize = 40;
const EPOCHS: usize = 4;
const MINIBATCH: usize = 512;
const LEARNING_RATE: f64 = 5e-3;
const DISCOUNT: f32 = 0.98;
/// The λ of generalised advantage estimation.
const TRACE: f32 = 0.9;
/// How far an update may change an action's probability.
const CLIP: f32 = 0.2;

#[derive(Module)]
struct Agent {
    actor: nn::Sequential,
    critic: nn::Sequential,
}

impl Agent {
    fn new() -> Self {
        let network = |last: nn::Linear| {
            nn::Sequential::new()
                .then(nn::Linear::new(FEATURES, HIDDEN))
                .then_fn(|x| x.tanh())
                .then(last)
        };
        // The first policy is a fair coin, so that no chance preference has to be unlearnt.
        let choice = nn::Linear::new(HIDDEN, ACTIONS);
        choice.parameters().iter().for_each(|param| param.assign(0));
        Self { actor: network(choice), critic: network(nn::Linear::new(HIDDEN, 1)) }
    }

    /// What to do in each state, and what the state is worth.
    fn judge<'s>(&self, states: Temp<'s>) -> (Categorical<'s>, Temp<'s>) {
        // This brings the position, the angle and the speeds to about one size.
        let seen = states * states.scope().tensor(&[2.0f32, 2.0, 10.0, 1.0], [FEATURES]);
        let [logits, values] =
            torch::autocast(true, || [&self.actor, &self.critic].map(|it| it.forward(seen)));
        (Categorical::from_logits(logits), values.squeeze(-1).to_dtype(DType::F32))
    }
}

/// Each has a row for each step of each cart.
#[derive(Escape)]
struct Experience<T> {
    states: T,
    actions: T,
    log_probs: T,
    advantages: T,
    returns: T,
}

/// Plays on from `start`. It also gives the last states, and how many carts failed.
#[scoped]
fn play(
    agent: &Agent,
    #[shape(count, FEATURES)] start: &Tensor,
) -> (Experience<Tensor>, Tensor, Tensor) {
    let (mut states, mut steps) = (start, Vec::new());
    for _ in 0..STEPS {
        let (policy, values) = torch::no_grad(|| agent.judge(states));
        let actions = policy.sample();
        let (next, has_failed) = carts::step(states, actions);
        steps.push([states, actions, policy.log_prob(actions), values, has_failed]);
        states = next;
    }

    let [seen, actions, log_probs, values, failures] = [0, 1, 2, 3, 4]
        .map(|part| torch::cat(&steps.iter().map(|it| it[part]).collect::<Vec<_>>(), 0));
    let later = torch::cat(&[values.i(count..), agent.judge(states).1.detach()], 0);
    // The only reward is -1 for a failure, which also ends the episode.
    let surprises = (failures.where_cond(-1, DISCOUNT * later) - values).reshape([STEPS, count]);
    let carried = failures.where_cond(0.0, DISCOUNT * TRACE).reshape([STEPS, count]);
    let advantages = surprises.linear_scan(carried, 0, true).flatten(0, 1);
    let (returns, advantages) =
        (advantages + values, (advantages - advantages.mean()) / (advantages.std() + 1e-6));
    escape!((
        Experience { states: seen, actions, log_probs, advantages, returns },
        states,
        failures.sum()
    ))
}

struct Learner {
    agent: Agent,
    adam: optim::Adam,
    scaler: optim::GradScaler,
    states: Tensor,
}

impl Learner {
    fn new() -> Self {
        let (agent, quicker) = (Agent::new(), optim::ParamGroup::default().lr_scale(2.0));
        let adam = optim::Adam::new(&agent, LEARNING_RATE)
            .param_group(|name| name.starts_with("critic"), quicker);
        let states = torch::zeros([CARTS, FEATURES]);
        Self { agent, adam, scaler: optim::GradScaler::new(), states }
    }

    /// One step of the optimiser, on the rows that `picks` names.
    #[scoped]
    fn learn(&mut self, all: &Experience<Tensor>, #[shape(MINIBATCH)] picks: &Tensor) {
        let [states, actions, log_probs, advantages, returns] =
            [&all.states, &all.actions, &all.log_probs, &all.advantages, &all.returns]
                .map(|column| lift!(column).index_select(0, picks));
        let (policy, values) = self.agent.judge(states);
        let ratio = (policy.log_prob(actions) - log_probs).exp();
        let gain = (ratio * advantages).minimum(ratio.clamp(1.0 - CLIP, 1.0 + CLIP) * advantages);
        let loss =
            values.mse_loss(returns, Reduction::Mean) - (gain + 0.01 * policy.entropy()).mean();

        self.scaler.scale(loss).backward();
        self.scaler.unscale(&self.adam);
        optim::clip_grad_norm(&self.agent, 0.5);
        self.scaler.step(&mut self.adam);
        self.scaler.update();
        self.adam.zero_grad();
    }

    /// Plays, and learns from that. It gives how many carts failed.
    fn round(&mut self, number: usize) -> Tensor {
        self.adam.set_lr(optim::LrSchedule::linear_lr(1.0, 0.1, ROUNDS).lr(LEARNING_RATE, number));
        let (experience, states, failures) = play(&self.agent, &self.states);
        self.states = states;
        for _ in 0..EPOCHS {
            for picks in torch::randperm(CARTS * STEPS).split(MINIBATCH, 0) {
                self.learn(&experience, &picks);
            }
        }
        failures
    }
}

/// Gives the mean number of steps between failures, for each five rounds.
fn train(rounds: usize) -> Vec<usize> {
    let mut learner = Learner::new();
    let five_rounds = |first: usize| {
        let failures: Vec<_> = (first..first + 5).map(|number| learner.round(number)).collect();
        let steps = 5 * CARTS * STEPS / torch::stack(&failures, 0).sum().item::<usize>().max(1);
        println!("round {:2}: a pole stays up for {steps} steps", first + 5);
        steps
    };
    (0..rounds).step_by(5).map(five_rounds).collect()
}

fn main() -> torch::Result<()> {
    println!("Running on {}", torch::Device::current()?.name());
    train(ROUNDS);
    Ok(())
}

#[test]
fn it_learns_to_balance_with_no_read_in_a_round() {
    torch::manual_seed(0);
    let steps = train(15);
    assert!(steps[0] < 60 && steps[2] > 120, "{steps:?}");
    // A dry run refuses any read.
    let mut learner = Learner::new();
    torch::dry_run(|| learner.round(0));
}
