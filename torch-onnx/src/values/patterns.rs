//! Finds functions that an exporter has spelt out, and puts the library's own op in their last step.
//!
//! It works on lowered steps, so it sees a scale as a number even where the file computes it from shapes.
//! `div(x, 1.414)`, `erf`, `add 1`, `mul x` and `mul 0.5` become `gelu(x)`. The steps before the last are
//! left in place, and are dropped if nothing else uses them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, PI};
use std::sync::Arc;

use torch::{Attention, Scope, Shape, Temp};

use super::reductions::standardised;
use super::{Id, Kind, Record, Slot, Source};
use crate::ElementType;

/// The kind, the operands and the op that take a step's place.
type Replacement = (Kind, Vec<Id>, Record);

/// How deep a chain of casts or factors is followed.
const MAX_CHAIN: usize = 6;

/// The most that is added to attention's scores: a bias and a mask.
const MAX_TERMS: usize = 2;

/// What attention's scores are made of.
struct Scores {
    queries: Id,
    /// They are transposed.
    keys: Id,
    scale: f64,
    /// Each mask or bias, with the shape that the scores have where they meet it.
    terms: Vec<(Id, Shape)>,
}

struct Matcher<'a> {
    slots: &'a [Slot],
    /// How many steps and results use a value.
    uses: &'a dyn Fn(Id) -> usize,
}

/// What the step `id` should be instead, if it ends a pattern.
pub(crate) fn replacement(
    slots: &[Slot],
    uses: &dyn Fn(Id) -> usize,
    id: Id,
) -> Option<Replacement> {
    let matcher = Matcher { slots, uses };
    let patterns = [
        Matcher::attention,
        Matcher::activation,
        Matcher::norm,
        Matcher::angle,
        Matcher::half_turn,
    ];
    patterns.iter().filter(|_| slots[id].ty.is_float()).find_map(|pattern| pattern(&matcher, id))
}

