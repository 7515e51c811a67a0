//! A row's scalars, seen along one axis.

use torch_shaders::{DType, Function, MapOp, ReduceOp, Scalar};

/// Scalars of the shape `[outer, len, step]`.
#[derive(Clone)]
pub(super) struct Lines {
    pub(super) scalars: Vec<Scalar>,
    pub(super) len: usize,
    pub(super) step: usize,
}

impl Lines {
    /// These positions of each line, in order. `None` stands for `filling`.
    pub(super) fn picked(&self, positions: &[Option<usize>], filling: Scalar) -> Self {
        let mut scalars = Vec::new();
        for block in self.scalars.chunks(self.len * self.step) {
            for position in positions {
                match position {
                    Some(at) => scalars.extend(&block[at * self.step..][..self.step]),
                    None => scalars.resize(scalars.len() + self.step, filling),
                }
            }
        }
        Self { scalars, len: positions.len(), step: self.step }
    }

    pub(super) fn narrow(&self, start: usize, len: usize) -> Self {
        self.picked(&(start..start + len).map(Some).collect::<Vec<_>>(), self.scalars[0])
    }

    /// Lines of one position, repeated `len` times.
    pub(super) fn repeated(&self, len: usize) -> Self {
        self.picked(&vec![Some(0); len], self.scalars[0])
    }

    pub(super) fn joined(parts: &[Self]) -> Self {
        let (step, outer) = (parts[0].step, parts[0].scalars.len() / parts[0].len / parts[0].step);
        let block = |at| {
            parts.iter().flat_map(move |it| &it.scalars[at * it.len * step..][..it.len * step])
        };
        Self {
            scalars: (0..outer).flat_map(block).copied().collect(),
            len: parts.iter().map(|it| it.len).sum(),
            step,
        }
    }

    /// `op` on these scalars, and those of the `others`.
    pub(super) fn apply(
        &self,
        function: &mut Function,
        op: MapOp,
        dtype: DType,
        others: &[&Self],
    ) -> Self {
        let operands: Vec<_> = [self].iter().chain(others).map(|it| &it.scalars[..]).collect();
        Self { scalars: function.apply(op, dtype, &operands), ..*self }
    }

    /// `op` on these floats and a number.
    pub(super) fn apply_with(&self, function: &mut Function, op: MapOp, number: f32) -> Self {
        let scalars = vec![Scalar::literal(DType::F32, number.to_bits()); self.scalars.len()];
        self.apply(function, op, DType::F32, &[&Self { scalars, ..*self }])
    }

    /// Combines the halves of each line until one position is left, so that most steps fill their vectors.
    pub(super) fn reduced(&self, function: &mut Function, op: ReduceOp, dtype: DType) -> Self {
        let op = match op {
            ReduceOp::Sum => MapOp::Add,
            ReduceOp::Prod => MapOp::Mul,
            ReduceOp::Min => MapOp::Minimum,
            ReduceOp::Max | ReduceOp::Peak => MapOp::Maximum,
        };
        let mut lines = self.apply(function, MapOp::Cast, dtype.accumulator(), &[]);
        while lines.len > 1 {
            let half = lines.len / 2;
            let both = lines.narrow(0, half).apply(
                function,
                op,
                dtype.accumulator(),
                &[&lines.narrow(half, half)],
            );
            lines = Self::joined(&[both, lines.narrow(2 * half, lines.len % 2)]);
        }
        lines.apply(function, MapOp::Cast, dtype, &[])
    }

    /// Replaces each line by what `change` makes of it.
    pub(super) fn each(&self, mut change: impl FnMut(&[Scalar]) -> Vec<Scalar>) -> Vec<Scalar> {
        let mut scalars = Vec::new();
        for block in self.scalars.chunks(self.len * self.step) {
            let line = |at: usize| {
                change(&block[at..].iter().step_by(self.step).copied().collect::<Vec<_>>())
            };
            let lines: Vec<_> = (0..self.step).map(line).collect();
            scalars
                .extend((0..lines[0].len()).flat_map(|at| lines.iter().map(move |line| line[at])));
        }
        scalars
    }
}
