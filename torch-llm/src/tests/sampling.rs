//! The sampler against transformers' processors, and against a sort.

use torch::prelude::*;

use super::{alone, by_formula, fixture};
use crate::sampler::{CANDIDATES, Draw, Sampler, Step};

/// A token for each of these draws, all from the same scores and at the last position but one of `history`.
fn sample(logits: &Tensor, history: &[i32], draws: impl Iterator<Item = Draw>) -> Vec<usize> {
    let steps: Vec<_> =
        draws.map(|draw| Step { token: None, position: history.len() - 2, draw }).collect();
    let words: Vec<_> = steps.iter().flat_map(|step| Step::words(Some(step))).collect();
    let (sampler, seats) = (Sampler::new().unwrap(), steps.len());
    scope!({
        let [drawn, _] = sampler.sample(
            lift!(logits).expand([seats, logits.numel()]),
            torch::tensor(history, [history.len()]).expand([seats, history.len()]),
            torch::tensor(&words, [seats, Step::WORDS]),
            torch::full([seats], -1),
        );
        drawn.to_vec()
    })
}

#[test]
fn evenly_spread_numbers_draw_each_token_as_often_as_its_probability() {
    const DRAWS: usize = 500;
    let settings = [
        (1.0, 0.5, 5, 1.0, 0.0),
        (1.0, 0.2, 64, 0.6, 0.0),
        (1.0, 0.3, 64, 1.0, 0.4),
        (3.0, 2.0, 64, 0.9, 0.05),
    ];
    alone(|| {
        for ((penalty, temperature, top_k, top_p, min_p), expected) in
            settings.into_iter().zip(fixture::<Vec<Vec<f64>>>("/sampling"))
        {
            let draw =
                Draw { penalty, temperature, top_k, top_p, min_p, window: 9, ..Draw::GREEDY };
            let draws = (0..DRAWS)
                .map(|at| Draw { uniform: (at as f32 + 0.5) / DRAWS as f32, ..draw.clone() });
            // The first is outside the window, and the last past the position.
            let history = [50, 3, 7, 7, 20, 21, 22, 23, 24, 25, 51];
            let drawn = sample(&(by_formula("scores", &[100]) * 4), &history, draws);
            for (token, probability) in expected.into_iter().enumerate() {
                let count = drawn.iter().filter(|&&it| it == token).count() as f64;
                let slack = if probability == 0.0 { 0.0 } else { 1.01 };
                assert!(
                    (count - probability * DRAWS as f64).abs() <= slack,
                    "{draw:?} draws {token} {count} times, for {probability}"
                );
            }
        }
    });
}

#[test]
fn the_candidates_are_the_likeliest_wherever_they_lie_and_the_first_of_equals() {
    const LARGE: usize = 151_937;
    let noise = |at: usize| (at as u64 * at as u64 * 7919 % 1_000_003) as f32 / 1e6 - 0.5;
    type Score<'a> = &'a dyn Fn(usize) -> f32;
    let cases: [(&str, usize, Score); 7] = [
        ("noise", LARGE, &noise),
        ("a few", 5, &noise),
        ("all equal", LARGE, &|_| -1.0),
        ("many ties", 9000, &|at| (noise(at) * 8.0).round() * if at % 2 == 0 { 1.0 } else { -1.0 }),
        ("rising", LARGE, &|at| at as f32 / LARGE as f32),
        ("one thread's", LARGE, &|at| noise(at) + f32::from(at / 32 % 256 == 7)),
        ("the last", 1025, &|at| noise(at) + f32::from(at == 1024)),
    ];
    alone(|| {
        for (name, count, score) in cases {
            let scores: Vec<_> = (0..count).map(score).collect();
            let mut order: Vec<_> = (0..count).collect();
            order.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
            for top_k in [1, 7, CANDIDATES] {
                // At this temperature all are as likely, so each draw takes the next.
                let kept = top_k.min(count);
                let ranks: Vec<_> = (0..kept).rev().step_by(5).collect();
                let draws = ranks.iter().map(|&rank| {
                    let uniform = (rank as f32 + 0.5) / kept as f32;
                    Draw { temperature: 1e6, top_k, uniform, ..Draw::GREEDY }
                });
                let expected: Vec<_> = ranks.iter().map(|&rank| order[rank]).collect();
                let drawn = sample(&torch::tensor(&scores, [count]), &[0, 0], draws);
                assert_eq!(drawn, expected, "{name}, with a top_k of {top_k}");
            }
        }
    });
}

#[test]
fn the_penalty_and_the_choices_reach_every_part_of_a_large_vocabulary() {
    let mut scores = vec![0.0f32; 5000];
    for (token, score) in [(4999, 9.0), (1024, 8.0), (31, 7.0), (2047, -1.0), (3000, -1.5)] {
        scores[token] = score;
    }
    // The two best are 300 and 700 tokens old.
    let mut history = vec![2047; 702];
    (history[0], history[400]) = (1024, 4999);
    let penalised = |window| Draw { penalty: 2.0, window, ..Draw::GREEDY };
    let among = |window| Draw { allowed: vec![2047, 3000], ..penalised(window) };
    let draws = [penalised(300), penalised(301), penalised(usize::MAX), among(0), among(1)];
    alone(|| {
        let drawn = sample(&torch::tensor(&scores, [5000]), &history, draws.into_iter());
        assert_eq!(drawn, [4999, 1024, 31, 2047, 3000]);
    });
}