fn replaced(
    kind: Kind,
    operands: Vec<Id>,
    record: impl for<'s> Fn(Scope<'s>, &[Temp<'s>]) -> Temp<'s> + Send + Sync + 'static,
) -> Option<Replacement> {
    Some((kind, operands, Arc::new(record)))
}

/// A file of halves has its constants to three digits.
fn is_near(number: f64, exact: f64) -> bool {
    (number - exact).abs() <= 2e-7 * exact.abs() || number == f64::from(torch::f16::from_f64(exact))
}

impl Matcher<'_> {
    fn operands<const N: usize>(&self, id: Id, kind: Kind) -> Option<[Id; N]> {
        match &self.slots[id].source {
            Source::Step(step) if step.kind == kind => step.operands[..].try_into().ok(),
            _ => None,
        }
    }

    /// Like [`Self::operands`], if only one step uses the result.
    fn private<const N: usize>(&self, id: Id, kind: Kind) -> Option<[Id; N]> {
        self.operands(id, kind).filter(|_| (self.uses)(id) == 1)
    }

    fn number(&self, id: Id) -> Option<f64> {
        Some(self.slots[id].host()?.only_number()?.float())
    }

    /// The number that fills a value which is made by spreading or choosing numbers.
    fn filling(&self, id: Id, depth: usize) -> Option<f64> {
        let Source::Step(step) = &self.slots[id].source else { return self.number(id) };
        let of = |id: Id| (depth < MAX_CHAIN).then(|| self.filling(id, depth + 1))?;
        match (step.kind, &step.operands[..]) {
            (Kind::Where, &[condition, a, b]) => of(if of(condition)? != 0.0 { a } else { b }),
            (Kind::Expand, &[only]) => of(only),
            _ => None,
        }
    }

    fn is_alike(&self, a: Id, b: Id) -> bool {
        (self.slots[a].shape, self.slots[a].ty) == (self.slots[b].shape, self.slots[b].ty)
    }

    /// `x` and the number, if it is their sum.
    fn plus_number(&self, id: Id) -> Option<(Id, f64)> {
        let [a, b] = self.operands(id, Kind::Add)?;
        self.number(b).map(|it| (a, it)).or(self.number(a).map(|it| (b, it)))
    }

    /// `x` and the number, if it is their product. Otherwise itself and 1.
    fn times_number(&self, id: Id) -> (Id, f64) {
        let times = self.private(id, Kind::Mul).and_then(|[a, b]| {
            self.number(b).map(|it| (a, it)).or(self.number(a).map(|it| (b, it)))
        });
        let over =
            self.private(id, Kind::Div).and_then(|[a, b]| Some((a, self.number(b)?.recip())));
        times.or(over).filter(|&(x, _)| self.is_alike(x, id)).unwrap_or((id, 1.0))
    }

    /// The values that are multiplied to give it, and the product of the numbers among them.
    fn factors(&self, id: Id) -> (Vec<Id>, f64) {
        let (mut factors, mut number, mut left) = (Vec::new(), 1.0, vec![id]);
        while let Some(at) = left.pop() {
            let is_inner =
                (at == id || (self.uses)(at) == 1) && left.len() + factors.len() < MAX_CHAIN;
            let divisor =
                self.operands(at, Kind::Div).and_then(|[a, b]| Some((a, self.number(b)?)));
            match (self.number(at), self.operands::<2>(at, Kind::Mul), divisor) {
                (Some(factor), ..) => number *= factor,
                (_, Some(both), _) if is_inner => left.extend(both),
                (.., Some((dividend, divisor))) if is_inner => {
                    number /= divisor;
                    left.push(dividend);
                }
                _ => factors.push(at),
            }
        }
        (factors, number)
    }

    /// Whether it is `number` times the product of `factors`.
    fn is_product(&self, id: Id, factors: &[Id], number: f64) -> bool {
        let (own, own_number) = self.factors(id);
        own == factors
            && (is_near(own_number, number) || is_near(own_number.recip(), number.recip()))
    }

    /// GELU in both forms, and SiLU.
    fn activation(&self, id: Id) -> Option<Replacement> {
        let (factors, number) = self.factors(id);
        let [a, b] = factors[..] else { return None };
        let (x, gate) = (a.min(b), a.max(b));
        if !self.is_alike(x, id) {
            return None;
        }
        if self.operands(gate, Kind::Sigmoid) == Some([x]) && number == 1.0 {
            return replaced(Kind::Gate, vec![x], |_, x| x[0].silu());
        }
        let (curve, _) = self.plus_number(gate).filter(|&(_, one)| (one, number) == (1.0, 0.5))?;
        if let Some([argument]) = self.operands(curve, Kind::Erf) {
            self.is_product(argument, &[x], FRAC_1_SQRT_2).then_some(())?;
            return replaced(Kind::Gate, vec![x], |_, x| x[0].gelu());
        }
        let [argument] = self.operands(curve, Kind::Tanh)?;
        let (sum, gain) = self.times_number(argument);
        let [a, b] = self.operands(sum, Kind::Add)?;
        let is_cubic = a.min(b) == x && self.is_product(a.max(b), &[x; 3], 0.044715);
        (is_cubic && is_near(gain, FRAC_2_PI.sqrt())).then_some(())?;
        replaced(Kind::Gate, vec![x], |_, x| x[0].gelu_tanh())
    }

    /// Layer norm and RMS norm, up to their weights.
    fn norm(&self, id: Id) -> Option<Replacement> {
        let by_reciprocal = |(x, reciprocal)| {
            let [one, root] = self.operands(reciprocal, Kind::Div)?;
            (self.number(one) == Some(1.0)).then_some([x, root])
        };
        let [x, root] = self.operands(id, Kind::Div).or_else(|| {
            let [a, b] = self.operands(id, Kind::Mul)?;
            [(a, b), (b, a)].into_iter().find_map(by_reciprocal)
        })?;
        let [shifted] = self.operands(root, Kind::Sqrt)?;
        let (mean_square, epsilon) = self.plus_number(shifted)?;
        let [square] = self.operands(mean_square, Kind::RowMean)?;
        (self.operands(square, Kind::Mul)? == [x, x] && self.is_alike(x, id)).then_some(())?;

        let centred = self
            .operands(x, Kind::Sub)
            .filter(|&[x, mean]| self.operands(mean, Kind::RowMean) == Some([x]));
        let axis = self.slots[x].shape.len() - 1;
        let kind = Kind::Standardise { count: self.slots[x].shape[axis] };
        replaced(kind, vec![centred.map_or(x, |[x, _]| x)], move |_, x| {
            standardised(x[0], axis, centred.is_some(), epsilon)
        })
    }

    /// The start of `atan2`, which ONNX lacks. At the origin that gives 0, where its steps give NaN.
    /// Whether the spectrum of a silence is exactly 0 depends on the order of its sums.
    fn angle(&self, id: Id) -> Option<Replacement> {
        let [slope] = self.operands(id, Kind::Atan)?;
        replaced(Kind::Other, self.operands::<2>(slope, Kind::Div)?.into(), |_, x| {
            (x[0] / (x[0].eq(0) & x[1].eq(0)).where_cond(1, x[1])).atan()
        })
    }

    /// The end of `atan2`, which adds half a turn where `y` is over 0 and takes one off elsewhere. That gives -π on
    /// the negative axis, where `atan2` has π, and the first and last bins of a real spectrum lie on that axis.
    fn half_turn(&self, id: Id) -> Option<Replacement> {
        let [is_above, more, less] = self.operands(id, Kind::Where)?;
        let ([zero, y], [angle, turn]) =
            (self.operands(is_above, Kind::Less)?, self.operands(less, Kind::Sub)?);
        let [slope] = self.operands(angle, Kind::Atan)?;
        let is_angle = self.operands::<2>(slope, Kind::Div)?[0] == y && self.number(zero)? == 0.0;
        let turn = self.number(turn).filter(|&turn| is_near(turn, PI))?;
        (is_angle && self.plus_number(more)? == (angle, turn) && self.is_alike(more, id))
            .then_some(())?;
        replaced(Kind::Other, vec![y, more, less], |_, x| x[0].ge(0).where_cond(x[1], x[2]))
    }

    /// The same matrices before any casts, and any reshapes of their batch.
    fn before_casts(&self, mut id: Id) -> Id {
        let matrix = |id: Id| self.slots[id].shape.rchunks(2).next();
        for _ in 0..MAX_CHAIN {
            let kinds = [Kind::Cast, Kind::Round, Kind::Reshape];
            match kinds.into_iter().find_map(|kind| self.private(id, kind)) {
                Some([source])
                    if self.slots[source].ty.is_float() && matrix(source) == matrix(id) =>
                {
                    id = source
                }
                _ => break,
            }
        }
        id
    }

    /// The softmax that gives these weights, if nothing else uses it. A guard may turn its NaN into 0.
    fn softmax(&self, weights: Id) -> Option<[Id; 1]> {
        let weights = self.before_casts(weights);
        let Some([is_nan, zero, softmax]) = self.private(weights, Kind::Where) else {
            return self.private(weights, Kind::RowSoftmax);
        };
        let is_guard =
            self.private(is_nan, Kind::IsNan) == Some([softmax]) && self.number(zero) == Some(0.0);
        let is_own = (self.uses)(softmax) == 2 && self.is_alike(softmax, weights);
        self.operands(softmax, Kind::RowSoftmax).filter(|_| is_guard && is_own)
    }

    /// The product that gives these scores, with up to `more` terms added to it.
    fn scores(&self, scores: Id, more: usize) -> Option<Scores> {
        let scores = self.before_casts(scores);
        if let Some([a, b]) = self.private(scores, Kind::Add).filter(|_| more > 0) {
            return [(a, b), (b, a)].into_iter().find_map(|(inner, term)| {
                let mut found =
                    self.scores(inner, more - 1).filter(|_| self.is_alike(inner, scores))?;
                // Exporters add zeros where a model has no mask.
                found.terms.extend(
                    (self.filling(term, 0) != Some(0.0))
                        .then_some((term, self.slots[scores].shape)),
                );
                Some(found)
            });
        }
        let (product, scale) = self.times_number(scores);
        let product = self.before_casts(product);
        let [(queries, first), (keys, second)] =
            self.private(product, Kind::Matmul)?.map(|it| self.times_number(it));
        let is_whole = self.has_batch_of(queries, product) && self.has_batch_of(keys, product);
        is_whole.then(|| Scores { queries, keys, scale: scale * first * second, terms: Vec::new() })
    }

    /// Whether a factor of a product is not broadcast, and not empty.
    fn has_batch_of(&self, factor: Id, product: Id) -> bool {
        let [own, theirs] = [factor, product].map(|it| self.slots[it].shape);
        own.len() == theirs.len()
            && own.len() >= 2
            && own[..own.len() - 2] == theirs[..own.len() - 2]
            && own.numel() > 0
    }

    fn attention(&self, id: Id) -> Option<Replacement> {
        // A key with such a score has no weight beside any other.
        let least =
            if self.slots[id].ty == ElementType::F16 { torch::f16::MIN.into() } else { -1e30 };
        let [weights, values] = self.operands(id, Kind::Matmul)?;
        let masked = self.before_casts(self.softmax(weights)?[0]);

        // A mask of truth values has the value that shows a key, and the score of a hidden one.
        let (Scores { queries, keys, scale, terms }, fills) =
            match self.private(masked, Kind::Where) {
                None => (self.scores(masked, MAX_TERMS)?, None),
                Some([mask, a, b]) => [(a, b, true), (b, a, false)].into_iter().find_map(
                    |(scores, fill, shows)| {
                        let fill = self
                            .number(fill)
                            .filter(|&fill| fill <= least && self.is_alike(scores, masked))?;
                        let terms = vec![(mask, self.slots[masked].shape)];
                        Some((Scores { terms, ..self.scores(scores, 0)? }, Some((shows, fill))))
                    },
                )?,
            };
        let is_whole = [weights, values].iter().all(|&it| self.has_batch_of(it, id));
        (is_whole
            && [queries, keys, values].iter().all(|&it| self.slots[it].ty == self.slots[id].ty))
        .then_some(())?;

        // The batch takes the shape in which the last mask is broadcast.
        let (shape, shapes) = (self.slots[id].shape, Vec::from_iter(terms.iter().map(|it| it.1)));
        let scores = shapes.last().copied().unwrap_or(self.slots[weights].shape);
        let operands =
            [queries, keys, values].into_iter().chain(terms.iter().map(|it| it.0)).collect();
        replaced(Kind::Attention, operands, move |_, x| {
            let in_batch =
                |x: Temp<'_>| [&scores[..scores.len() - 2], &x.shape()[x.dim() - 2..]].concat();
            let [queries, keys, values] = [x[0], x[1], x[2]].map(|it| it.reshape(in_batch(it)));
            let term = |(&term, &own): (&Temp<'_>, &Shape)| {
                (own != scores).then_some(own).filter(|_| term.dim() > 2)
            };
            let terms = x[3..]
                .iter()
                .zip(&shapes)
                .map(|it| term(it).map_or(*it.0, |own| it.0.expand(own).reshape(scores)));
            let mask = terms.reduce(|sum, term| sum + term);
            let mask = mask.map(|mask| if let Some((false, _)) = fills { !mask } else { mask });
            let options = mask.into_iter().fold(Attention::default().scale(scale), Attention::mask);
            let mixed =
                queries.scaled_dot_product_attention(keys.transpose(-1, -2), values, options);
            let mixed = match mask.zip(fills) {
                // A query that sees no key has equal scores for all, and so takes the mean of the values.
                Some((mask, (_, fill))) if fill.is_finite() => {
                    let sees_any = if mask.dim() > 0 { mask.any_dim(-1, true) } else { mask };
                    sees_any.where_cond(mixed, values.mean_dim(-2, true))
                }
                _ => mixed,
            };
            mixed.reshape(shape)
        })
    }
}
