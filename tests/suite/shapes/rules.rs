//! Holds the macro's rules to the runtime's. Each op is tried on random shapes, of which the rules see only a part.

#[path = "../../../torch-macros/src/shapes/rules.rs"]
#[allow(dead_code)]
mod under_test;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use torch::prelude::*;

use self::under_test::{
    ALONG, BROADCASTING, LOSSES, OTHERS, REDUCTIONS, SAME, Shape, Size, TOTALS, Value,
};
use crate::support::{Rng, alone};

/// Arguments of each kind. An op takes those that it needs.
struct Given<'s> {
    tensors: [Temp<'s>; 3],
    ints: [i64; 2],
    count: usize,
    list: Vec<i64>,
    sizes: Vec<usize>,
    flag: bool,
}

/// A name, its arguments after the receiver, and the call. `y` and `z` are tensors, `a` and `b` integers, `n` a
/// count, `l` a list of integers, `s` one of sizes, `k` a flag, `p` the list of all three tensors, and `_` anything else.
type Case = (&'static str, &'static str, for<'s> fn(Temp<'s>, &Given<'s>) -> Temp<'s>);

macro_rules! cases {
    ($x:ident, $g:ident; $($arguments:literal $call:tt: $($op:ident)+;)* @ $($name:literal $own:literal: $result:expr;)*) => {
        const CASES: &[Case] = &[
            $($((stringify!($op), $arguments, |$x, $g| { let _ = $g; $x.$op $call }),)+)*
            $(($name, $own, |$x, $g| { let _ = ($x, $g); $result }),)*
        ];
    };
}

cases! {
    x, g;
    "" (): abs ceil contiguous cos detach erf exp floor gelu gelu_tanh hardsigmoid hardswish isnan log log1p
        logical_not logsigmoid mish neg ones_like rand_like randn_like reciprocal relu round rsqrt sigmoid sign silu
        sin softplus sqrt square tanh with_grad zeros_like all any max mean min norm prod std sum var t;
    "_" (0.5): elu full_like leaky_relu;
    "__" (0.5, true): dropout;
    "_" (DType::F16): to_dtype;
    "a" (g.ints[0]): cumsum log_softmax softmax squeeze unsqueeze;
    "y" (g.tensors[1]): add atan2 clamp_max clamp_min div eq ge gt le logical_and logical_or lt maximum minimum mul ne
        pow remainder sub matmul linear;
    "yz" (g.tensors[1], g.tensors[2]): clamp lerp;
    "lk" (&g.list, g.flag): all_dim any_dim logsumexp max_dim mean_dim min_dim prod_dim sum_dim;
    "ak" (g.ints[0], g.flag): argmax argmin sum_dim;
    "y_" (g.tensors[1], Reduction::None): binary_cross_entropy_with_logits l1_loss mse_loss;
    "y__" (g.tensors[1], 1.0, Reduction::Mean): huber_loss;
    "l" (&g.list): expand permute reshape view;
    "s" (&g.sizes): expand reshape;
    "ab" (g.ints[0], g.ints[1]): flatten select transpose;
    "abn" (g.ints[0], g.ints[1], g.count): narrow;
    "y_" (g.tensors[1], 1e-5): rms_norm;
    "y__" (g.tensors[1], 0.0, 1e-5): layer_norm;
    @
    "where_cond" "yz": x.gt(0).where_cond(g.tensors[1], g.tensors[2]);
    "embedding" "y": x.to_dtype(DType::I32).embedding(g.tensors[1]);
    "one_hot" "n": x.to_dtype(DType::I32).one_hot(g.count);
    "size" "a": x.scope().zeros([x.size(g.ints[0])]);
    "shape" "": x.scope().zeros(x.shape());
    "torch::cat" "pa": torch::cat(&g.tensors, g.ints[0]);
    "torch::stack" "pa": torch::stack(&g.tensors, g.ints[0]);
    "torch::zeros" "s": x.scope().zeros(&g.sizes[..]);
    "torch::randint" "_s": x.scope().randint(0..2, &g.sizes[..]);
    "torch::eye" "n": x.scope().eye(g.count);
    "torch::arange" "n": x.scope().arange(g.count);
    "torch::linspace" "__n": x.scope().linspace(0, 1, g.count);
}

/// Hides some of what is true. A name's number is its size, and each size has two names.
struct Veil<'a> {
    rng: &'a mut Rng,
    is_clear: bool,
}

