//! Densities against PyTorch's, and draws against their densities.

use torch::distributions::{Bernoulli, Categorical, Normal};
use torch::prelude::*;

use super::fixture;
use crate::fixtures::{assert_matches, tensor, values};
use crate::support::{alone, assert_within};

/// `make` gives the log-probabilities of a value, and the entropies.
fn check(name: &str, make: for<'s> fn(Temp<'s>, Temp<'s>) -> [Temp<'s>; 2]) {
    let fixture = fixture(name);
    let (given, value) = (Param::new(tensor(&fixture["given"])), tensor(&fixture["value"]));
    let output = scope!(<given, value> {
        let output = torch::stack(&make(given, value), 0);
        output.sum().backward();
        escape!(output.detach())
    });
    assert_matches(name, &output, &fixture["output"], 1e-5);
    assert_matches(name, &given.grad().unwrap(), &fixture["grad"], 1e-4);
}

macro_rules! both {
    ($distribution:expr, $value:expr) => {
        [$distribution.log_prob($value), $distribution.entropy()]
    };
}

#[test]
fn log_probabilities_and_entropies() {
    check("categorical", |x, value| both!(Categorical::from_logits(x), value));
    check("categorical_probs", |x, value| both!(Categorical::from_probs(x), value));
    check("normal", |x, value| both!(Normal::new(x, x.i(0).exp()), value));
    check("bernoulli", |x, value| both!(Bernoulli::from_logits(x), value));
    check("bernoulli_probs", |x, value| both!(Bernoulli::from_probs(x), value));
}

#[test]
fn draws_follow_their_distributions() {
    const DRAWS: usize = 40_000;
    alone(|| {
        let (choices, bells, coins) = scope!({
            let weights = torch::tensor(&[1.0f32, 0.0, 3.0, 4.0], [4]).expand([DRAWS, 4]);
            let choices = Categorical::from_probs(weights).sample().one_hot(4).to_dtype(DType::F32);
            let bells = Normal::new(torch::full([DRAWS], 2.0), 0.5).sample();
            let coins = Bernoulli::from_logits(
                torch::tensor(&[f32::NEG_INFINITY, 1.0, f32::INFINITY], [3]).expand([DRAWS, 3]),
            );
            escape!((
                choices.mean_dim(0, false),
                torch::stack(&[bells.mean(), bells.std()], 0),
                coins.sample().mean_dim(0, false)
            ))
        });
        assert_within("choices", &values(&choices), &[0.125, 0.0, 0.375, 0.5], 0.01);
        assert_within("bells", &values(&bells), &[2.0, 0.5], 0.01);
        assert_within("coins", &values(&coins), &[0.0, 0.731, 1.0], 0.01);
        assert_eq!([values(&choices)[1], values(&coins)[0], values(&coins)[2]], [0.0, 0.0, 1.0]);
    });
}

#[test]
fn masked_actions_spoil_nothing() {
    alone(|| {
        let probs = Param::new(torch::tensor(&[0.0f32, 2.0, 2.0, 0.0, 5.0, 0.0], [2, 3]));
        let (entropies, of_none) = scope!(<probs> {
            let policy = Categorical::from_probs(probs);
            (policy.entropy() + policy.log_prob(policy.sample())).sum().backward();
            escape!((policy.entropy().detach(), policy.log_prob(torch::tensor(&[0, 3], [2])).detach()))
        });
        assert_within("entropies", &values(&entropies), &[2f64.ln(), 0.0], 1e-6);
        assert_eq!(values(&of_none), [f64::NEG_INFINITY; 2]);
        assert!(values(&probs.grad().unwrap()).iter().all(|it| it.is_finite()));
    });
}

#[test]
fn a_row_with_every_choice_masked_is_a_fault() {
    alone(|| {
        let probs = torch::tensor(&[0.0f32, 2.0, 0.0, 0.0], [2, 2]);
        let choices = scope!(<probs> {
            let [by_probs, by_logits] = [Categorical::from_probs(probs), Categorical::from_logits(probs.log())];
            escape!([by_probs.sample(), by_logits.sample(), by_logits.mode()])
        });
        for choice in choices {
            let error = choice.try_to_vec::<i32>().unwrap_err().to_string();
            assert!(error.contains("every choice is masked"), "{error}");
        }
    });
}

#[test]
fn each_order_of_a_permutation_is_as_likely() {
    alone(|| {
        let mut long = torch::randperm(5000).to_vec::<usize>();
        assert!(!long.is_sorted());
        long.sort_unstable();
        assert!(long.into_iter().eq(0..5000));

        let mut counts = std::collections::BTreeMap::<_, usize>::new();
        (0..600).for_each(|_| *counts.entry(torch::randperm(3).to_vec::<i32>()).or_default() += 1);
        assert!(
            counts.len() == 6 && counts.values().all(|count| (65..135).contains(count)),
            "{counts:?}"
        );
    });
}
