//! The game: NPCs who walk about a grid of walls. It knows nothing of tensors.

/// The most NPCs that want a move in one frame.
pub(crate) const MAX_NPCS: usize = 500;
/// Staying put is always allowed.
pub(crate) const MOVES: [[i32; 2]; 5] = [[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]];
/// An NPC sees the 5 by 5 cells around it.
pub(crate) const SIGHT: usize = 25;
const SIDE: i32 = 64;

/// Its column and row.
pub(crate) struct Npc([i32; 2]);

#[derive(Clone, Copy, Default)]
pub(crate) struct View {
    pub(crate) walls: [f32; SIGHT],
    pub(crate) blocked: [bool; MOVES.len()],
}

pub(crate) struct Town {
    /// Those that are not waiting for a move.
    idle: Vec<Npc>,
    frame: usize,
    pub(crate) moves: u64,
}

fn is_wall([x, y]: [i32; 2]) -> bool {
    !(0..SIDE).contains(&x) || !(0..SIDE).contains(&y) || (x * 7 + y * y * 3 + x * y) % 5 == 1
}

impl Town {
    pub(crate) fn new() -> Self {
        let cells = (0..SIDE * SIDE).map(|at| [at % SIDE, at / SIDE]);
        let idle = cells.filter(|&cell| !is_wall(cell)).map(Npc).collect();
        Self { idle, frame: 0, moves: 0 }
    }

    /// Those that want a move now. Every 501 frames have each number of them once.
    pub(crate) fn take_undecided(&mut self) -> Vec<Npc> {
        let count = self.frame * 232 % (MAX_NPCS + 1);
        self.frame += 1;
        self.idle.drain(..count.min(self.idle.len())).collect()
    }

    pub(crate) fn view(&self, &Npc([x, y]): &Npc) -> View {
        let seen = |at: i32| is_wall([x + at % 5 - 2, y + at / 5 - 2]);
        View {
            walls: std::array::from_fn(|at| seen(at as i32).into()),
            blocked: MOVES.map(|[dx, dy]| is_wall([x + dx, y + dy])),
        }
    }

    /// It is an error if one walks into a wall.
    pub(crate) fn make_moves(&mut self, npcs: Vec<Npc>, moves: &[i32]) -> Result<(), String> {
        for (Npc([x, y]), &chosen) in npcs.into_iter().zip(moves) {
            let target = MOVES.get(chosen as usize).map(|[dx, dy]| [x + dx, y + dy]);
            let Some(cell) = target.filter(|&cell| !is_wall(cell)) else {
                return Err(format!("move {chosen} is not legal at {x}, {y}"));
            };
            self.idle.push(Npc(cell));
            self.moves += 1;
        }
        Ok(())
    }
}