impl Veil<'_> {
    fn size(&mut self, size: usize) -> Size {
        match self.rng.below(if self.is_clear { 1 } else { 6 }) {
            0..3 => Size::Fixed(size),
            name @ 3..5 => Size::Named(format!("{}{size}", ["m", "n"][name - 3]).into(), size),
            _ => Size::Unknown,
        }
    }

    fn shape(&mut self, x: Temp) -> Shape {
        let is_open = !self.is_clear && self.rng.below(4) == 0;
        let hidden = if is_open { self.rng.below(x.dim() + 1) } else { 0 };
        Shape { sizes: x.shape()[hidden..].iter().map(|&size| self.size(size)).collect(), is_open }
    }

    fn int(&mut self, int: i64) -> Value {
        match (self.rng.below(if self.is_clear { 1 } else { 6 }), usize::try_from(int)) {
            (3 | 4, Ok(size)) => Value::Size(self.size(size)),
            (5, _) => Value::Unknown,
            _ => Value::Int(int),
        }
    }

    fn argument(&mut self, kind: char, given: &Given) -> Value {
        match kind {
            'y' | 'z' => Value::Operand(self.shape(given.tensors[1 + usize::from(kind == 'z')])),
            'p' => {
                Value::List(given.tensors.iter().map(|&it| Value::Temp(self.shape(it))).collect())
            }
            'a' | 'b' => self.int(given.ints[usize::from(kind == 'b')]),
            'n' => self.int(given.count as i64),
            'l' => Value::List(given.list.iter().map(|&it| self.int(it)).collect()),
            's' => Value::List(given.sizes.iter().map(|&it| self.int(it as i64)).collect()),
            'k' => Value::Bool(given.flag),
            _ => Value::Unknown,
        }
    }
}

fn random_sizes(rng: &mut Rng) -> Vec<usize> {
    (0..rng.below(4)).map(|_| *rng.pick(&[0, 1, 1, 2, 2, 2, 2, 3, 3, 4])).collect()
}

/// Whether what the rules give is true of the runtime's result.
fn describes(value: &Value, actual: &[usize]) -> bool {
    let shape = match value {
        Value::Temp(shape) => shape.clone(),
        Value::Size(size) => Shape::of(vec![size.clone()]),
        Value::List(sizes) => Shape::of(sizes.iter().map(Value::size).collect()),
        _ => Shape::UNKNOWN,
    };
    let fits = |(size, &actual): (&Size, &usize)| !matches!(*size, Size::Fixed(it) | Size::Named(_, it) if it != actual);
    (shape.sizes.len() == actual.len() || (shape.is_open && shape.sizes.len() < actual.len()))
        && shape.sizes.iter().rev().zip(actual.iter().rev()).all(fits)
}

#[test]
fn the_rules_reject_only_what_panics_and_give_only_true_shapes() {
    let listed: BTreeSet<_> = [SAME, ALONG, BROADCASTING, TOTALS, REDUCTIONS, LOSSES, OTHERS]
        .concat()
        .into_iter()
        .collect();
    assert_eq!(
        listed,
        CASES.iter().map(|case| case.0).filter(|name| !name.starts_with("torch::")).collect()
    );

    let mut rng = Rng::new(1);
    let mut trial = |&(name, kinds, call): &Case| {
        scope!({
            let first = random_sizes(&mut rng);
            let tensors = [0, 2, 2].map(|odds| {
                torch::zeros(if rng.below(odds + 1) == 0 {
                    first.clone()
                } else {
                    random_sizes(&mut rng)
                })
            });
            let (sizes, count, flag) = (random_sizes(&mut rng), rng.below(4), rng.below(2) == 0);
            let list =
                (0..rng.below(4)).map(|_| *rng.pick(&[-2, -1, -1, 0, 0, 1, 1, 2, 2, 4])).collect();
            let given = Given {
                tensors,
                ints: [(); 2].map(|()| rng.below(6) as i64 - 3),
                count,
                list,
                sizes,
                flag,
            };
            let actual = catch_unwind(AssertUnwindSafe(|| call(tensors[0], &given).shape())).ok();

            let mut was_caught = false;
            for round in 0..6 {
                let mut veil = Veil { rng: &mut rng, is_clear: round == 0 };
                let (shape, arguments) = (
                    veil.shape(tensors[0]),
                    kinds.chars().map(|kind| veil.argument(kind, &given)).collect::<Vec<_>>(),
                );
                let outcome = match name.strip_prefix("torch::") {
                    Some(function) => under_test::function(function, &arguments),
                    None => shape.method(name, &arguments),
                };
                let is_true = actual.is_none_or(|actual| {
                    outcome.as_ref().is_ok_and(|value| describes(value, &actual))
                });
                assert!(
                    is_true,
                    "{shape}.{name}({arguments:?}) is {outcome:?}, and for {tensors:?} the runtime gives {actual:?}"
                );
                was_caught |= outcome.is_err();
            }
            // A rule that knew nothing would pass all that, so these have to catch every conflict.
            let is_whole = BROADCASTING.contains(&name)
                || ["matmul", "linear", "t", "mse_loss"].contains(&name);
            assert!(!is_whole || was_caught == actual.is_none(), "{name} of {tensors:?}");
        });
    };
    alone(|| {
        for case in CASES {
            (0..if SAME.contains(&case.0) { 10 } else { 300 }).for_each(|_| trial(case));
        }
    });
}
