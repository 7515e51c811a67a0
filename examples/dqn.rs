//! Deep Q-learning on a small grid world. Many agents play at once, and the replay memory and the
//! target network stay on the GPU: all that comes back is each step's moves.

use torch::prelude::*;

/// `G` is the goal, and `O` a pit. Either ends an episode.
const WORLD: [&[u8; SIDE]; SIDE] =
    [b"...O..", b".O....", b".O.OO.", b"...O..", b"O..O.O", b"...O.G"];
const SIDE: usize = 6;
const CELLS: usize = SIDE * SIDE;
const MOVES: [(isize, isize, char); 4] = [(1, 0, '→'), (0, 1, '↓'), (-1, 0, '←'), (0, -1, '↑')];

const AGENTS: usize = 32;
const MEMORY: usize = 128 * AGENTS;
const BATCH: usize = 256;
const DISCOUNT: f32 = 0.85;
const LEARNING_RATE: f64 = 4e-3;
const STEPS: usize = 400;
const STEPS_PER_TARGET: usize = 2;
/// The chance of a random move falls from 1 to this. It stays high, so that the memory keeps every move from the
/// farthest cells, which differ little in worth.
const LEAST_EXPLORING: f64 = 0.7;

fn tile(cell: usize) -> u8 {
    WORLD[cell / SIDE][cell % SIDE]
}

/// Where a move leads. One into the world's edge leads nowhere.
fn moved(cell: usize, action: usize) -> usize {
    let step = |at: usize, by: isize| at.saturating_add_signed(by).min(SIDE - 1);
    step(cell / SIDE, MOVES[action].1) * SIDE + step(cell % SIDE, MOVES[action].0)
}

fn floor() -> impl Iterator<Item = usize> + Clone {
    (0..CELLS).filter(|&cell| tile(cell) == b'.')
}

/// From a cell to the value of each move.
fn network() -> nn::Sequential {
    nn::Sequential::new()
        .then_fn(|cells| cells.one_hot(CELLS).to_dtype(DType::F32))
        .then(nn::Linear::new(CELLS, 64))
        .then_fn(|x| x.relu())
        .then(nn::Linear::new(64, MOVES.len()))
}

struct Learner {
    online: nn::Sequential,
    target: nn::Sequential,
    adam: optim::Adam,
    /// A ring of rows: a cell, a move, the next cell, and the reward, which is 0 until the end.
    memory: Tensor,
    written: usize,
}

impl Learner {
    fn new() -> Self {
        let online = network();
        let (adam, memory) =
            (optim::Adam::new(&online, LEARNING_RATE), torch::full([MEMORY, 4], 0));
        Self { online, target: network(), adam, memory, written: 0 }
    }

    /// The best move from each cell or, with the chance `exploring`, any move.
    #[scoped]
    fn act(&self, cells: &[usize], exploring: f64) -> Vec<usize> {
        let count = [cells.len()];
        let best = self.online.forward(torch::tensor(cells, count)).argmax(1, false);
        let any = torch::randint(0..MOVES.len(), count);
        torch::rand(count).lt(exploring).where_cond(any, best).to_vec()
    }

    /// Remembers a row for each agent, and learns from a random batch of all that it remembers.
    #[scoped]
    fn learn(&mut self, rows: &[[i32; 4]]) -> Tensor {
        let new = torch::tensor(rows.as_flattened(), [AGENTS, 4]);
        self.memory.assign_at(0, self.written % MEMORY, new);
        self.written += AGENTS;

        let picks = torch::randint(0..self.written.min(MEMORY), [BATCH]);
        let batch = lift!(self.memory).index_select(0, picks);
        let [cell, action, next, reward] = [0, 1, 2, 3].map(|column| batch.select(1, column));
        let later = self.target.forward(next).detach().max_dim(1, false);
        let worth = reward.eq(0).where_cond(later * DISCOUNT, reward);
        let guess = self.online.forward(cell).gather(1, action.unsqueeze(1)).squeeze(1);

        let loss = guess.huber_loss(worth, 1.0, Reduction::Mean);
        loss.backward();
        self.adam.step();
        self.adam.zero_grad();
        escape!(loss.detach())
    }
}

fn train() -> Learner {
    let (mut learner, mut starts) = (Learner::new(), floor().cycle());
    let mut cells: Vec<usize> = starts.by_ref().take(AGENTS).collect();
    for step in 0..STEPS {
        if step % STEPS_PER_TARGET == 0 {
            learner.target.load_state_dict(&learner.online.state_dict());
        }
        let left = 1.0 - step as f64 / STEPS as f64;
        learner.adam.set_lr(LEARNING_RATE * left);
        let actions = learner.act(&cells, LEAST_EXPLORING + (1.0 - LEAST_EXPLORING) * left);
        let play = |(cell, action): (&mut usize, usize)| {
            let next = moved(*cell, action);
            let reward = i32::from(tile(next) == b'G') - i32::from(tile(next) == b'O');
            let row = [*cell as i32, action as i32, next as i32, reward];
            *cell = if reward == 0 { next } else { starts.next().expect("they go round") };
            row
        };
        let loss = learner.learn(&cells.iter_mut().zip(actions).map(play).collect::<Vec<_>>());
        if (step + 1) % 50 == 0 {
            println!("step {:3}: loss {:.6}", step + 1, loss.item::<f32>());
        }
    }
    learner
}

fn main() -> torch::Result<()> {
    println!("Running on {}", torch::Device::current()?.name());
    let policy = train().act(&Vec::from_iter(0..CELLS), 0.0);
    for (cell, action) in policy.into_iter().enumerate() {
        let mark = if tile(cell) == b'.' { MOVES[action].2 } else { tile(cell).into() };
        print!("{mark}{}", if cell % SIDE == SIDE - 1 { '\n' } else { ' ' });
    }
    Ok(())
}

#[test]
fn it_learns_a_short_way_from_every_cell() {
    torch::manual_seed(2);
    let policy = train().act(&Vec::from_iter(0..CELLS), 0.0);
    let mut distances: Vec<_> =
        (0..CELLS).map(|cell| if tile(cell) == b'G' { 0 } else { CELLS }).collect();
    for cell in floor().cycle().take(CELLS * CELLS) {
        distances[cell] = 1 + (0..4).map(|action| distances[moved(cell, action)]).min().unwrap();
    }
    let walk = |start: usize| {
        let next = |&cell: &usize| (tile(cell) == b'.').then(|| moved(cell, policy[cell]));
        let steps =
            std::iter::successors(Some(start), next).take(CELLS).position(|at| tile(at) == b'G');
        steps.unwrap_or_else(|| panic!("there is no way from {start}"))
    };
    let (walked, shortest): (usize, usize) =
        (floor().map(walk).sum(), floor().map(|cell| distances[cell]).sum());
    assert!(walked * 100 <= shortest * 105, "{walked} steps, where {shortest} would do");
}
