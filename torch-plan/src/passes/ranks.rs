//! A topological order that survives new edges and merged vertices, so that a search for a path looks
//! only between its two ends.
//!
//! ```text
//! a0 → b1 → d3     To add the edge c → a, search from a up to the rank of c. That finds a and b, and
//! c2               not c, so there is no cycle. Both are raised: c2 → a2 → b2 → d3.
//! ```

/// A search gives up after this many edges, and answers as if there were a path. That costs a copy or
/// a dispatch, where going on would make planning quadratic.
const MOST_EDGES: usize = 2048;

/// A rank for each vertex. No edge leads to a lower rank.
pub(super) struct Ranks {
    ranks: Vec<u32>,
    /// For each vertex, the last search that reached it.
    seen: Vec<u32>,
    searches: u32,
    reached: Vec<u32>,
}

impl Ranks {
    pub(super) fn new(ranks: Vec<u32>) -> Self {
        Self { seen: vec![0; ranks.len()], ranks, searches: 0, reached: Vec::new() }
    }

    pub(super) fn of(&self, vertex: u32) -> u32 {
        self.ranks[vertex as usize]
    }

    /// Whether no path leads from `starts` to a target, none of which has a rank above `limit`. If so,
    /// the starts and all that follows them are raised to that rank, and so may follow the targets.
    pub(super) fn try_raise<Next: Iterator<Item = u32>>(
        &mut self,
        starts: impl Iterator<Item = u32>,
        limit: u32,
        successors: impl Fn(u32) -> Next,
        is_target: impl Fn(u32) -> bool,
    ) -> bool {
        self.searches += 1;
        self.reached.clear();
        let mut edges = 0;
        let mut visit = |this: &mut Self, vertex: u32| {
            edges += 1;
            let seen = std::mem::replace(&mut this.seen[vertex as usize], this.searches);
            if seen != this.searches && this.of(vertex) <= limit {
                this.reached.push(vertex);
            }
            edges <= MOST_EDGES && !is_target(vertex)
        };
        let (mut is_clear, mut next) = ({ starts }.all(|vertex| visit(self, vertex)), 0);
        while is_clear && let Some(&vertex) = self.reached.get(next) {
            is_clear = successors(vertex).all(|vertex| visit(self, vertex));
            next += 1;
        }
        if is_clear {
            self.reached.iter().for_each(|&vertex| self.ranks[vertex as usize] = limit);
        }
        is_clear
    }
}
