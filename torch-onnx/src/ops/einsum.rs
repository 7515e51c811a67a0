//! Matrix products, and Einstein sums as a chain of them.

use std::collections::BTreeMap;

use super::{Call, Lowered, MANY, Op, Stop, one, op};
use crate::error::ensure;
use crate::values::Value;

pub(super) const OPS: &[Op] = &[
    op("Einsum", 1..=MANY, "equation", einsum),
    op("Gemm", 2..=3, "alpha beta transA transB", gemm),
    op("MatMul", 2..=2, "", |call| one(call.input(0).matmul(call.input(1)))),
];

fn gemm<'b>(call: &Call<'b>) -> Lowered<'b> {
    let [_, _] = call.input(1).sizes()?;
    let matrix = |at, flag| match call.input(at) {
        x if call.flag(flag) && x.rank() > 1 => x.transposed(),
        x => x,
    };
    let scaled = |x: Value<'b>, name| match call.float(name, 1.0) {
        1.0 => x,
        scale if x.ty().is_float() => x * scale,
        scale => (x.wide() * scale).cast(x.ty()),
    };
    let product = scaled(matrix(0, "transA").matmul(matrix(1, "transB")), "alpha");
    let bias = call.optional(2).filter(|_| call.float("beta", 1.0) != 0.0);
    one(bias.map_or(product, |bias| (product + scaled(bias, "beta")).reshape(&product.shape())))
}

/// A value with a letter for each dimension. The digits stand for those of an ellipsis, counted from its end.
struct Term<'b> {
    value: Value<'b>,
    letters: Vec<char>,
}

/// The letters of `text`, where an ellipsis has `dotted` dimensions.
fn letters(text: &str, dotted: usize) -> Vec<char> {
    text.replacen("...", &"76543210"[8 - dotted..], 1).chars().collect()
}

impl<'b> Term<'b> {
    fn parse(text: &str, value: Value<'b>) -> Result<Self, Stop> {
        let named = letters(text, 0);
        let letters = letters(text, value.rank().saturating_sub(named.len()));
        let fits = letters.len() == value.rank() && named.iter().all(char::is_ascii_alphabetic);
        ensure!(fits, "{text:?} does not fit the shape {}", value.shape());
        let mut term = Self { value, letters };
        // A letter that comes twice takes a diagonal.
        for axis in (0..value.rank()).rev() {
            if let Some(first) =
                term.letters[..axis].iter().position(|&it| it == term.letters[axis])
            {
                let x = term.value;
                term.value = x
                    .positions(first)
                    .eq(x.positions(axis))
                    .choose(x, 0)
                    .sum(&[axis])
                    .squeeze(&[axis]);
                term.letters.remove(axis);
            }
        }
        Ok(term)
    }

    /// Sums over the letters that are not in `groups`, and makes each group one dimension.
    fn arranged(&self, groups: &[&[char]], sizes: &BTreeMap<char, usize>) -> Value<'b> {
        let wanted = groups.concat();
        let (kept, summed): (Vec<_>, Vec<_>) =
            (0..self.letters.len()).partition(|&at| wanted.contains(&self.letters[at]));
        let order = wanted
            .iter()
            .filter_map(|&letter| kept.iter().position(|&at| self.letters[at] == letter));
        let whole =
            self.value.expand(&self.letters.iter().map(|letter| sizes[letter]).collect::<Vec<_>>());
        let size = |group: &&[char]| {
            group.iter().fold(1, |all: usize, letter| all.saturating_mul(sizes[letter]))
        };
        let ordered = whole.sum(&summed).squeeze(&summed).permute(&order.collect::<Vec<_>>());
        ordered.reshape(&groups.iter().map(size).collect::<Vec<_>>())
    }

    /// Multiplies two, and sums over the letters that are not `needed` later.
    fn times(
        &self,
        other: &Self,
        needed: &dyn Fn(&char) -> bool,
        sizes: &BTreeMap<char, usize>,
    ) -> Self {
        let pick = |own: &Self, other: &Self, shared: bool, kept: bool| -> Vec<char> {
            own.letters
                .iter()
                .copied()
                .filter(|it| other.letters.contains(it) == shared && needed(it) == kept)
                .collect()
        };
        let (batch, depth) = (pick(self, other, true, true), pick(self, other, true, false));
        let (rows, columns) = (pick(self, other, false, true), pick(other, self, false, true));
        let product = self
            .arranged(&[&batch, &rows, &depth], sizes)
            .matmul(other.arranged(&[&batch, &depth, &columns], sizes));
        let letters = [batch, rows, columns].concat();
        Self {
            value: product.reshape(&letters.iter().map(|letter| sizes[letter]).collect::<Vec<_>>()),
            letters,
        }
    }
}

fn einsum<'b>(call: &Call<'b>) -> Lowered<'b> {
    const MAX_TERMS: usize = 64;
    let (equation, inputs) =
        (call.node.text("equation").unwrap_or("").replace(' ', ""), call.inputs());
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    ensure!(inputs.len() <= MAX_TERMS, "it is past the limit of {MAX_TERMS} inputs");
    ensure!(
        left.split(',').count() == inputs.len(),
        "{equation:?} is not for {} inputs",
        inputs.len()
    );
    let terms = left.split(',').zip(inputs).map(|(text, value)| Term::parse(text, value));
    let mut terms: Vec<_> = terms.collect::<Result<_, _>>()?;
    call.builder.check()?;

    let mut sizes = BTreeMap::new();
    for (&letter, size) in
        terms.iter().flat_map(|term| term.letters.iter().zip(term.value.shape().to_vec()))
    {
        sizes
            .entry(letter)
            .and_modify(|known| *known = if *known == 1 { size } else { *known })
            .or_insert(size);
    }
    let once = sizes
        .keys()
        .filter(|&&letter| letter.is_ascii_alphabetic() && left.matches(letter).count() == 1);
    let implied = format!("...{}", once.collect::<String>());
    let result =
        letters(right.unwrap_or(&implied), sizes.keys().filter(|it| it.is_ascii_digit()).count());
    let is_new = |at: usize| sizes.contains_key(&result[at]) && !result[..at].contains(&result[at]);
    ensure!(
        (0..result.len()).all(is_new),
        "the result of {equation:?} has a letter twice, or one that no input has"
    );

    let mut product = terms.remove(0);
    for (at, term) in terms.iter().enumerate() {
        let needed = |letter: &char| {
            result.contains(letter) || terms[at + 1..].iter().any(|it| it.letters.contains(letter))
        };
        product = product.times(term, &needed, &sizes);
    }
    one(product.arranged(&result.chunks(1).collect::<Vec<_>>(), &sizes))
}
