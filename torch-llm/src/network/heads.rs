//! The queries, keys and values of some tokens in one layer.

use std::ops::Range;

use torch::Temp;

/// Heads are numbered through the queries, then the keys, and then the values.
pub(crate) struct Heads<'s> {
    /// What each product gives, as `[tokens, heads, size]`, and which heads those are.
    pub(crate) products: Vec<(Range<usize>, Temp<'s>)>,
    pub(crate) queries: usize,
    pub(crate) keys: usize,
}

impl<'s> Heads<'s> {
    fn part(&self, first: usize, count: usize) -> Temp<'s> {
        let own = self.products.iter().find(|(heads, _)| heads.contains(&first));
        let (heads, product) = own.expect("the products have every head");
        product.narrow(1, first - heads.start, count)
    }

    pub(crate) fn queries(&self) -> Temp<'s> {
        self.part(0, self.queries)
    }

    pub(crate) fn keys_and_values(&self) -> [Temp<'s>; 2] {
        [0, self.keys].map(|at| self.part(self.queries + at, self.keys))
    }

    pub(crate) fn with_keys_or_values(&self) -> impl Iterator<Item = (Range<usize>, Temp<'s>)> {
        self.products.iter().filter(|(heads, _)| heads.end > self.queries).cloned()
    }
}
